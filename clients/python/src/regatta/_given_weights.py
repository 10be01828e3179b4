"""The file that `model.init_from` stands for."""

from contextlib import suppress
from pathlib import Path

from regatta._errors import InvalidJob
from regatta._manifest import read_manifest

_MODEL = "model.safetensors"


def find_given_weights(given: Path) -> Path:
    """`given` is a safetensors file, a folder of results or of an adapter, or results' model.pt."""
    if given.name == "model.pt" and _has_twin(given):
        return given.with_name(_MODEL)
    if not given.is_dir():
        return given
    for name in (_MODEL, "adapter_model.safetensors"):
        if (given / name).exists():
            return given / name
    problem = (
        "has a model for each client. Name one folder, such as its client_0."
        if (given / "client_0").exists()
        else f"has no {_MODEL}. Name a folder of results, or a file."
    )
    raise InvalidJob(f"model.init_from: {given} {problem}")


def _has_twin(archive: Path) -> bool:
    """Whether both files are still as Regatta wrote them, and so hold the same weights."""
    file = archive.resolve()
    # The manifest is as far up as best/client_0/ is deep.
    for folder in file.parents[:3]:
        if (folder / "regatta.json").exists():
            with suppress(OSError):
                manifest, name = read_manifest(folder), file.relative_to(folder)
                return all(manifest.wrote(folder, str(n)) for n in (name, name.with_name(_MODEL)))
    return False
