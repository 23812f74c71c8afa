"""What a mod did that cannot be traced, and where in the user's program it did so."""

import inspect
import linecache
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeAlias

Place: TypeAlias = tuple[str, int]

_LIBRARIES = "sdpa_graph.pytorch.tracing.", "torch."

NO_TRUTH = (
    "a traced value has no truth, so if, and, or, not, a < b < c and Python's min and max "
    "cannot be traced; use torch.where, &, |, ~ and clamp"
)
NO_NUMBER = (
    "a traced value is not a Python number, so it cannot go to item, int, float, range or math, "
    "nor index a list or bound a slice; use torch's ops, and index a tensor"
)
NO_OWN_BACKWARD = (
    "torch.no_grad and torch.autograd.Function cannot be traced around a value "
    "that has a gradient, because a mod's backward is always derived from its ops"
)


class UntraceableError(Exception):
    """Not a TypeError, which torch's operators would swallow to try the other operand."""


def _innermost_place(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    for frame, number in frames:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
            return frame.f_code.co_filename, number
    return None


def user_place() -> Place | None:
    """The user's line that is running, for an error that only the mod's end can confirm."""
    return _innermost_place(traceback.walk_stack(inspect.currentframe()))


def mod_name(role: str, mod: Callable[..., Any]) -> str:
    function = getattr(mod, "func", mod)  # of a functools.partial
    return f"{role} {getattr(function, '__name__', type(function).__name__)!r}"


def located(role: str, mod: Callable[..., Any], error: Exception) -> str:
    """The error's message with the user's line that caused it, or else the mod's first line.

    A second argument of the error is that line's place.
    """
    code = getattr(getattr(mod, "func", mod), "__code__", None)
    cause, place = (*error.args, None)[:2]
    place = place or _innermost_place(reversed([*traceback.walk_tb(error.__traceback__)]))
    place = place or (code and (code.co_filename, code.co_firstlineno))
    message = f"{mod_name(role, mod)}: {cause}"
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
