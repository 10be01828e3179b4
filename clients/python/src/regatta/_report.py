"""Messages as JSON, in the form that the command line prints."""

import math
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import ListValue, Struct, Value
from google.protobuf.timestamp_pb2 import Timestamp


def as_dict(message: Message) -> dict[str, Any]:
    """The message as `--json` prints it: every field, with None for absent and non-finite values
    and with enums in lower case."""
    return _object(message, everything=True)


def as_settings(message: Message) -> dict[str, Any]:
    """Only the fields that are set, as in a job file."""
    return _object(message, everything=False)


def _object(message: Message, everything: bool) -> dict[str, Any]:
    given = {field.name for field, _ in message.ListFields()}
    result: dict[str, Any] = {}
    field: Any
    for field in message.DESCRIPTOR.fields:
        if field.name not in given and not everything:
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            value = {key: _value(entry, value[key], everything) for key in sorted(value)}
        elif field.is_repeated:
            value = [_value(field, item, everything) for item in value]
        elif field.has_presence and field.name not in given:
            value = None
        else:
            value = _value(field, value, everything)
        result[field.name] = value
    return result


def _plain(value: Any) -> Any:
    if isinstance(value, Struct):
        return {key: _plain(value[key]) for key in sorted(value.fields)}
    if isinstance(value, ListValue):
        return [_plain(item) for item in value.items()]
    # A Struct has only real numbers, but whoever wrote 128 expects no 128.0.
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53
    return int(value) if whole else value


def _value(field: Any, value: Any, everything: bool) -> Any:
    if isinstance(value, Duration | Timestamp):
        return value.ToJsonString()
    if isinstance(value, Struct):
        return _plain(value)
    if isinstance(value, Value):
        kind = value.WhichOneof("kind")
        return None if kind in (None, "null_value") else _plain(getattr(value, str(kind)))
    if isinstance(value, ListValue):
        return [_value(field, item, everything) for item in value.items()]
    if isinstance(value, Message):
        return _object(value, everything)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if field.enum_type and value in field.enum_type.values_by_number:
        prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
        return field.enum_type.values_by_number[value].name.removeprefix(prefix).lower()
    return value
