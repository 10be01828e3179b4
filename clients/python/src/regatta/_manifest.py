"""regatta.json: which job a results folder belongs to, and which of its files Regatta wrote."""

import json
import posixpath
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regatta._disk import discard, sync
from regatta._errors import InvalidJob
from regatta._job_file import read_job
from regatta._model_files import INHERITED_FILES, MODEL_FILES, write_json
from regatta._results import JOB, METRICS, SUMMARY, result_names

_MANIFEST = "regatta.json"
_FORMAT = 1
_MAX_BYTES = 64 << 20
_KEYS_OF_A_SUMMARY = {"id", "state", "generation", "total_rounds", "checkpoint_round"}


@dataclass
class Manifest:
    """A job is named by a key. The key is "job:ID" for a coordinator's job. For the others it is
    "run:" or "launch:", followed by a digest of the settings."""

    # The job that the folder belongs to, and the one whose results it holds. Either may be empty.
    claimed_by: str = ""
    results_of: str = ""
    # A digest of what those results were trained on.
    data: str = ""
    # From the path of each file that Regatta wrote to its size and CRC-32. While results are being
    # replaced, a path lists those of both the old file and the new one.
    files: dict[str, list[str]] = field(default_factory=dict)

    def add(self, folder: Path, name: str) -> None:
        self.files.setdefault(name, []).append(_signature(folder / name))

    def wrote(self, folder: Path, name: str) -> bool:
        """Whether the file is there, and is still as Regatta wrote it."""
        try:
            return name in self.files and _signature(folder / name) in self.files[name]
        except OSError:
            return False

    def write(self, folder: Path) -> None:
        fresh = folder / ".regatta-manifest"
        content = {"format": _FORMAT, **vars(self), "files": dict(sorted(self.files.items()))}
        try:
            write_json(fresh, content)
            sync(fresh)
            fresh.replace(folder / _MANIFEST)
            sync(folder)
        finally:
            discard(fresh)


def read_manifest(folder: Path) -> Manifest:
    """Results of format 1 have no manifest, so one is made from their summary and job."""
    path = folder / _MANIFEST
    if not path.exists():
        return _of_format_1(folder)
    content = _read_object(path)
    if content.get("format", _FORMAT) != _FORMAT:
        raise FileExistsError(f"a newer Regatta wrote {folder}.")
    texts: list[Any] = [content.get(key) for key in ("claimed_by", "results_of", "data")]
    files = content.get("files")
    if not (
        "format" in content
        and _are_texts(texts)
        and isinstance(files, dict)
        and all(map(_are_texts, files.values()))
    ):
        raise FileExistsError(f"{path} is damaged, or is not Regatta's. Choose another folder.")
    within = {name: signatures for name, signatures in files.items() if _lies_within(name)}
    return Manifest(texts[0], texts[1], texts[2], within)


def _of_format_1(folder: Path) -> Manifest:
    manifest = Manifest()
    summary = _read_object(folder / SUMMARY)
    if not summary.keys() >= _KEYS_OF_A_SUMMARY:
        return manifest
    names = [SUMMARY]
    # A job that had not succeeded left its summary alone, perhaps beside the user's own job file.
    if (folder / METRICS).exists() and isinstance(summary["id"], str):
        with suppress(InvalidJob):
            job = read_job(folder / JOB)
            # Format 1 copied no files from a pretrained model, so any such files are the user's.
            names = [n for n in result_names(job) if posixpath.basename(n) not in INHERITED_FILES]
            # `run` puts its workers' own models there.
            for worker in folder.glob("private/*") if job.strategy.HasField("personalized") else ():
                names += [f"private/{worker.name}/{name}" for name in MODEL_FILES]
            manifest.claimed_by = manifest.results_of = f"job:{summary['id']}"
    for name in names:
        with suppress(OSError):
            manifest.add(folder, name)
    return manifest


def _read_object(path: Path) -> dict[str, Any]:
    """The JSON object in the file. Empty if the file holds none."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= _MAX_BYTES:
            content = json.loads(path.read_bytes())
            return content if isinstance(content, dict) else {}
    return {}


def _are_texts(values: object) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _lies_within(name: str) -> bool:
    path = Path(posixpath.normpath(name))
    return not path.anchor and ".." not in path.parts


def _signature(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    size = crc = 0
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            size, crc = size + len(piece), zlib.crc32(piece, crc)
    return f"{size}:{crc:08x}"
