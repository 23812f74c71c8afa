"""From the contents of a file to JSON values, within the limits."""

import json
import re
from collections.abc import Iterator

from sdpa_graph.nodes.errors import GraphFormatError
from sdpa_graph.serialization.codecs import JsonObject, json_object, malformed
from sdpa_graph.serialization.extent import first_excess
from sdpa_graph.serialization.limits import MAX_DIGITS, MAX_FILE_SIZE

_BYTE_ORDER_MARK = "\ufeff"
_SPACE = re.compile(r"[ \t\r\n]*")
# cuDNN sorts its keys, so each of its dumps starts alike.
_DUMP_START = re.compile(r'\{\s*+"context"\s*+:')
_DUMP_VERSION = re.compile(r'"json_version"\s*+:')
# Converting a long integer takes quadratic time. Its start is enough for a codec to refuse it.
_DECODER = json.JSONDecoder(
    object_pairs_hook=json_object, parse_int=lambda digits: int(digits[: MAX_DIGITS + 2])
)


def parse(contents: str | bytes) -> object:
    """The file's one value, or the one graph in a log of cuDNN frontend's."""
    text = _decoded(contents)
    if _DUMP_VERSION.search(text) and _DUMP_START.search(text):
        return _only_dump(text)
    value, end = _value_at(text, _after_space(text, 0))
    if (rest := _after_space(text, end)) < len(text):
        raise _malformed_at(text, rest, "not JSON: more text follows the graph")
    return value


def _decoded(contents: str | bytes) -> str:
    if not isinstance(contents, str | bytes | bytearray):
        raise TypeError(
            f"a saved graph is str or bytes, not {type(contents).__name__}: "
            "pass the file's contents"
        )
    if len(contents) > MAX_FILE_SIZE:
        raise GraphFormatError(f"the file is larger than the limit of {MAX_FILE_SIZE >> 20} MiB")
    try:
        text = (
            contents
            if isinstance(contents, str)
            else contents.decode(json.detect_encoding(contents))
        )
    except UnicodeDecodeError as error:
        raise malformed(f"byte {error.start}", "not UTF-8, UTF-16 or UTF-32 text") from None
    return text.removeprefix(_BYTE_ORDER_MARK)


def _after_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    assert space is not None
    return space.end()


def _value_at(text: str, start: int) -> tuple[object, int]:
    if excess := first_excess(text, start):
        raise _malformed_at(text, *excess)
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise _malformed_at(text, error.pos, f"not JSON: {error.msg}") from None


def _only_dump(text: str) -> object:
    """A log repeats a graph each time that it is validated, under a new `gid`."""
    dumps = _dumps(text)
    first_start, first = next(dumps)
    for start, dump in dumps:
        if dump.repeated is not None or {**dump, "gid": None} != {**first, "gid": None}:
            message = (
                f"this is another graph than the one on line {_line(text, first_start)}: "
                "pass one line of the log"
            )
            raise _malformed_at(text, start, message)
    return first


def _dumps(text: str) -> Iterator[tuple[int, JsonObject]]:
    end = 0
    while opening := _DUMP_START.search(text, end):
        dump, end = _value_at(text, opening.start())
        assert isinstance(dump, JsonObject)
        yield opening.start(), dump


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _malformed_at(text: str, position: int, message: str) -> GraphFormatError:
    column = position - text.rfind("\n", 0, position)
    return malformed(f"line {_line(text, position)}, column {column}", message)
