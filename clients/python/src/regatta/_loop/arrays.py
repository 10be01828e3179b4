"""A model that is a dict of NumPy arrays, as a job combines it."""

from collections.abc import MutableMapping
from typing import Any

import numpy

from regatta._loop.errors import Unfit
from regatta._loop.session import ReadInto
from regatta.v1.tensor_pb2 import TENSOR_ROLE_BUFFER, TENSOR_ROLE_PARAMETER, TensorInfo

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
_DTYPE_NAMES = {numpy.dtype(dtype): name for name, dtype in _DTYPES.items()}


class Arrays:
    """The session's `State` for such a model. The script may change its arrays in place, or put new
    ones into the dict."""

    def __init__(self, arrays: MutableMapping[str, Any]) -> None:
        self._arrays = arrays
        self.layout = [_describe(name, array) for name, array in arrays.items()]

    def frozen_digest(self) -> int:
        return 0

    def check_frozen(self) -> None:
        """Nothing here is frozen. But a new array would be lost, as a change to a frozen tensor
        would, so it is refused."""
        if strays := self._arrays.keys() - {info.name for info in self.layout}:
            raise Unfit(f"the model has gained the array {min(strays)!r}. Give it from the start.")

    def outgoing(self, frozen: bool = False) -> list[memoryview]:
        views = []
        for info in self.layout:
            if info.name not in self._arrays:
                raise Unfit(f"the model has lost the array {info.name!r}. Keep it in the dict.")
            array = numpy.asarray(self._arrays[info.name], _DTYPES[info.dtype], order="C")
            if array.shape != tuple(info.shape):
                raise Unfit(f"the model's {info.name!r} has changed its shape. Keep it as it was.")
            views.append(_bytes_of(array))
        return views

    def receive(self, read_into: ReadInto) -> None:
        fresh = [numpy.empty(info.shape, _DTYPES[info.dtype]) for info in self.layout]
        read_into([_bytes_of(array) for array in fresh])
        for info, array in zip(self.layout, fresh, strict=True):
            self._put(info.name, array)

    def load_given(self, given: list[tuple[TensorInfo, bytearray]]) -> None:
        file = {info.name: (info, data) for info, data in given}
        if odd := file.keys() ^ self._arrays.keys():
            raise Unfit(f"only one of it and the model has the tensor {min(odd)!r}.")
        for own in self.layout:
            info, data = file[own.name]
            if info.shape != own.shape or info.dtype not in _DTYPES:
                raise Unfit(
                    f"its tensor {own.name!r} is {info.dtype}{list(info.shape)}, but the model's "
                    f"is {own.dtype}{list(own.shape)}."
                )
            array = numpy.frombuffer(data, _DTYPES[info.dtype]).reshape(info.shape)
            self._put(own.name, array.astype(_DTYPES[own.dtype]))

    def _put(self, name: str, array: Any) -> None:
        old = self._arrays.get(name)
        if isinstance(old, numpy.ndarray) and old.flags.writeable and old.dtype == array.dtype:
            old[...] = array
        else:
            self._arrays[name] = array


def zeros_of(info: TensorInfo) -> Any:
    if info.dtype not in _DTYPES:
        raise Unfit(f"the tensor {info.name!r} is {info.dtype}, which NumPy lacks. Save it as F32.")
    return numpy.zeros(info.shape, _DTYPES[info.dtype])


def _bytes_of(array: Any) -> memoryview:
    return memoryview(array.reshape(-1).view(numpy.uint8))


def _describe(name: object, array: object) -> TensorInfo:
    known = isinstance(array, numpy.ndarray | numpy.generic) and array.dtype in _DTYPE_NAMES
    if (
        not isinstance(name, str)
        or not isinstance(array, numpy.ndarray | numpy.generic)
        or not known
    ):
        raise Unfit(
            f"the model's {name!r} is not a NumPy array of real numbers under a name. Give "
            "run.rounds a dict of those, or a torch.nn.Module."
        )
    role = TENSOR_ROLE_PARAMETER if array.dtype.kind == "f" else TENSOR_ROLE_BUFFER
    return TensorInfo(name=name, dtype=_DTYPE_NAMES[array.dtype], shape=array.shape, role=role)
