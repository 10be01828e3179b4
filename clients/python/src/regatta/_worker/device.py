"""What a worker trains on."""

import os
import platform
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy
import torch

from regatta._worker.errors import Unfit
from regatta.v1.status_pb2 import Device


def _has_gpu() -> bool:
    """Raises ValueError where PyTorch has CUDA, and finds a driver that it cannot use."""
    if torch.version.cuda is None:
        return torch.cuda.is_available()
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if re.search("Found no NVIDIA driver|No CUDA GPUs are available", str(error)):
            return False
        raise ValueError(
            f"device: PyTorch cannot use NVIDIA's driver: {str(error).splitlines()[0]} "
            'Mend the driver, or train on the CPU with device="cpu".'
        ) from None
    return True


def choose_device(wanted: str | torch.device) -> torch.device:
    name = str(wanted)
    if name == "auto":
        name = "cuda" if _has_gpu() else "cpu"
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise ValueError(f'device: {name!r} is not "auto", "cpu", "cuda" or "cuda:N".')
    if (index := int(match[1] or 0)) >= (count := torch.cuda.device_count()):
        raise ValueError(f'device: there is no {name}, as PyTorch sees {count} GPUs. Use "auto".')
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> Device:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return Device(
            kind="cuda",
            name=gpu.name,
            memory_bytes=gpu.total_memory,
            compute_capability=f"{gpu.major}.{gpu.minor}",
            index=device.index,
        )
    name = platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Device(kind="cpu", name=name, memory_bytes=memory)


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


def seed_generators(seed: int, device: torch.device) -> None:
    """The global ones that models and augmentations draw from."""
    # torch.manual_seed would take longer than a small model's step.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index].manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed & 0xFFFFFFFF)


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """What is drawn inside is drawn again afterwards."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(python_state)
    numpy.random.set_state(numpy_state)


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
