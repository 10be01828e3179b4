"""The free-form settings of a job, as Python values."""

from collections.abc import Container
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct


def as_python(settings: Struct, floats: Container[str] = ()) -> dict[str, Any]:
    """A whole number is an int, unless its JSON pointer is among `floats`."""
    return dict(_typed(MessageToDict(settings), floats))


def _typed(value: Any, floats: Container[str], pointer: str = "") -> Any:
    """Protobuf has every number as a float, and a layer's width must be an int."""
    if isinstance(value, dict):
        names = {key: key.replace("~", "~0").replace("/", "~1") for key in sorted(value)}
        return {key: _typed(value[key], floats, f"{pointer}/{names[key]}") for key in names}
    if isinstance(value, list):
        return [_typed(item, floats, f"{pointer}/{at}") for at, item in enumerate(value)]
    if type(value) not in (int, float):
        return value
    whole = float(value).is_integer() and abs(value) <= 2**53
    return int(value) if whole and pointer not in floats else float(value)
