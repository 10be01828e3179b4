"""Digests of samples, by which workers compare their data."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from regatta._loop.errors import Unfit
from regatta._loop.tensors import bytes_of


def digest_of(value: Any, digest: int) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return zlib.crc32(bytes_of(value), digest_of(f"{value.dtype}{list(value.shape)}", digest))
    if isinstance(value, numpy.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return zlib.crc32(f"{value!r},".encode(), digest)
    if isinstance(value, bytes):
        return zlib.crc32(value, digest_of(len(value), digest))
    if hasattr(value, "__array_interface__"):  # PIL's images have one too.
        array = numpy.asarray(value)
        content = array.tolist() if array.dtype.hasobject else array.tobytes()
        return digest_of([array.dtype.str, array.shape, content], digest)
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if not isinstance(value, Sequence):
        raise Unfit(
            f"a sample holds a {type(value).__name__}, which cannot be compared between workers. "
            'Name the data instead, as in data_version="2024-06".'
        )
    for item in value:
        digest = digest_of(item, digest)
    return digest_of(len(value), digest)
