"""The files that travel to and from a script, each as one tensor of bytes."""

import itertools
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from regatta._chunks import DamagedStream, checked
from regatta._errors import InvalidJob
from regatta._safetensors import TensorFile
from regatta.v1.coordinator_pb2 import DownloadResponse
from regatta.v1.model_pb2 import Model
from regatta.v1.tensor_pb2 import TENSOR_ROLE_FROZEN, TensorInfo

# The subfolder of the results with the files that the script wrote.
OUTPUTS = "out"
_MAX_FILES = 10_000
_MAX_BYTES = 256 << 20
_APP_FILES = (".py", ".toml", ".md", ".yaml", ".yml", ".json")


def is_script(model: Model) -> bool:
    """Whether a script trains the model: the user's own, or a recipe."""
    return model.WhichOneof("kind") in ("script", "flower", "huggingface")


def open_script(script: Model.Script, folder: Path) -> list[TensorFile]:
    """The script and its `files`, whose paths start at `folder`. Raises InvalidJob."""
    path = _below(script.path, "script.path")
    _require(folder / path, "script.path")
    return _open("script", folder, _listed(folder, path), script.files)


def open_flower_app(flower: Model.Flower, folder: Path) -> list[TensorFile]:
    """A Flower app's code and its `files`, whose paths start at `folder`. Raises InvalidJob."""
    app = _below(flower.app, "flower.app") if PurePosixPath(flower.app).parts else PurePosixPath()
    _require(folder / app / "pyproject.toml", "flower.app")
    return _open("flower", folder, _listed(folder, app, _is_part_of_app), flower.files)


def _is_part_of_app(path: Path) -> bool:
    """An app's folder often has data, results and an environment beside its code."""
    if path.is_dir():
        return not any((path / mark).exists() for mark in ("pyvenv.cfg", "regatta.json"))
    return path.suffix in _APP_FILES


def _require(path: Path, field: str) -> None:
    if not path.is_file():
        raise InvalidJob(
            f"model.{field}: there is no file {path}. The path starts at the job file's folder."
        )


def _open(
    kind: str, folder: Path, code: Iterator[tuple[str, int]], files: Iterable[str]
) -> list[TensorFile]:
    sizes: dict[str, int] = {}
    further = [_listed(folder, _below(name, f"{kind}.files")) for name in files]
    try:
        for name, size in itertools.chain(code, *further):
            sizes[name] = size
            if len(sizes) > _MAX_FILES:
                raise ValueError(f"there are more than the limit of {_MAX_FILES} files.")
        if (total := sum(sizes.values())) > _MAX_BYTES:
            raise ValueError(
                f"they have {total} bytes, and the limit is 256 MiB. Keep data in the workers' "
                "--data-dir."
            )
        return [_as_tensor(folder, name, size) for name, size in sorted(sizes.items())]
    except (OSError, ValueError) as error:
        raise InvalidJob(f"model.{kind}.files: {error}") from None


def _below(given: str, field: str) -> PurePosixPath:
    path = PurePosixPath(given)
    if path.is_absolute() or Path(given).anchor or not path.parts or ".." in Path(given).parts:
        raise InvalidJob(
            f"model.{field}: {given!r} must be a relative path below the job file's "
            'folder, such as "src/train.py". Move the job file above it.'
        )
    return path


def _listed(
    folder: Path, name: PurePosixPath, wanted: Callable[[Path], bool] = bool
) -> Iterator[tuple[str, int]]:
    """Each file's name and size."""
    found = (folder / name).stat()
    if stat.S_ISREG(found.st_mode):
        yield str(name), found.st_size
        return
    for entry in (folder / name).iterdir():
        if wanted(entry) and not (
            entry.name.startswith(".") or entry.name == "__pycache__" or entry.suffix == ".pyc"
        ):
            yield from _listed(folder, name / entry.name, wanted)


def _as_tensor(folder: Path, name: str, size: int) -> TensorFile:
    # Try to open the file now, as an error during the upload would reach the caller only as a
    # cancelled call.
    (folder / name).open("rb").close()
    info = TensorInfo(name=f"files/{name}", dtype="U8", shape=[size], role=TENSOR_ROLE_FROZEN)
    return TensorFile(folder / name, [info], [0])


def write_outputs(responses: Iterator[DownloadResponse], staging: Path) -> None:
    """Writes a download of a script's files below OUTPUTS, a chunk at a time."""
    first = next(responses, None)
    if first is None or not first.HasField("header"):
        raise DamagedStream("the download has no header.")
    layout = first.header.layout.tensors
    for info in layout:
        parts = info.name.split("/")
        # On Windows, a backslash or a drive would split the name into different parts.
        if parts[0] != OUTPUTS or ".." in parts or list(Path(*parts).parts) != parts:
            raise DamagedStream(f"{info.name!r} is not a plain path below {OUTPUTS}/.")
        (staging / info.name).parent.mkdir(parents=True, exist_ok=True)
        (staging / info.name).write_bytes(b"")
    chunks = checked(layout, (response.chunk for response in responses))
    for tensor, own in itertools.groupby(chunks, key=lambda chunk: chunk[0]):
        with (staging / layout[tensor].name).open("wb") as file:
            file.writelines(data for _, _, data in own)
