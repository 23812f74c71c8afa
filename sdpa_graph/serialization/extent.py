"""Holds a JSON value to the limits before it is decoded, since the decoder has none.

Each scan is one match, because a step of Python for each bracket would take seconds.
"""

import re
from functools import cache

from sdpa_graph.serialization import limits

# Each repeated group is atomic. Before 3.11.5, Python loses its place when any other fails midway.
_STRING = r'"(?>[^"\\]++|\\.)*+"'
_OPENERS = "[", "{"


def first_excess(text: str, start: int) -> tuple[int, str] | None:
    """Where the value at `start` passes a limit, and which. Bad syntax is left to the decoder."""
    end, depth = start, 0
    # This steps into whichever container could not be passed over.
    while text.startswith(_OPENERS, end):
        if depth == limits.MAX_NESTING:
            return end, f"it is nested deeper than the limit of {limits.MAX_NESTING}"
        depth += 1
        end = _end(_entries(limits.MAX_NESTING - depth), text, end + 1)
    if depth and text.startswith(",", end):
        return end, f"an array or object has more entries than the limit of {limits.MAX_STEPS}"
    if sum(text.count(opener, start, end) for opener in _OPENERS) > limits.MAX_CONTAINERS:
        opener = rf'(?>[^[{{"]++|{_STRING})*+[\[{{]'
        too_many = re.compile(rf"(?>{opener}){{{limits.MAX_CONTAINERS + 1}}}+", re.DOTALL)
        if found := too_many.match(text, start, end):
            message = f"there are more objects and arrays than the limit of {limits.MAX_CONTAINERS}"
            return found.end() - 1, message
    return None


@cache
def _entries(levels: int) -> str:
    """What follows an opening bracket, with containers that are up to `levels` deep."""
    container = rf"|[\[{{]{_entries(levels - 1)}[\]}}]" if levels else ""
    entry = rf'(?>[^][{{}}",]++|{_STRING}{container})*+'
    return rf"(?>(?>,|(?<=[\[{{])){entry}){{1,{limits.MAX_STEPS}}}+"


def _end(pattern: str, text: str, start: int) -> int:
    found = re.compile(pattern, re.DOTALL).match(text, start)
    assert found is not None
    return found.end()
