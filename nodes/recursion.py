"""Recursion that keeps its own stack, because a mod may be longer than Python's is deep."""

from collections.abc import Callable, Generator, Hashable
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")

# It yields the arguments of each recursive call, and is sent that call's result.
Recursion: TypeAlias = Generator[tuple[Any, ...], _Result, _Result]


def unrolled(function: Callable[..., Recursion[_Result]]) -> Callable[..., _Result]:
    """A function that writes `(yield x, y)` for its own call `function(x, y)`. It is memoised."""
    results: dict[tuple[Hashable, ...], _Result] = {}

    def run(*arguments: Hashable) -> _Result:
        if arguments in results:
            return results[arguments]
        calls = [(arguments, function(*arguments))]
        result: Any = None
        while calls:
            key, call = calls[-1]
            try:
                wanted = call.send(result)
            except StopIteration as finished:
                result = results[key] = finished.value
                calls.pop()
                continue
            if wanted in results:
                result = results[wanted]
            else:
                calls.append((wanted, function(*wanted)))
                result = None
        return results[arguments]

    return run
