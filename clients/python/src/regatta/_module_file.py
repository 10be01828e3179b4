"""A TorchScript file, which travels to the coordinator and back as one tensor of bytes.

The file is a zip archive, in which each storage is an uncompressed record data/KEY. The results get
the user's own file with the trained values written over those records. A worker has reported where
each tensor lies, in JSON that common/results/module_file.h describes.
"""

import itertools
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from regatta._attachments import Attachments
from regatta._chunks import ELEMENT_BYTES, DamagedStream, size_of
from regatta._safetensors import TensorFile, write_file
from regatta.v1.tensor_pb2 import TENSOR_ROLE_PARAMETER, TensorInfo

MODULE = "module.pt"
# Written instead of MODULE if the trained values cannot be put into the module. It holds the user's
# file as it was given.
PACKED_MODULE = "module.safetensors"
_TENSOR = "torchscript/module"
_PLACES = "torchscript/places"
_WORDS: dict[int, Literal["B", "H", "I", "Q"]] = {1: "B", 2: "H", 4: "I", 8: "Q"}
# The fields of an entry in a zip archive's directory: its flags, its compression, its size, the
# sizes of its name, extra field and comment, and where its own header is.
_ENTRY = struct.Struct("<8xHH12xIHHH8xI")
_HAS_DESCRIPTOR = 1 << 3


def open_module(path: Path) -> TensorFile:
    """ValueError unless it looks like what torch.jit.save writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        names = []
    # Of the two kinds of zip archive that PyTorch writes, only a module's has this entry.
    if not any(name.endswith("/constants.pkl") for name in names):
        raise ValueError("write it with torch.jit.script(module).save(path), not torch.save.")
    return TensorFile(path, _layout(path.stat().st_size), [0])


def write_module(attachments: Attachments, model: TensorFile) -> None:
    """Writes MODULE with the model's values beside the model, or PACKED_MODULE if that fails."""
    if _TENSOR not in attachments:
        raise DamagedStream("the download lacks the job's module.")
    given = attachments[_TENSOR]
    module = bytearray(given)
    try:
        _fill(module, json.loads(attachments[_PLACES]), model)
    except (LookupError, TypeError, ValueError, RecursionError, struct.error):
        path = model.path.with_name(PACKED_MODULE)
        write_file(path, _layout(len(given)), [(0, 0, bytes(given))])
    else:
        model.path.with_name(MODULE).write_bytes(module)


def _layout(size: int) -> list[TensorInfo]:
    return [TensorInfo(name=_TENSOR, dtype="U8", shape=[size], role=TENSOR_ROLE_PARAMETER)]


def _fill(module: bytearray, places: Any, model: TensorFile) -> None:
    """Writes the model's values into the module. Only the records of tensors can change, whatever
    `places` says."""
    records = list(_records(module))
    storages = {start: memoryview(module)[start : start + size] for start, size, _ in records}
    for i, info in enumerate(model.layout):
        if size_of(info):
            place = places[info.name]
            _scatter(info, b"".join(model.read(i)), place, storages[place["record"]])
    for start, _, checksums in records:
        for at in checksums:
            struct.pack_into("<I", module, at, zlib.crc32(storages[start]))


def _records(module: bytearray) -> Iterator[tuple[int, int, list[int]]]:
    """Each storage's start and size, and where the archive has its CRC-32. The archive is patched
    in place, because zipfile would write it anew and lose the records' alignment."""
    (entry,) = struct.unpack_from("<I", module, module.rindex(b"PK\5\6") + 16)
    while module.startswith(b"PK\1\2", entry):
        flags, method, size, name, extra, comment, header = _ENTRY.unpack_from(module, entry)
        path = module[entry + _ENTRY.size : entry + _ENTRY.size + name].split(b"/")
        if method == zipfile.ZIP_STORED and size and len(path) == 3 and path[1] == b"data":
            start = header + 30 + sum(struct.unpack_from("<HH", module, header + 26))
            end, own = start + size, header + 14
            if flags & _HAS_DESCRIPTOR:
                own = end + 4 if module.startswith(b"PK\7\10", end) else end
            yield start, size, [own, entry + 16]
        entry += _ENTRY.size + name + extra + comment


def _scatter(info: TensorInfo, values: bytes, place: Any, storage: memoryview) -> None:
    width, shape = ELEMENT_BYTES[info.dtype], list(info.shape)
    if (place["width"], place["shape"]) != (width, shape):
        raise ValueError("the place is another tensor's.")
    source, target = memoryview(values).cast(_WORDS[width]), storage.cast(_WORDS[width])
    own = [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    # An expanded dimension, with the stride 0, has one value.
    axes = [a for a in zip(shape, own, place["strides"], strict=True) if a[0] > 1 and a[2]]
    if all(step == stride for _, step, stride in axes) and len(axes) == sum(n > 1 for n in shape):
        axes = [(len(source), 1, 1)]
    # Slices run along the longest dimension.
    *others, (count, step, stride) = sorted([(1, 1, 1), *axes])
    for index in itertools.product(*(range(size) for size, _, _ in others)):
        start = sum(i * axis[1] for i, axis in zip(index, others, strict=True))
        at = place["offset"] + sum(i * axis[2] for i, axis in zip(index, others, strict=True))
        target[at : at + count * stride : stride] = source[start : start + count * step : step]
