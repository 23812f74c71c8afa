"""How each kind of value is spelled in JSON: read, written and described."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from sdpa_graph.nodes.errors import GraphFormatError
from sdpa_graph.serialization.limits import MAX_DIGITS, MAX_ENTRIES, MAX_NAME_LENGTH

ROOT = "$"

_NON_FINITE = ("inf", "-inf", "nan")
_EXCERPT_LENGTH = 40
_LARGEST_INTEGER = 10**MAX_DIGITS - 1
_EXACT_IN_DOUBLE = 2**53
_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN_KEY = re.compile(rf"\w{{1,{_EXCERPT_LENGTH}}}", re.ASCII)


class JsonObject(dict[str, Any]):
    """Takes no more memory than a dict, since a file may have millions."""

    __slots__ = ()
    repeated: str | None = None


class _RepetitiveObject(JsonObject):
    """Remembers the first repeated key, which a dict would silently drop."""


_EMPTY = JsonObject()


def json_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    if not pairs:
        return _EMPTY
    if len(found := JsonObject(pairs)) < len(pairs):
        found, counts = _RepetitiveObject(pairs), Counter(key for key, _ in pairs)
        found.repeated = next(key for key, count in counts.items() if count > 1)
    return found


@dataclass(frozen=True)
class Codec:
    """`read` also takes the value's path in the file, for its errors. `schema` is JSON Schema."""

    read: Callable[[Any, str], Any]
    write: Callable[[Any], Any] = lambda value: value
    schema: Mapping[str, Any] = field(default_factory=dict)
    first_version: int = 1
    is_required: bool = True


Fields = Mapping[str, Codec]


def malformed(path: str, message: str) -> GraphFormatError:
    return GraphFormatError(f"{path}: {message}")


def excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[:_EXCERPT_LENGTH]}..."


def unexpected(path: str, expected: str, value: object) -> GraphFormatError:
    if isinstance(value, dict | list):
        found = "an object" if isinstance(value, dict) else "an array"
    else:
        found = excerpt(json.dumps(value))
    return malformed(path, f"expected {expected}, found {found}")


def member_path(path: str, key: str) -> str:
    return f"{path}.{key}" if _PLAIN_KEY.fullmatch(key) else f"{path}[{json.dumps(excerpt(key))}]"


def read_object(value: object, path: str) -> JsonObject:
    if not isinstance(value, JsonObject):
        raise unexpected(path, "an object", value)
    if value.repeated is not None:
        raise malformed(path, f"duplicate key {excerpt(value.repeated)!r}")
    return value


def read_record(value: object, path: str, fields: Fields) -> dict[str, Any]:
    """An object with the required keys of `fields`, and none that is not there."""
    record = read_object(value, path)
    for key in record:
        if key not in fields:
            message = f"unknown key {excerpt(key)!r}; the keys are {', '.join(fields)}"
            raise malformed(path, message)
    return {
        key: read_field(record, path, key, codec)
        for key, codec in fields.items()
        if codec.is_required or key in record
    }


def read_field(record: JsonObject, path: str, key: str, codec: Codec) -> Any:
    if key not in record:
        raise malformed(path, f"missing key {key!r}")
    return codec.read(record[key], f"{path}.{key}")


def write_record(source: object, fields: Fields) -> dict[str, Any]:
    return {key: codec.write(getattr(source, key)) for key, codec in fields.items()}


def record_schema(fields: Fields) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {key: codec.schema for key, codec in fields.items()},
        "required": [key for key, codec in fields.items() if codec.is_required],
        "additionalProperties": False,
    }


def _read_string(value: object, path: str) -> str:
    if not isinstance(value, str):
        raise unexpected(path, "a string", value)
    if len(value) > MAX_NAME_LENGTH:
        raise unexpected(path, f"no more than the limit of {MAX_NAME_LENGTH} characters", value)
    if _SURROGATE.search(value):
        raise unexpected(path, "text with no lone surrogate", value)
    return value


def _read_integer(value: object, path: str) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_DOUBLE:
        return int(value)  # some tools write 2.0, which JSON Schema counts as an integer too
    if type(value) is not int:
        raise unexpected(path, "an integer", value)
    if abs(value) > _LARGEST_INTEGER:
        raise malformed(path, f"the integer has more digits than the limit of {MAX_DIGITS}")
    return value


def _read_flag(value: object, path: str) -> bool:
    if not isinstance(value, bool):
        raise unexpected(path, "true or false", value)
    return value


def _read_number(value: object, path: str) -> int | float:
    if isinstance(value, str) and value.lower() in _NON_FINITE:
        return float(value)
    if type(value) is int:
        return _read_integer(value, path)
    if not isinstance(value, float):
        raise unexpected(path, 'a number, "inf", "-inf" or "nan"', value)
    if not math.isfinite(value):
        raise malformed(path, 'a number that is not finite is written "inf", "-inf" or "nan"')
    return value


def _write_number(number: float) -> float | str:
    if isinstance(number, int):
        return int(number)
    return number if math.isfinite(number) else str(number)


UNREAD = Codec(lambda value, _: value)
STRING = Codec(_read_string, schema={"type": "string", "maxLength": MAX_NAME_LENGTH})
INTEGER = Codec(_read_integer, schema={"type": "integer"})
FLAG = Codec(_read_flag, schema={"type": "boolean"})
# An integer stays one.
NUMBER = Codec(
    _read_number, _write_number, {"anyOf": [{"type": "number"}, {"enum": list(_NON_FINITE)}]}
)
FLOAT = replace(NUMBER, read=lambda value, path: float(_read_number(value, path)))


def named(meanings: Mapping[str, Any]) -> Codec:
    """One of some names, in any letter case. Of two that mean the same, the first is written."""
    by_lower_case = {name.lower(): meaning for name, meaning in meanings.items()}
    names = {meaning: name for name, meaning in reversed(list(meanings.items()))}

    def read(value: object, path: str) -> Any:
        if not isinstance(value, str) or value.lower() not in by_lower_case:
            raise unexpected(path, f"one of {', '.join(meanings)}", value)
        return by_lower_case[value.lower()]

    return Codec(read, names.__getitem__, {"enum": list(meanings)})


def one_of(choices: Collection[str]) -> Codec:
    return named({choice: choice for choice in choices})


def member_of(enum: type[Enum]) -> Codec:
    return named(enum.__members__)


def since(version: int, codec: Codec) -> Codec:
    return replace(codec, first_version=version)


def if_present(codec: Codec) -> Codec:
    return replace(codec, is_required=False)


def optional(codec: Codec, unset: object = None) -> Codec:
    """`null` stands for `unset`."""
    return Codec(
        lambda value, path: unset if value is None else codec.read(value, path),
        lambda value: None if value == unset else codec.write(value),
        {"anyOf": [codec.schema, {"type": "null"}]},
    )


def with_default(codec: Codec, default: object) -> Codec:
    """`null` is read as `default`, which is written out like any other value."""
    return replace(optional(codec, default), write=codec.write)


def array_of(codec: Codec, length: int | None = None, limit: int = MAX_ENTRIES) -> Codec:
    def read(value: object, path: str) -> tuple[Any, ...]:
        if not isinstance(value, list):
            raise unexpected(path, "an array", value)
        if length not in (None, len(value)):
            raise malformed(path, f"expected {length} entries, found {len(value)}")
        _check_count(value, path, limit)
        return tuple(codec.read(entry, f"{path}[{at}]") for at, entry in enumerate(value))

    sizes = {"maxItems": limit} if length is None else {"minItems": length, "maxItems": length}
    schema = {"type": "array", "items": codec.schema, **sizes}
    return Codec(read, lambda values: [codec.write(value) for value in values], schema)


def object_of(codec: Codec, limit: int = MAX_ENTRIES) -> Codec:
    """An object with keys of any name. They are read and written in sorted order."""

    def read(value: object, path: str) -> dict[str, Any]:
        entries = read_object(value, path)
        _check_count(entries, path, limit)
        return {
            _read_string(key, path): codec.read(entries[key], member_path(path, key))
            for key in sorted(entries)
        }

    return Codec(
        read,
        lambda entries: {key: codec.write(entries[key]) for key in sorted(entries)},
        {"type": "object", "additionalProperties": codec.schema, "maxProperties": limit},
    )


def _check_count(entries: Collection[object], path: str, limit: int) -> None:
    if len(entries) > limit:
        raise malformed(path, f"there are {len(entries)} entries, and the limit is {limit}")
