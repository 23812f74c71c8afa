"""Integers that record what is done with them, so that one plan can serve many shapes.

The passes take a `Size` wherever they take an int. Arithmetic goes on a tape, and the outcome of
each comparison becomes a guard. Replayed on other numbers, the tape either gives every number of
the plan, or fails a guard, since the passes would have taken another path. A `Size` is no subclass
of int, so code that needs a real one must convert it, and that guards its value too.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias, cast

Function: TypeAlias = Callable[[int, int], Any]
# Gives a `Size` its value in one replay, and leaves any other number as it is.
Valuation: TypeAlias = Callable[[Any], Any]


class Tape:
    """The inputs, constants and results lie in numbered registers."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.inputs = [cast(int, Size(self, n, value)) for n, value in enumerate(inputs)]
        self._values = list(inputs)
        self._constants: dict[int, int] = {}
        self._steps: dict[tuple[Function, int, int], int] = {}
        self._guards: set[int] = set()

    def replay(self, inputs: Sequence[int]) -> Valuation | None:
        """None if a guard fails."""
        values, guards = [*inputs, *self._values[len(inputs) :]], self._guards
        for (function, left, right), result in self._steps.items():
            found = function(values[left], values[right])
            if result in guards and found != values[result]:
                return None
            values[result] = found
        return lambda number: values[number.register] if type(number) is Size else number

    def compute(self, function: Function, left: Size | int, right: Size | int) -> Size:
        step = function, self._register(left), self._register(right)
        if step not in self._steps:
            self._values.append(function(self._values[step[1]], self._values[step[2]]))
            self._steps[step] = len(self._values) - 1
        return Size(self, self._steps[step], self._values[self._steps[step]])

    def decide(self, comparison: Function, left: Size, right: Size | int) -> bool:
        outcome = self.compute(comparison, left, right)
        self._guards.add(outcome.register)
        return bool(outcome.value)

    def _register(self, operand: Size | int) -> int:
        if isinstance(operand, Size):
            assert operand.tape is self, "a size has strayed from another plan"
            return operand.register
        if operand not in self._constants:
            self._constants[operand] = len(self._values)
            self._values.append(operand)
        return self._constants[operand]


def _arithmetic(function: Function, neutral: int | None = None, swapped: bool = False) -> Any:
    def method(self: Size, other: object) -> Any:
        if isinstance(other, float):
            return function(other, int(self)) if swapped else function(int(self), other)  # type: ignore[arg-type]
        if not isinstance(other, Size | int):
            return NotImplemented
        if isinstance(other, int) and other == neutral:
            return self
        return self.tape.compute(function, *((other, self) if swapped else (self, other)))

    return method


def _comparison(function: Function, above_one: int) -> Any:
    """Against `above_one`, the comparison tells a size of 1 from all larger ones."""

    def method(self: Size, other: object) -> Any:
        if not isinstance(other, Size | int | float):
            return NotImplemented
        if self.is_never_one and not isinstance(other, Size) and other == above_one:
            return function(2, above_one)
        return self.tape.decide(function, self, cast(int, other))

    return method


class Size:
    """To a type checker it passes as an int."""

    __slots__ = ("is_never_one", "register", "tape", "value")

    def __init__(self, tape: Tape, register: int, value: int, is_never_one: bool = False) -> None:
        self.tape, self.register, self.value = tape, register, value
        self.is_never_one = is_never_one

    __add__ = __radd__ = _arithmetic(operator.add, neutral=0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, neutral=1)
    __sub__ = _arithmetic(operator.sub, neutral=0)
    __rsub__ = _arithmetic(operator.sub, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv, neutral=1)
    __rfloordiv__ = _arithmetic(operator.floordiv, swapped=True)
    __mod__ = _arithmetic(operator.mod)
    __rmod__ = _arithmetic(operator.mod, swapped=True)
    __eq__, __ne__ = _comparison(operator.eq, 1), _comparison(operator.ne, 1)
    __gt__, __le__ = _comparison(operator.gt, 1), _comparison(operator.le, 1)
    __lt__, __ge__ = _comparison(operator.lt, 2), _comparison(operator.ge, 2)

    def __neg__(self) -> Size:
        return self.tape.compute(operator.sub, 0, self)

    def __truediv__(self, other: float) -> float:
        return int(self) / other

    def __rtruediv__(self, other: float) -> float:
        return other / int(self)

    def __bool__(self) -> bool:
        return self.tape.decide(operator.ne, self, 0)

    def __index__(self) -> int:
        self.tape.decide(operator.eq, self, self.value)
        return self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        """This is how numbers get into a kernel's source."""
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        """For messages, which a replay has no use for."""
        return format(self.value, spec)

    def bit_length(self) -> int:
        return int(self.tape.compute(_bit_length, self, 0))


def _bit_length(number: int, _: int) -> int:
    return number.bit_length()


def as_traced(number: Any) -> Any:
    """The `Valuation` of the numbers that were traced."""
    return number.value if type(number) is Size else number


def never_one(size: int) -> int:
    """Lets a size of 1 share the plan of larger ones, by never being taken for a broadcast."""
    symbol: object = size
    if isinstance(symbol, Size):
        return cast(int, Size(symbol.tape, symbol.register, symbol.value, is_never_one=True))
    return size


def is_traced(size: int) -> bool:
    return not isinstance(size, int)


def gcd(*numbers: int) -> int:
    return _reduced(math.gcd, (0, *numbers))


def least(*numbers: int) -> int:
    """`min`, with no guard on which of them it is."""
    return _reduced(min, numbers)


def greatest(*numbers: int) -> int:
    """`max`, with no guard on which of them it is."""
    return _reduced(max, numbers)


def _reduced(function: Function, numbers: Sequence[int]) -> int:
    def of_two(left: Any, right: Any) -> Any:
        tapes = [x.tape for x in (left, right) if isinstance(x, Size)]
        return tapes[0].compute(function, left, right) if tapes else function(left, right)

    return reduce(of_two, numbers)


class _Run(NamedTuple):
    start: int
    length: int
    step: int = 1


def run_of(start: int, length: int) -> range:
    """A range whose length may be a `Size`, which only `length_of` can then read."""
    return cast(range, _Run(start, length)) if is_traced(length) else range(start, start + length)


def length_of(run: range) -> int:
    return len(run) if isinstance(run, range) else run.length
