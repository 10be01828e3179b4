"""Writes what `torch.load` reads, without PyTorch.

The archive is an uncompressed zip file: data.pkl is a pickle that describes the tensors, and
data/KEY holds the raw bytes of each storage.
"""

import math
import pickle
import struct
import zipfile
from collections.abc import Iterable
from pathlib import Path

from regatta._chunks import size_of
from regatta._safetensors import TensorFile
from regatta.v1.tensor_pb2 import TensorInfo

_STORAGES = {
    "F64": b"Double",
    "F32": b"Float",
    "F16": b"Half",
    "BF16": b"BFloat16",
    "I64": b"Long",
    "I32": b"Int",
    "I16": b"Short",
    "I8": b"Char",
    "U8": b"Byte",
    "BOOL": b"Bool",
}
_ALIGNMENT = 64
# From this size on, a record's header has Zip64's field.
_LARGE = 1 << 30


def write_archive(tensors: TensorFile, path: Path) -> None:
    items = b"".join(
        _text(name) + _tensor(info, key)
        for key, info in enumerate(tensors.layout)
        for name in (info.name, *info.aliases)
    )
    state_dict = _call(b"collections", b"OrderedDict") + pickle.MARK + items + pickle.SETITEMS
    records = {
        "data.pkl": pickle.PROTO + b"\2" + state_dict + pickle.STOP,
        "byteorder": b"little",
        "version": b"3\n",
    }
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in records.items():
            _add(archive, file.tell(), name, len(data), [data])
        for key, info in enumerate(tensors.layout):
            _add(archive, file.tell(), f"data/{key}", size_of(info), tensors.read(key))


def _add(archive: zipfile.ZipFile, at: int, name: str, size: int, parts: Iterable[bytes]) -> None:
    """Pads the record's header as PyTorch does, so that its bytes are aligned in a mapped file."""
    entry, large = zipfile.ZipInfo(f"model/{name}"), size >= _LARGE
    # Before the record's bytes come its header, its name, the start of the padding field, and the
    # Zip64 field.
    padding = -(at + 30 + len(entry.filename) + 4 + 20 * large) % _ALIGNMENT
    entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(entry, "w", force_zip64=large) as record:
        record.writelines(parts)


def _tensor(info: TensorInfo, key: int) -> bytes:
    shape = list(info.shape)
    kind = _global(b"torch", _STORAGES[info.dtype] + b"Storage")
    storage = [_text("storage"), kind, _text(str(key)), _text("cpu"), _number(math.prod(shape))]
    return _call(
        b"torch._utils",
        b"_rebuild_tensor_v2",
        _tuple(storage) + pickle.BINPERSID,
        _number(0),  # The offset.
        _tuple(map(_number, shape)),
        _tuple(_number(math.prod(shape[i + 1 :])) for i in range(len(shape))),  # The strides.
        pickle.NEWFALSE,  # requires_grad.
        _call(b"collections", b"OrderedDict"),  # The hooks.
    )


def _text(text: str) -> bytes:
    data = text.encode()
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _number(value: int) -> bytes:
    return pickle.LONG1 + b"\x08" + value.to_bytes(8, "little")


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _global(module: bytes, name: bytes) -> bytes:
    return pickle.GLOBAL + module + b"\n" + name + b"\n"


def _call(module: bytes, name: bytes, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(arguments) + pickle.REDUCE
