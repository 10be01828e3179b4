"""Loads a job's language model as a transformers model."""

import json
import math
import os
import zlib
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, GenerationConfig

from regatta._errors import RegattaError
from regatta._extras import missing_extra
from regatta._load.experts import add_adapters
from regatta._model_files import ADAPTER_CONFIG, CONFIG, has_adapters, of_client
from regatta._safetensors import open_file
from regatta.v1.job_pb2 import JobSpec

Place = str | os.PathLike[str]


def load_language_model(job: JobSpec, folder: Path, client: int, base: Place | None) -> Any:
    if not has_adapters(job):
        return _from_pretrained(folder)
    if job.model.HasField("huggingface"):
        model = _load_with_peft(folder, base)
    else:
        model = _from_pretrained(_find_base(job, folder, base)).requires_grad_(False)
        lora = job.model.lora
        rank, experts = (of_client(values, client) for values in (lora.ranks, lora.experts))
        scale = lora.alpha / (rank if lora.scaling == "rank" else math.sqrt(rank))
        tensors = torch.load(folder / "model.pt", weights_only=True)
        try:
            add_adapters(model, tensors, lora, experts, scale)
        except KeyError as error:
            raise RegattaError(
                f"{folder} lacks the tensor {error}, which client {client} has kept on its worker. "
                "Pass that folder, ID.private/JOB in the worker's --state-dir, as `private`."
            ) from None
    if (folder / "generation_config.json").exists():
        inner = model.get_base_model() if job.model.HasField("huggingface") else model
        inner.generation_config = GenerationConfig.from_pretrained(folder)
    return model


def _from_pretrained(source: Place, revision: str | None = None) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        source, revision=revision, dtype=torch.float32, trust_remote_code=False
    )


def _load_with_peft(folder: Path, base: Place | None) -> Any:
    if missing := missing_extra("huggingface", "peft"):
        raise RegattaError(f"regatta.load: {missing}")
    from peft import PeftModel

    config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
    if base is None and config["revision"]:
        model = _from_pretrained(config["base_model_name_or_path"], config["revision"])
    else:
        model = _from_pretrained(_existing(Path(base or config["base_model_name_or_path"])))
    return PeftModel.from_pretrained(model, folder)


def _existing(base: Path) -> Path:
    if not (base / CONFIG).exists():
        raise RegattaError(f"the pretrained model is not in {base}. Pass its folder as `base`.")
    return base


def _find_base(job: JobSpec, folder: Path, given: Place | None) -> Path:
    source, path = job.model.pretrained, folder / "base.json"
    record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    if given is None and source.hub:
        wanted = [CONFIG, "model*.safetensors", "model.safetensors.index.json"]
        revision = record.get("commit", source.revision)
        given = snapshot_download(source.hub, revision=revision, allow_patterns=wanted)
    base = _existing(Path(given or source.path))
    if record.get("digest", digest := f"{_digest_of(base):08x}") != digest:
        raise RegattaError(
            f"{base} is not the model that the adapters were trained on: its digest is {digest}, "
            f"but {path} has {record['digest']}. Pass that model's folder as `base`."
        )
    return base


def _digest_of(base: Path) -> int:
    """The checksum of all the base model's tensors, in the order of the files and of their
    headers."""
    names = ["model.safetensors"]
    if not (base / names[0]).exists():
        index = json.loads((base / "model.safetensors.index.json").read_text(encoding="utf-8"))
        names = sorted(set(index["weight_map"].values()))
    digest = 0
    for file in (open_file(base / name) for name in names):
        for tensor in range(len(file.layout)):
            for chunk in file.read(tensor):
                digest = zlib.crc32(chunk, digest)
    return digest
