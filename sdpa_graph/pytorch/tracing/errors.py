"""What a mod did that cannot be traced, and where in the user's program it did so."""

import inspect
import linecache
import traceback
from collections.abc import Callable
from typing import Any

_LIBRARIES = "sdpa_graph.pytorch.tracing", "torch"

NO_TRUTH = (
    "a traced value has no truth, so if, and, or, not, a < b < c and Python's min and max "
    "cannot be traced; use torch.where, &, |, ~ and clamp"
)
NO_NUMBER = (
    "a traced value is not a Python number, so it cannot go to item, int, float, range or math, "
    "nor index a list or bound a slice; use torch's ops, and index a tensor"
)


class UntraceableError(Exception):
    """Not a TypeError, which torch's operators would swallow to try the other operand."""


def mod_name(role: str, mod: Callable[..., Any]) -> str:
    function = getattr(mod, "func", mod)  # of a functools.partial
    return f"{role} {getattr(function, '__name__', type(function).__name__)!r}"


def located(role: str, mod: Callable[..., Any], error: Exception) -> str:
    """The error's message with the user's line that raised it, or else the mod's first line."""
    code = getattr(getattr(mod, "func", mod), "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else None
    for frame, number in traceback.walk_tb(error.__traceback__):
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(tuple(f"{library}." for library in _LIBRARIES)):
            place = frame.f_code.co_filename, number
    message = f"{mod_name(role, mod)}: {error}"
    if place is None:
        return message
    text = linecache.getline(*place).strip()
    return f"{message}\n  at {place[0]}:{place[1]}" + (f": {text}" if text else "")


def misfit(function: Callable[..., Any], *args: object, **kwargs: object) -> str | None:
    """Why `function` cannot be called with these arguments, or None if it can."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in need not have one
        return None
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None
