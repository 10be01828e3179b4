"""The file that `model.init_from` stands for."""

from contextlib import suppress
from pathlib import Path

from regatta._errors import InvalidJob
from regatta._manifest import read_manifest

_MODEL = "model.safetensors"


def find_given_weights(given: Path) -> Path:
    """`given` may be a safetensors file, a results folder, an adapter's folder, or the model.pt of
    a results folder."""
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
    """Whether this model.pt and the model.safetensors beside it are still as Regatta wrote them,
    and so hold the same weights."""
    file = archive.resolve()
    # The manifest may be up to two folders higher, as for best/client_0/model.pt.
    for folder in file.parents[:3]:
        if (folder / "regatta.json").exists():
            with suppress(OSError):
                manifest, name = read_manifest(folder), file.relative_to(folder)
                return all(manifest.wrote(folder, str(n)) for n in (name, name.with_name(_MODEL)))
    return False
