"""PyTorch's tensors as the protocol's."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from regatta._chunks import CHUNK_BYTES, Layout, checked, chunks_of
from regatta.v1.tensor_pb2 import TensorChunk, TensorInfo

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


class Bundle(NamedTuple):
    """What one stream carries. `values` has each of the layout's names."""

    layout: Layout
    values: Tensors


def describe(info: TensorInfo) -> str:
    return f"{info.dtype}{list(info.shape)}"


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Row-major. For a contiguous tensor on the CPU, this is its own memory."""
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def copy_to_host(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def send(bundle: Bundle) -> Iterator[TensorChunk]:
    def read(tensor: int) -> Iterator[bytes]:
        data = bytes_of(bundle.values[bundle.layout[tensor].name])
        for offset in range(0, len(data), CHUNK_BYTES):
            yield data[offset : offset + CHUNK_BYTES].tobytes()

    return chunks_of(bundle.layout, read)


def receive(layout: Layout, chunks: Iterator[TensorChunk]) -> Bundle:
    values = {
        info.name: torch.empty(list(info.shape), dtype=DTYPES[info.dtype], device="cpu")
        for info in layout
    }
    memory = [bytes_of(tensor) for tensor in values.values()]
    for tensor, offset, data in checked(layout, chunks):
        memory[tensor][offset : offset + len(data)] = data
    return Bundle(layout, values)
