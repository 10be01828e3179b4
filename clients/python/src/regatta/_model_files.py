"""One model's files, in the forms that PyTorch, transformers and PEFT open."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regatta._attachments import COMPANIONS, OF_BASE, Attachments
from regatta._module_file import write_module
from regatta._report import as_settings
from regatta._safetensors import TensorFile, write_selection
from regatta._torch_archive import write_archive
from regatta._version import __version__
from regatta.v1.coordinator_pb2 import DownloadHeader
from regatta.v1.job_pb2 import JobSpec
from regatta.v1.model_pb2 import Model

MODEL = "model.safetensors"
_ADAPTER = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
MODEL_FILES = ("model.pt", _ADAPTER, ADAPTER_CONFIG, MODEL)
CONFIG = "config.json"
# Which pretrained weights a fine-tune was trained from.
_BASE = "base.json"
# The files that a fine-tune has from its base, or about it.
INHERITED_FILES = (*COMPANIONS, _BASE)


def has_adapters(job: JobSpec) -> bool:
    return job.model.HasField("lora") or job.model.huggingface.HasField("lora")


def needs_config(job: JobSpec) -> bool:
    kind = job.model.WhichOneof("kind")
    return kind in ("gpt2", "llama", "huggingface") and not has_adapters(job)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def add_forms(
    model: TensorFile, header: DownloadHeader, attachments: Attachments, client: int = 0
) -> None:
    """Writes model.pt beside the model, and the files for TorchScript, transformers or PEFT."""
    folder, job = model.path.parent, header.job
    write_archive(model, folder / "model.pt")
    if job.model.HasField("torchscript"):
        write_module(attachments, model)
    for name in COMPANIONS:
        if OF_BASE + name in attachments:
            (folder / name).write_bytes(attachments[OF_BASE + name])
    if job.model.HasField("huggingface"):
        # The tensors have the names of transformers or PEFT already.
        name = ADAPTER_CONFIG if has_adapters(job) else CONFIG
        if OF_BASE + name in attachments:
            (folder / name).write_bytes(attachments[OF_BASE + name])
        if has_adapters(job):
            write_selection(folder / _ADAPTER, model, lambda name: name)
        return
    if job.model.HasField("pretrained"):
        write_json(folder / _BASE, _base_record(header))
    # Beside adapters, a config.json would make transformers take them for a whole model.
    if needs_config(job) and OF_BASE + CONFIG in attachments:
        (folder / CONFIG).write_bytes(attachments[OF_BASE + CONFIG])
    elif needs_config(job):
        architecture = (
            header.data.architecture if header.data.HasField("architecture") else job.model
        )
        write_json(folder / CONFIG, _transformers_config(architecture))
    elif job.model.HasField("lora") and _suits_peft(job, client):
        write_selection(folder / _ADAPTER, model, _peft_name)
        write_json(folder / ADAPTER_CONFIG, _peft_config(header, client))


def _base_record(header: DownloadHeader) -> dict[str, Any]:
    record = as_settings(header.job.model.pretrained)
    if header.data.base_commit:
        record["commit"] = header.data.base_commit
    return record | {"digest": f"{header.data.weights_digest:08x}"}


def _transformers_config(model: Model) -> dict[str, Any]:
    gpt2 = model.HasField("gpt2")
    config = as_settings(model.gpt2 if gpt2 else model.llama)
    config["model_type"] = model.WhichOneof("kind")
    config["architectures"] = ["GPT2LMHeadModel" if gpt2 else "LlamaForCausalLM"]
    if model.gpt2.vocab_size < 50257:
        # The defaults in transformers are tokens of GPT-2's own vocabulary, which is larger.
        config["bos_token_id"] = config["eos_token_id"] = None
    if model.llama.HasField("rope_scaling"):
        config["rope_scaling"]["rope_type"] = "llama3"
    return config | {"regatta_version": __version__}


def of_client(values: Sequence[int], client: int) -> int:
    return values[client if len(values) > 1 else 0]


def _suits_peft(job: JobSpec, client: int) -> bool:
    """Whether PEFT can open the client's adapter. It must have one expert, and no part of it may
    have stayed on the worker."""
    strategy = job.strategy.personalized
    whole = strategy.share != "fedsalora" or strategy.export_private
    return whole and of_client(job.model.lora.experts, client) == 1


def _peft_name(name: str) -> str | None:
    if name.endswith(".active_rank"):
        return None
    return "base_model.model." + name.replace(".experts.0.", ".")


def _peft_config(header: DownloadHeader, client: int) -> dict[str, Any]:
    model = header.job.model
    gpt2, base, lora = model.HasField("gpt2"), model.pretrained, model.lora
    llama_layers = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.hub or base.path,
        "revision": (header.data.base_commit or base.revision) if base.hub else None,
        "r": of_client(lora.ranks, client),
        "lora_alpha": lora.alpha,
        "use_rslora": lora.scaling == "sqrt_rank",
        "lora_dropout": lora.dropout,
        "target_modules": ["c_attn", "c_proj", "c_fc"] if gpt2 else llama_layers,
        "fan_in_fan_out": gpt2,
        "bias": "none",
    }
