"""Turns a download into the result files that the command line writes."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regatta._chunks import DamagedStream, checked
from regatta._model_files import (
    CONFIG,
    MODEL,
    MODEL_FILES,
    add_forms,
    needs_config,
    write_json,
)
from regatta._module_file import MODULE, take_module_out
from regatta._report import as_dict, as_settings
from regatta._safetensors import TensorFile, write_file, write_selection
from regatta.v1.coordinator_pb2 import DownloadHeader, DownloadResponse
from regatta.v1.job_pb2 import JobSpec

SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
JOB = "job.json"
_PREPROCESS = "preprocess.json"
# Within the results, those of the best round, if that is not the last.
BEST = "best"


def result_names(job: JobSpec) -> list[str]:
    """The files that the job's results may have, from their folder."""
    names = [SUMMARY, METRICS, JOB]
    if _has_preprocessing(job):
        names.append(_PREPROCESS)
    if job.model.HasField("torchscript"):
        names.append(MODULE)
    own = [n for n in MODEL_FILES if job.model.HasField("lora") or not n.startswith("adapter_")]
    if needs_config(job):
        own.append(CONFIG)
    places = [f"client_{client}/" for client in range(_clients(job))] or [""]
    return names + [place + name for place in places for name in own]


def write_results(responses: Iterator[DownloadResponse], staging: Path) -> DownloadHeader:
    """Writes into a folder that has nothing else, but perhaps what an earlier try left."""
    first = next(responses, None)
    if first is None or not first.HasField("header"):
        raise DamagedStream("the download has no header.")
    header, job = first.header, first.header.job
    model = _receive_body(header, responses, staging)
    if job.model.HasField("torchscript"):
        model = take_module_out(model)
    for client in range(_clients(job)):
        add_forms(_split_off(model, f"client_{client}"), header, client)
    if _clients(job):
        model.path.unlink()
    else:
        add_forms(model, header)
    write_json(staging / JOB, as_settings(job))
    if _has_preprocessing(job):
        write_json(staging / _PREPROCESS, _preprocessing(header))
    write_json(staging / SUMMARY, as_dict(header.status))
    return header


def _clients(job: JobSpec) -> int:
    """Those that have a model, and a folder, of their own."""
    return job.workers.count if job.strategy.HasField("personalized") else 0


def _receive_body(
    header: DownloadHeader, responses: Iterator[DownloadResponse], folder: Path
) -> TensorFile:
    with (folder / METRICS).open("w", encoding="utf-8") as lines:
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


def _has_preprocessing(job: JobSpec) -> bool:
    raw = job.data.HasField("synthetic") and not job.data.HasField("normalize")
    return not raw and job.model.WhichOneof("kind") not in ("gpt2", "llama", "external")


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
