"""State dicts as bytes, with every type kept, and without pickle.

The bytes are the length of a JSON text in eight bytes, that text, and the values of the tensors and
arrays in it. JSON's own scalars stand for themselves, and anything else is a list that starts with
its kind. Plain JSON would turn `MultiStepLR`'s integer keys into strings.
"""

import collections
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy
import torch

from regatta._loop.errors import Unfit
from regatta._loop.tensors import bytes_of, from_bytes, is_sharded

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_SEQUENCES["Size"] = torch.Size
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, int, float)}

# A value that is stored after the JSON text. A tensor here is the live one, not a copy.
Value = torch.Tensor | memoryview


class _Unstorable(Exception):
    """Its arguments are the name of a type, and where that was met."""


def flatten(tree: object, name: str) -> tuple[bytes, list[Value]]:
    """The text, and the values in it. `name` is what an error calls the tree."""
    values: list[Value] = []
    try:
        text = json.dumps(_flatten(tree, name, values), separators=(",", ":")).encode()
    except RecursionError:
        raise Unfit(f"{name} holds itself, or is nested too deeply to be stored.") from None
    except _Unstorable as error:
        # The path to the value goes only into the cause, since its keys may be a site's data.
        raise Unfit(
            f"{name} holds a {error.args[0]}, which cannot be stored. Keep to tensors, arrays, "
            "numbers and text, in lists, tuples, sets and dicts"
        ) from TypeError(f"it is {error.args[1]}")
    return text, values


def build(
    text: bytes | bytearray,
    take: Callable[[int], Any],
    device: torch.device,
    shard: Callable[[torch.Tensor], torch.Tensor] = lambda whole: whole,
) -> Any:
    """`take(size)` gives the bytes of the next value, or what `copy_of` made of it. Tensors that
    were not on the CPU go to `device`, and those that were sharded through `shard`."""
    return _Reader(take, device, shard).build(json.loads(text))


def size_of(value: Value) -> int:
    if isinstance(value, memoryview):
        return value.nbytes
    return value.numel() * value.dtype.itemsize


def _bytes_of(value: Value) -> memoryview:
    return value if isinstance(value, memoryview) else bytes_of(value)


def copy_of(value: Any) -> Any:
    return value.detach().clone() if is_sharded(value) else bytes(_bytes_of(value))


def join(text: bytes, values: Iterable[bytes | memoryview]) -> bytes:
    return b"".join([len(text).to_bytes(8, "little"), text, *values])


def encode(tree: object, name: str) -> bytes:
    text, values = flatten(tree, name)
    return join(text, map(_bytes_of, values))


def decode(data: bytes | bytearray, device: torch.device) -> Any:
    end = 8 + int.from_bytes(data[:8], "little")
    rest = memoryview(data)[end:]

    def take(size: int) -> memoryview:
        nonlocal rest
        taken, rest = rest[:size], rest[size:]
        return taken

    return build(data[8:end], take, device)


def _flatten(node: Any, path: str, values: list[Value]) -> Any:
    kind = type(node)
    if node is None or kind in (bool, int, float, str):
        return node
    if isinstance(node, torch.Tensor) and node.layout == torch.strided and not node.is_quantized:
        values.append(node)
        form = "sharded" if is_sharded(node) else "tensor"
        return [form, str(node.dtype).removeprefix("torch."), list(node.shape), node.is_cpu]
    if isinstance(node, numpy.ndarray | numpy.generic) and node.dtype.kind in "biufc":
        values.append(memoryview(node.tobytes()))
        return ["array" if kind is numpy.ndarray else "scalar", node.dtype.str, node.shape]
    if kind is bytes:
        values.append(memoryview(node))
        return ["bytes", len(node)]
    if kind in (torch.dtype, torch.device):
        return [kind.__name__, str(node).removeprefix("torch.")]
    if kind in _SEQUENCES.values() or kind is collections.deque:
        items = sorted(node, key=repr) if kind in (set, frozenset) else node
        flat = [_flatten(item, f"{path}[{i}]", values) for i, item in enumerate(items)]
        return [kind.__name__, flat, getattr(node, "maxlen", None)]
    factory = getattr(node, "default_factory", None)
    if kind in _MAPPINGS.values() or (
        kind is collections.defaultdict and factory in _FACTORIES.values()
    ):
        pairs = [
            [_flatten(key, path, values), _flatten(value, f"{path}[{key!r}]", values)]
            for key, value in node.items()
        ]
        # A module's state dict has the versions of its layers there.
        versions = _flatten(getattr(node, "_metadata", None), path, values)
        return [kind.__name__, pairs, factory and factory.__name__, versions]
    raise _Unstorable(kind.__name__, path)


class _Reader:
    def __init__(
        self,
        take: Callable[[int], Any],
        device: torch.device,
        shard: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._take, self._device, self._shard = take, device, shard

    def build(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *rest = node
        if kind in ("tensor", "sharded"):
            dtype, shape = _dtype(rest[0]), torch.Size(rest[1])
            value = self._take(shape.numel() * dtype.itemsize)
            if is_sharded(value):
                return value
            tensor = from_bytes(value, dtype, shape)
            tensor = self._shard(tensor) if kind == "sharded" else tensor
            return tensor if rest[2] else tensor.to(self._device)
        if kind in ("array", "scalar"):
            size = torch.Size(rest[1]).numel() * numpy.dtype(rest[0]).itemsize
            array = numpy.frombuffer(self._take(size), rest[0]).reshape(rest[1]).copy()
            return array if kind == "array" else array[()]
        if kind == "bytes":
            return bytes(self._take(rest[0]))
        if kind == "dtype":
            return _dtype(rest[0])
        if kind == "device":
            return torch.device("cpu") if rest[0] == "cpu" else self._device
        if kind == "deque":
            return collections.deque(map(self.build, rest[0]), rest[1])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind]([self.build(item) for item in rest[0]])
        items = {self.build(key): self.build(value) for key, value in rest[0]}
        if kind == "defaultdict":
            return collections.defaultdict(_FACTORIES[rest[1]], items)
        mapping = _MAPPINGS[kind](items)
        if rest[2] is not None:
            mapping._metadata = self.build(rest[2])
        return mapping


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch)[name]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the stored state names {name!r} as a dtype.")
    return dtype
