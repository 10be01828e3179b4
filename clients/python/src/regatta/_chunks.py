"""Tensor streams, as tensor.proto describes them."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from regatta.v1.tensor_pb2 import TensorChunk, TensorInfo

Layout = Sequence[TensorInfo]

CHUNK_BYTES = 1 << 20
ELEMENT_BYTES = {
    "F64": 8,
    "F32": 4,
    "F16": 2,
    "BF16": 2,
    "I64": 8,
    "I32": 4,
    "I16": 2,
    "I8": 1,
    "U8": 1,
    "BOOL": 1,
}


class DamagedStream(Exception):
    """A stream was cut short or changed on its way, so asking again may help."""


def size_of(info: TensorInfo) -> int:
    """The tensor's size in bytes."""
    return ELEMENT_BYTES[info.dtype] * math.prod(info.shape)


def chunks_of(layout: Layout, read: Callable[[int], Iterable[bytes]]) -> Iterator[TensorChunk]:
    """`read` gives a tensor's bytes by its index, at most CHUNK_BYTES at a time."""
    for tensor in range(len(layout)):
        offset = 0
        for data in read(tensor):
            yield TensorChunk(tensor=tensor, offset=offset, data=data, crc32=zlib.crc32(data))
            offset += len(data)


def checked(layout: Layout, chunks: Iterator[TensorChunk]) -> Iterator[tuple[int, int, bytes]]:
    """Yields each chunk's tensor index, offset and data. If this ends without raising
    DamagedStream, every byte of the layout has come once, in order and intact."""
    for tensor, info in enumerate(layout):
        offset, size = 0, size_of(info)
        while offset < size:
            chunk = next(chunks, None)
            if chunk is None:
                raise DamagedStream(f"tensor {info.name!r} ends after {offset} of {size} bytes.")
            data = chunk.data
            in_place = (chunk.tensor, chunk.offset) == (tensor, offset)
            if not in_place or not 0 < len(data) <= size - offset:
                raise DamagedStream(f"tensor {info.name!r} lacks its chunk at byte {offset}.")
            if zlib.crc32(data) != chunk.crc32:
                raise DamagedStream(f"tensor {info.name!r} fails its checksum.")
            yield tensor, offset, data
            offset += len(data)
    if next(chunks, None) is not None:
        raise DamagedStream("chunks follow the last tensor.")
