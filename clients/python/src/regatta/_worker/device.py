"""What a worker does with its device."""

from collections.abc import Mapping
from typing import Any

import torch

from regatta._loop.errors import Unfit
from regatta.v1.status_pb2 import Device

AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(wanted: str, device: Device) -> str:
    native_bf16 = device.kind == "cuda" and float(device.compute_capability) >= 8
    if wanted == "auto":
        return "bf16" if native_bf16 else "fp32"
    if wanted == "bf16" and device.kind == "cuda" and not native_bf16:
        raise Unfit(f'{device.name} has no bf16. Set "precision" to "auto" or "fp16".')
    return wanted


def is_usable(device: torch.device) -> bool:
    """After some CUDA faults, only a new process can use the GPU."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def move(batch: Any, device: torch.device) -> Any:
    """Moves the tensors in any nesting of tuples, lists and dicts."""
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: move(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [move(item, device) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    return batch
