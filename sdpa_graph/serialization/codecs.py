"""How each kind of value is spelled in JSON, in both directions."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from sdpa_graph.nodes.errors import GraphFormatError

_NON_FINITE = ("inf", "-inf", "nan")
_EXCERPT_LENGTH = 40


class JsonObject(dict[str, Any]):
    """Remembers repeated keys, which a dict would silently drop."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.repeated: list[str] = []
        for key, value in pairs:
            if key in self:
                self.repeated.append(key)
            self[key] = value


@dataclass(frozen=True)
class Codec:
    """`read` also takes the value's path in the file, for its errors."""

    read: Callable[[Any, str], Any]
    write: Callable[[Any], Any] = lambda value: value
    first_version: int = 1


def malformed(path: str, message: str) -> GraphFormatError:
    return GraphFormatError(f"{path}: {message}")


def unexpected(path: str, expected: str, value: object) -> GraphFormatError:
    if isinstance(value, dict | list):
        found = "an object" if isinstance(value, dict) else "an array"
    else:
        found = json.dumps(value)
        found = found if len(found) <= _EXCERPT_LENGTH else f"{found[:_EXCERPT_LENGTH]}..."
    return malformed(path, f"expected {expected}, found {found}")


def read_object(value: object, path: str) -> JsonObject:
    if not isinstance(value, JsonObject):
        raise unexpected(path, "an object", value)
    if value.repeated:
        raise malformed(path, f"duplicate key {value.repeated[0]!r}")
    return value


def read_record(value: object, path: str, fields: Mapping[str, Codec]) -> dict[str, Any]:
    """An object with exactly the keys of `fields`."""
    record = read_object(value, path)
    for key in record:
        if key not in fields:
            raise malformed(path, f"unknown key {key!r}; the keys are {', '.join(fields)}")
    return {key: read_field(record, path, key, codec) for key, codec in fields.items()}


def read_field(record: JsonObject, path: str, key: str, codec: Codec) -> Any:
    if key not in record:
        raise malformed(path, f"missing key {key!r}")
    return codec.read(record[key], f"{path}.{key}")


def write_record(source: object, fields: Mapping[str, Codec]) -> dict[str, Any]:
    return {key: codec.write(getattr(source, key)) for key, codec in fields.items()}


def _exactly(kind: type, expected: str) -> Codec:
    def read(value: object, path: str) -> object:
        if type(value) is not kind:
            raise unexpected(path, expected, value)
        return value

    return Codec(read)


def _read_number(value: object, path: str) -> int | float:
    if isinstance(value, str) and value in _NON_FINITE:
        return float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise unexpected(path, 'a number, "inf", "-inf" or "nan"', value)
    if isinstance(value, float) and not math.isfinite(value):
        raise malformed(path, 'a number that is not finite is written "inf", "-inf" or "nan"')
    return value


def _read_float(value: object, path: str) -> float:
    try:
        return float(_read_number(value, path))
    except OverflowError:
        raise unexpected(path, "a number that fits a float", value) from None


def _write_number(number: float) -> float | str:
    return number if isinstance(number, int) or math.isfinite(number) else str(number)


STRING = _exactly(str, "a string")
INTEGER = _exactly(int, "an integer")
FLAG = _exactly(bool, "true or false")
NUMBER = Codec(_read_number, _write_number)  # an integer stays one
FLOAT = Codec(_read_float, _write_number)


def one_of(choices: Collection[str]) -> Codec:
    def read(value: object, path: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise unexpected(path, f"one of {', '.join(choices)}", value)
        return value

    return Codec(read)


def member_of(enum: type[Enum]) -> Codec:
    name = one_of(enum.__members__)
    return Codec(lambda value, path: enum[name.read(value, path)], lambda member: member.name)


def since(version: int, codec: Codec) -> Codec:
    return replace(codec, first_version=version)


def optional(codec: Codec) -> Codec:
    return Codec(
        lambda value, path: None if value is None else codec.read(value, path),
        lambda value: None if value is None else codec.write(value),
    )


def array_of(codec: Codec, length: int | None = None) -> Codec:
    def read(value: object, path: str) -> tuple[Any, ...]:
        if not isinstance(value, list):
            raise unexpected(path, "an array", value)
        if length not in (None, len(value)):
            raise malformed(path, f"expected {length} entries, found {len(value)}")
        return tuple(codec.read(entry, f"{path}[{at}]") for at, entry in enumerate(value))

    return Codec(read, lambda values: [codec.write(value) for value in values])


def object_of(codec: Codec) -> Codec:
    """An object with keys of any name, which are written in sorted order."""

    def read(value: object, path: str) -> dict[str, Any]:
        entries = read_object(value, path).items()
        return {key: codec.read(entry, f"{path}.{key}") for key, entry in entries}

    return Codec(read, lambda entries: {key: codec.write(entries[key]) for key in sorted(entries)})
