"""Turns a download into the result files that the command line writes."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from regatta._attachments import Attachments, is_attachment, is_fine_tune
from regatta._chunks import DamagedStream, checked
from regatta._model_files import (
    CONFIG,
    INHERITED_FILES,
    MODEL,
    MODEL_FILES,
    add_forms,
    has_adapters,
    needs_config,
    write_json,
)
from regatta._module_file import MODULE, PACKED_MODULE
from regatta._report import as_dict, as_settings
from regatta._safetensors import TensorFile, write_file, write_selection
from regatta._script_files import is_script
from regatta.v1.coordinator_pb2 import DownloadHeader, DownloadResponse
from regatta.v1.job_pb2 import JobSpec

SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
JOB = "job.json"
_PREPROCESS = "preprocess.json"
# The subfolder with the best round's results, if that is not the last round.
BEST = "best"


def result_names(job: JobSpec) -> list[str]:
    """The files that the job's results may have, as paths from the results folder."""
    names = [SUMMARY, METRICS, JOB]
    if not job.model.HasField("external") and not is_script(job.model):
        names.append(_PREPROCESS)
    # Results of format 1 have one module for all the clients.
    if job.model.HasField("torchscript") and _clients(job):
        names.append(MODULE)
    own = [n for n in MODEL_FILES if has_adapters(job) or not n.startswith("adapter_")]
    if needs_config(job):
        own.append(CONFIG)
    if job.model.HasField("torchscript"):
        own += [MODULE, PACKED_MODULE]
    if is_fine_tune(job):
        own += INHERITED_FILES
    places = [f"client_{client}/" for client in range(_clients(job))] or [""]
    return names + [place + name for place in places for name in own]


def write_results(responses: Iterator[DownloadResponse], staging: Path) -> DownloadHeader:
    """Writes into a folder that has nothing else, but perhaps what an earlier try left."""
    first = next(responses, None)
    if first is None or not first.HasField("header"):
        raise DamagedStream("the download has no header.")
    header, job = first.header, first.header.job
    model, attachments = _receive_body(header, responses, staging)
    for client in range(_clients(job)):
        add_forms(_split_off(model, f"client_{client}"), header, attachments, client)
    if _clients(job):
        model.path.unlink()
    else:
        add_forms(model, header, attachments)
    write_json(staging / JOB, as_settings(job))
    if header.preprocess:
        (staging / _PREPROCESS).write_bytes(header.preprocess.encode())
    write_json(staging / SUMMARY, as_dict(header.status))
    return header


def _clients(job: JobSpec) -> int:
    """The number of clients that have a model, and a folder, of their own."""
    return job.workers.count if job.strategy.HasField("personalized") else 0


def _receive_body(
    header: DownloadHeader, responses: Iterator[DownloadResponse], folder: Path
) -> tuple[TensorFile, Attachments]:
    with (folder / METRICS).open("w", encoding="utf-8") as lines:
        while (response := next(responses, None)) is not None and response.HasField("metrics"):
            line = json.dumps(as_dict(response.metrics), separators=(",", ":"), ensure_ascii=False)
            lines.write(line + "\n")
    rest = itertools.chain([] if response is None else [response], responses)
    layout = header.layout.tensors
    # The attachments come last.
    model = list(itertools.takewhile(lambda t: not is_attachment(header.job, t.name), layout))
    attachments = {info.name: bytearray() for info in layout[len(model) :]}

    def parts_of_model() -> Iterator[tuple[int, int, bytes]]:
        for tensor, offset, data in checked(layout, (part.chunk for part in rest)):
            if tensor < len(model):
                yield tensor, offset, data
            else:
                attachments[layout[tensor].name] += data

    return write_file(folder / MODEL, model, parts_of_model()), attachments


def _split_off(everyone: TensorFile, client: str) -> TensorFile:
    def own_name(name: str) -> str | None:
        owner, _, rest = name.partition("/")
        return rest if owner == client else None

    folder = everyone.path.parent / client
    folder.mkdir()
    return write_selection(folder / MODEL, everyone, own_name)
