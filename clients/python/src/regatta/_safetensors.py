"""Safetensors files, a chunk at a time and without PyTorch.

The `safetensors` package judges whether a file is sound. It cannot give a tensor's raw bytes in
pieces, nor write a file from a stream or with the coordinator's very bytes, so that is done here.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from regatta._chunks import CHUNK_BYTES, ELEMENT_BYTES, Layout, size_of
from regatta.v1.tensor_pb2 import TENSOR_ROLE_PARAMETER, TensorInfo

_LENGTH_BYTES = 8


@dataclass(frozen=True)
class TensorFile:
    path: Path
    layout: Layout
    # Where each tensor starts in the file.
    starts: list[int]

    def read(self, tensor: int) -> Iterator[bytes]:
        size = size_of(self.layout[tensor])
        with self.path.open("rb") as file:
            file.seek(self.starts[tensor])
            for offset in range(0, size, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, size - offset))


def open_file(path: Path) -> TensorFile:
    """Opens a safetensors file that any program may have written. Raises ValueError if it is
    unsound."""
    with path.open("rb") as file:
        start = file.read(_LENGTH_BYTES)
        if start.startswith(b"PK\3\4"):
            raise ValueError("torch.save wrote it. Use safetensors.torch.save_file instead.")
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise ValueError(str(error)) from None
        # The package does not tell the header's order, which a model's checksum follows.
        entries = json.loads(file.read(int.from_bytes(start, "little")))
        data_start = file.tell()
    entries.pop("__metadata__", None)
    layout = [_describe(name, entry) for name, entry in entries.items()]
    return TensorFile(path, layout, [data_start + e["data_offsets"][0] for e in entries.values()])


def _describe(name: str, entry: Any) -> TensorInfo:
    if entry["dtype"] not in ELEMENT_BYTES:
        raise ValueError(f"tensor {name!r} has the unsupported dtype {entry['dtype']!r}.")
    return TensorInfo(
        name=name, dtype=entry["dtype"], shape=entry["shape"], role=TENSOR_ROLE_PARAMETER
    )


def write_file(path: Path, layout: Layout, parts: Iterable[tuple[int, int, bytes]]) -> TensorFile:
    """Writes the same bytes as the coordinator would. `parts` is what `_chunks.checked` yields."""
    offsets, end = [0] * len(layout), 0
    # The widest elements come first, which aligns every tensor.
    for i in sorted(range(len(layout)), key=lambda i: -ELEMENT_BYTES[layout[i].dtype]):
        offsets[i], end = end, end + size_of(layout[i])
    checksums = [0] * len(layout)
    data_start = len(_header(layout, offsets, checksums))
    with path.open("wb") as file:
        for tensor, offset, data in parts:
            file.seek(data_start + offsets[tensor] + offset)
            file.write(data)
            checksums[tensor] = zlib.crc32(data, checksums[tensor])
        file.seek(0)
        file.write(_header(layout, offsets, checksums))
    return TensorFile(path, layout, [data_start + offset for offset in offsets])


def write_selection(
    path: Path, source: TensorFile, rename: Callable[[str], str | None]
) -> TensorFile:
    """Copies the tensors to which `rename` gives a name."""
    layout, origins = [], []
    for origin, info in enumerate(source.layout):
        if name := rename(info.name):
            aliases = filter(None, map(rename, info.aliases))
            origins.append(origin)
            layout.append(
                TensorInfo(
                    name=name, dtype=info.dtype, shape=info.shape, role=info.role, aliases=aliases
                )
            )
    parts = (
        (tensor, number * CHUNK_BYTES, data)
        for tensor, origin in enumerate(origins)
        for number, data in enumerate(source.read(origin))
    )
    return write_file(path, layout, parts)


def _header(layout: Layout, offsets: list[int], checksums: list[int]) -> bytes:
    """The file's header. Its length does not depend on the checksums, so it can be written last."""
    document: dict[str, Any] = {}
    own = []
    for info, offset, checksum in zip(layout, offsets, checksums, strict=True):
        span = [offset, offset + size_of(info)]
        document[info.name] = {"dtype": info.dtype, "shape": list(info.shape), "data_offsets": span}
        aliases = {"aliases": list(info.aliases)} if info.aliases else {}
        own.append({"name": info.name, "role": info.role, "crc32": f"{checksum:08x}", **aliases})
    document["__metadata__"] = {"format": "pt", "regatta": _compact({"version": 1, "tensors": own})}
    text = _compact(document).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True, ensure_ascii=False)
