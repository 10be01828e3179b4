"""Finds a model's files among a job's results, and makes the module."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regatta._errors import RegattaError
from regatta._extras import missing_extra
from regatta._job_file import read_job
from regatta._load.networks import make_network
from regatta._load.preprocessing import Preprocessing
from regatta._module_file import MODULE
from regatta._results import JOB, SUMMARY
from regatta.v1.job_pb2 import JobSpec

Place = str | os.PathLike[str]
_WEIGHTS = "model.pt"


def load(
    results: Place,
    client: int | None = None,
    *,
    base: Place | None = None,
    private: Place | None = None,
    allow_torchscript: bool = False,
) -> nn.Module:
    """The trained model of a built-in job or of `model.huggingface`, on the CPU and in eval mode.

    A language model is a transformers model, and so has `generate`. Any other module has `predict`,
    and `preprocess`, which turns raw samples or a table's rows into the module's inputs.

    Args:
        results: A folder that run, download or launch wrote, or its `best`.
        client: Under `personalized`, whose model to load.
        base: The folder of a fine-tune's pretrained model, if that is not where the job named it.
        private: The folder on a client's worker with the tensors that it has kept back.
        allow_torchscript: Whether to load a TorchScript module, which is code.
    """
    folder = Path(results)
    if client is None and (named := re.fullmatch("client_([0-9]+)", folder.name)):
        folder, client = folder.parent, int(named[1])
    if not (folder / JOB).exists() or not (folder / SUMMARY).exists():
        raise RegattaError(f"{folder} has no results. Name a folder that run or download wrote.")
    job = read_job(folder / JOB)
    kind = job.model.WhichOneof("kind")
    if kind in ("script", "flower", "external"):
        raise RegattaError(
            f"this job's module is made by its own code. Load {folder / _WEIGHTS} into that."
        )
    own = _folder_of(folder, job, client)
    if not (own / _WEIGHTS).exists():
        raise RegattaError(f"{own} has no {_WEIGHTS}. Its job may not have succeeded.")
    if kind in ("gpt2", "llama", "huggingface"):
        if missing := missing_extra("load", "transformers"):
            raise RegattaError(f"regatta.load: {missing}")
        from regatta._load.language_models import load_language_model

        whole = Path(private) if private else _whole_folder(folder, own, client)
        module: nn.Module = load_language_model(job, whole, client or 0, base)
        return module.eval()

    description = json.loads((folder / "preprocess.json").read_text(encoding="utf-8"))
    if kind == "torchscript":
        module = _load_torchscript([own / MODULE, folder / MODULE], allow_torchscript)
    else:
        module = make_network(job, description)
    module.load_state_dict(torch.load(own / _WEIGHTS, weights_only=True))
    Preprocessing(job, description).add_to(module)
    return module.eval()


def _folder_of(results: Path, job: JobSpec, client: int | None) -> Path:
    if not job.strategy.HasField("personalized"):
        if client is not None:
            raise RegattaError("this job has one model for all its workers. Leave `client` out.")
        return results
    if client not in range(job.workers.count):
        raise RegattaError(
            f"this job has a model for each client. Give one from 0 to {job.workers.count - 1}."
        )
    return results / f"client_{client}"


def _whole_folder(results: Path, own: Path, client: int | None) -> Path:
    """The folder with the client's whole model. If the client keeps some tensors private, `run`
    copies its whole model to private/WORKER."""
    summary = json.loads((results / SUMMARY).read_text(encoding="utf-8"))
    for entry in (summary.get("eval") or {}).get("clients", []):
        if entry["shard"] == client:
            kept = Path("private", entry["worker"])
            best = [results.parent / kept / "best"] * (results.name == "best")
            return next((f for f in [results / kept, *best] if (f / _WEIGHTS).exists()), own)
    return own


def _load_torchscript(paths: list[Path], allowed: bool) -> Any:
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        raise RegattaError(f"there is no {paths[0]}. Load {_WEIGHTS} into your own module.")
    if not allowed:
        raise RegattaError(
            f"{path} is code, which can read and write your files. Pass allow_torchscript=True if "
            "you trust it."
        )
    return torch.jit.load(path, map_location="cpu")
