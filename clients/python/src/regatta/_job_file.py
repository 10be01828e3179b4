"""Reads jobs as the command line does. The coordinator checks their values."""

import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from regatta._errors import InvalidJob
from regatta.v1.job_pb2 import JobSpec

_MAX_FILE_BYTES = 1 << 20
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_UNITS = {"ns": "1e-9", "us": "1e-6", "ms": "1e-3", "s": "1", "m": "60", "h": "3600"}
_AMOUNT = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_UNITS)})"
# The fields of a data source that name columns or classes, which may be given as numbers.
_NAMING_FIELDS = {"label", "features", "ignore", "columns", "classes", "label_map"}


def decode_json(data: bytes) -> str:
    """UTF-8, unless a byte order mark says that it is UTF-16 or UTF-32."""
    encoding = json.detect_encoding(data)
    # A byte order in the name means that it was guessed from zero bytes, for want of a mark.
    if encoding.endswith(("-be", "-le")):
        raise ValueError(
            "it has zero bytes, as UTF-16 without a byte order mark does. Save it as UTF-8."
        )
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start} is not valid {error.encoding.upper()}. Save it as UTF-8."
        ) from None


def read_job(path: Path) -> JobSpec:
    try:
        return parse_job(_read(path))
    except (OSError, ValueError, RecursionError, InvalidJob) as error:
        raise InvalidJob(f"{path}: {error}") from None


def _read(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError("it is longer than 1 MiB, so it is no job file.")
    text = decode_json(data)
    # Comments become spaces, so that an error still gives the right line and column.
    text = _STRING_OR_COMMENT.sub(lambda found: found[1] or re.sub(r".", " ", found[0]), text)
    document = json.loads(text, object_pairs_hook=_without_repeats)
    if not isinstance(document, dict):
        raise ValueError("it must hold a JSON object.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice. Keep one of them.")
        result[key] = value
    return result


def parse_job(job: Mapping[str, Any]) -> JobSpec:
    try:
        return json_format.ParseDict(_as_proto_json(job, JobSpec.DESCRIPTOR, ""), JobSpec())
    except json_format.ParseError as error:
        raise InvalidJob(str(error)) from None


def _as_proto_json(value: Any, message: Any, path: str) -> Any:
    """Rewrites a job file's value as Protobuf's JSON. `message` is the value's descriptor, or None
    for a scalar."""
    if value is not None and message and message.full_name == "google.protobuf.Duration":
        return _as_seconds(value, path)
    if isinstance(value, Mapping) and message and message.full_name == "google.protobuf.Struct":
        return _as_plain_json(value, path)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_as_proto_json(item, message, path) for item in value]
    if not isinstance(value, Mapping) or not message or message.GetOptions().map_entry:
        return value
    result = {}
    for key, item in value.items():
        place = f"{path}.{key}".lstrip(".")
        field = next((f for f in message.fields if key in (f.name, f.json_name)), None)
        if field is None:
            known = ", ".join(f.name for f in message.fields) or "none"
            raise InvalidJob(f"{place}: there is no such field. The fields here are: {known}.")
        if field.name in result:
            raise InvalidJob(f"{place}: this key appears twice, in two spellings. Keep one.")
        naming = message.full_name.startswith("regatta.v1.Data.") and field.name in _NAMING_FIELDS
        # The `classes` of synthetic data is a count.
        if naming and field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            result[field.name] = _as_names(item)
        else:
            result[field.name] = _as_proto_json(item, field.message_type, place)
    if message.full_name == "regatta.v1.Model.Script" and (
        floats := _whole_floats(result.get("config"))
    ):
        result["floats"] = [*result.get("floats", []), *floats]
    return result


def _whole_floats(value: Any, pointer: str = "") -> list[str]:
    """The JSON pointers of the floats that are whole numbers, since a Struct does not tell 1.0 from
    1."""
    if not isinstance(value, dict | list):
        return [pointer] if isinstance(value, float) and value.is_integer() else []
    found = []
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        name = str(key).replace("~", "~0").replace("/", "~1")
        found += _whole_floats(item, f"{pointer}/{name}")
    return found


def _as_plain_json(value: Any, path: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_plain_json(item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain_json(item, path) for item in value]
    if isinstance(value, int) and abs(value) >= 1 << 53:
        raise InvalidJob(
            f"{path}: a whole number of 2^53 or more would be rounded. Put it in quotes."
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_names(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_names(item) for item in value]
    if isinstance(value, Mapping):
        return {_as_names(key): _as_names(item) for key, item in value.items()}
    return str(value) if isinstance(value, Real) and not isinstance(value, bool) else value


def _as_seconds(value: Any, path: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(f"0|(?:{_AMOUNT})+", value):
        raise InvalidJob(f'{path}: {value!r} is not a duration, such as "30s" or "10m".')
    parts = re.findall(_AMOUNT, value)
    return f"{sum(Decimal(amount) * Decimal(_UNITS[unit]) for amount, unit in parts):.9f}s"
