"""PyTorch's tensors as bytes."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Tensors = dict[str, torch.Tensor]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `bytes_of` gives the tensor's own memory, rather than a copy."""
    return tensor.is_cpu and tensor.is_contiguous()


def is_sharded(value: object) -> bool:
    """Whether the value is a DTensor. That class takes a second to import, so this does not use
    it."""
    return hasattr(value, "_local_tensor")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The part of the tensor that this rank holds."""
    return getattr(tensor, "_local_tensor", tensor)


def own_rows(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """This rank's part of `whole`, if `like` is sharded."""
    if not is_sharded(like):
        return whole
    rows = math.ceil(len(whole) / like.device_mesh.size())
    return whole[like.device_mesh.get_local_rank() * rows :][:rows]


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The tensor's bytes, in row-major order."""
    if not is_plain(tensor):
        tensor = tensor.detach().cpu().contiguous()
    if not tensor.nbytes:
        return memoryview(b"")
    # This uses ctypes, because a tensor that NumPy has viewed can never be resized again.
    memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


def from_bytes(
    data: bytes | bytearray | memoryview, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    """A copy, on the CPU."""
    tensor = torch.empty(list(shape), dtype=dtype, device="cpu")
    if tensor.nbytes:
        bytes_of(tensor)[:] = data
    return tensor


def copy_to_host(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
