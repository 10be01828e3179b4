"""The device that this PyTorch trains on."""

import re

import torch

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
            'Mend the driver, or train on the CPU with REGATTA_DEVICE=cpu or device="cpu".'
        ) from None
    return True


def choose_device(wanted: str | torch.device, local_rank: int = 0) -> torch.device:
    """Where `wanted` names no GPU, the workers of a machine take turns by `local_rank`."""
    name = str(wanted)
    if name == "auto":
        name = "cuda" if _has_gpu() else "cpu"
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise ValueError(f'device: {name!r} is not "auto", "cpu", "cuda" or "cuda:N".')
    count = torch.cuda.device_count()
    if (index := int(match[1] or local_rank % max(count, 1))) >= count:
        raise ValueError(f'device: there is no {name}, as PyTorch sees {count} GPUs. Use "auto".')
    return torch.device("cuda", index)


def describe_device(device: torch.device) -> Device:
    """The worker describes a CPU by itself."""
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        return Device(
            kind="cuda",
            name=gpu.name,
            memory_bytes=gpu.total_memory,
            compute_capability=f"{gpu.major}.{gpu.minor}",
            index=device.index,
            uuid=f"GPU-{gpu.uuid}",
        )
    return Device(kind="cpu")
