"""Turns a download into the result files that the command line writes."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from regatta._chunks import DamagedStream, checked
from regatta._model_files import (
    CONFIG,
    MODEL,
    MODEL_FILES,
    add_forms,
    has_our_config,
    needs_config,
    write_json,
)
from regatta._module_file import MODULE, take_module_out
from regatta._report import as_dict, as_settings
from regatta._safetensors import TensorFile, write_file, write_selection
from regatta.v1.coordinator_pb2 import DownloadHeader, DownloadResponse
from regatta.v1.job_pb2 import JobSpec

_SUMMARY = "summary.json"
# The summary comes first, as it marks a folder as ours.
_DESCRIPTIONS = (_SUMMARY, "metrics.jsonl", "job.json", "preprocess.json")


def write_results(responses: Iterator[DownloadResponse], folder: Path) -> DownloadHeader:
    """No file in `folder` changes until the whole stream has arrived intact."""
    first = next(responses, None)
    if first is None or not first.HasField("header"):
        raise DamagedStream("the download has no header.")
    header, job = first.header, first.header.job
    places = _model_places(folder, job)
    _check_folder(folder, places, job)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as scratch:
        staging = Path(scratch)
        model = _receive_body(header, responses, staging)
        if job.model.HasField("torchscript"):
            model = take_module_out(model)
        for client in range(_clients(job)):
            add_forms(_split_off(model, f"client_{client}"), header, client)
        if _clients(job):
            model.path.unlink()
        else:
            add_forms(model, header)
        for name, content in _describe(header).items():
            write_json(staging / name, content)
        for name in _companions(job):
            _replace(staging / name, folder / name)
        for place in places:
            _move_model(staging / place, folder / place)
    return header


def _companions(job: JobSpec) -> tuple[str, ...]:
    """The files that go with all the job's models."""
    return (*_DESCRIPTIONS, MODULE) if job.model.HasField("torchscript") else _DESCRIPTIONS


def _clients(job: JobSpec) -> int:
    """Those that have a model, and a folder, of their own."""
    return job.workers.count if job.strategy.HasField("personalized") else 0


def _model_places(folder: Path, job: JobSpec) -> list[str]:
    """Where these results or earlier ones have a model, within `folder`."""
    places: list[str] = []
    while len(places) < _clients(job) or (folder / f"client_{len(places)}" / MODEL).exists():
        places.append(f"client_{len(places)}")
    return [*places, "."]


def _check_folder(folder: Path, places: list[str], job: JobSpec) -> None:
    """Results may replace earlier results, and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder.")
    foreign = []
    if not (folder / _SUMMARY).exists():
        foreign += [folder / name for name in _companions(job)]
        foreign += [folder / place / name for place in places for name in MODEL_FILES]
    if needs_config(job):
        foreign += [folder / p / CONFIG for p in places if not has_our_config(folder / p)]
    for path in filter(Path.exists, foreign):
        raise FileExistsError(f"the results would replace {path}. Choose another folder.")


def _receive_body(
    header: DownloadHeader, responses: Iterator[DownloadResponse], folder: Path
) -> TensorFile:
    with (folder / "metrics.jsonl").open("w", encoding="utf-8") as lines:
        while (response := next(responses, None)) is not None and response.HasField("metrics"):
            line = json.dumps(as_dict(response.metrics), separators=(",", ":"), ensure_ascii=False)
            lines.write(line + "\n")
    rest = itertools.chain([] if response is None else [response], responses)
    layout = header.layout.tensors
    return write_file(folder / MODEL, layout, checked(layout, (part.chunk for part in rest)))


def _split_off(everyone: TensorFile, client: str) -> TensorFile:
    def own_name(name: str) -> str | None:
        owner, _, rest = name.partition("/")
        return rest if owner == client else None

    folder = everyone.path.parent / client
    folder.mkdir()
    return write_selection(folder / MODEL, everyone, own_name)


def _describe(header: DownloadHeader) -> dict[str, Any]:
    """The JSON files, by name."""
    job = header.job
    files = {_SUMMARY: as_dict(header.status), "job.json": as_settings(job)}
    raw = job.data.HasField("synthetic") and not job.data.HasField("normalize")
    if not raw and job.model.WhichOneof("kind") not in ("gpt2", "llama", "external"):
        files["preprocess.json"] = _preprocessing(header)
    return files


def _preprocessing(header: DownloadHeader) -> dict[str, Any]:
    """How a raw sample becomes the model's input."""
    data, agreed = header.job.data, header.data
    steps: dict[str, Any] = {
        "input_shape": list(header.input_shape) or [1],
        "classes": header.classes,
        "divide_by": 255 if agreed.pixels or data.WhichOneof("kind") in ("builtin", "idx") else 1,
        "mean": list(data.normalize.mean) or [0.0],
        "std": list(data.normalize.std) or [1.0],
    }
    if agreed.targets:
        steps["targets"] = agreed.targets
    if agreed.class_names:
        steps["class_names"] = [name.spelling for name in agreed.class_names]
    if agreed.HasField("table"):
        steps["table"] = as_settings(agreed.table)
    return steps


def _move_model(staging: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    if (staging / CONFIG).exists() or has_our_config(folder):
        _replace(staging / CONFIG, folder / CONFIG)
    for name in MODEL_FILES:
        _replace(staging / name, folder / name)
    with suppress(OSError):
        folder.rmdir()  # If it was only an earlier job's client's.


def _replace(fresh: Path, old: Path) -> None:
    if not fresh.exists():
        old.unlink(missing_ok=True)
        return
    with fresh.open("rb+") as file:
        os.fsync(file.fileno())
    fresh.replace(old)
