"""The least and the greatest that an integer expression can be, in every launch of a plan."""

from collections.abc import Callable
from typing import NamedTuple

from sdpa_graph.nodes.dtypes import BOOLEAN, INT8, INTEGERS, DataType
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value

# A parameter counts as any number up to the first of these that holds it. A traced one leaves that
# comparison on its tape, so a value beyond it is planned anew.
_MAGNITUDES = 2**20, 2**22, 2**30


class Limits(NamedTuple):
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def plus(self, other: "Limits") -> "Limits":
        return Limits(self.low + other.low, self.high + other.high)

    def times(self, other: "Limits") -> "Limits":
        corners = [x * y for x in self for y in other]
        return Limits(min(corners), max(corners))

    def fits(self, dtype: DataType) -> bool:
        whole = of_type(dtype)
        return whole.low <= self.low and self.high <= whole.high


def exactly(number: int) -> Limits:
    return Limits(number, number)


def of_type(dtype: DataType) -> Limits:
    count = 2 if dtype is BOOLEAN else 2 ** (8 * dtype.itemsize)
    is_signed = dtype in (*INTEGERS, INT8)
    return Limits(-count // 2, count // 2 - 1) if is_signed else Limits(0, count - 1)


def limits_finder() -> Callable[[Value], Limits]:
    """It remembers what it has found. An axis counts only as far as its extent."""
    return unrolled(_limits)


def _limits(value: Value) -> Recursion[Limits]:
    found = whole = of_type(value.dtype)
    match value:
        case Constant(number=number):
            found = exactly(int(number))
        case Parameter(number=number) if value.dtype in INTEGERS:
            found = next((Limits(-n, n) for n in _MAGNITUDES if -n <= number <= n), whole)
        case Axis(extent=extent):
            found = Limits(0, (yield (extent,)).high - 1)
        case Pointwise(op=op, args=args) if op in _RULES:
            operands = args[1:] if op is Op.SELECT else args
            if not any(x.dtype.is_float for x in operands):
                known = []
                for operand in operands:
                    known.append((yield (operand,)))
                found = _RULES[op](*known) or whole
    # What may wrap around may be anything.
    return found if found.fits(value.dtype) else whole


def _negated(x: Limits) -> Limits:
    return Limits(-x.high, -x.low)


def _lesser(x: Limits, y: Limits) -> Limits:
    return Limits(min(x.low, y.low), min(x.high, y.high))


def _quotient(x: Limits, y: Limits) -> Limits | None:
    """Whether it is rounded down or toward zero."""
    return Limits(min(x.low // y.low, 0), max(x.high // y.low, 0)) if y.low > 0 else None


def _remainder(x: Limits, y: Limits) -> Limits | None:
    return Limits(0 if x.low >= 0 else 1 - y.high, y.high - 1) if y.low > 0 else None


_RULES: dict[Op, Callable[..., Limits | None]] = {
    Op.CAST: lambda x: x,
    Op.ADD: Limits.plus,
    Op.SUB: lambda x, y: x.plus(_negated(y)),
    Op.MUL: Limits.times,
    Op.NEG: _negated,
    Op.ABS: lambda x: Limits(0, x.magnitude),
    Op.MIN: _lesser,
    Op.SHARE: _lesser,
    Op.MAX: lambda x, y: Limits(max(x.low, y.low), max(x.high, y.high)),
    Op.SELECT: lambda x, y: Limits(min(x.low, y.low), max(x.high, y.high)),
    Op.FLOORDIV: _quotient,
    Op.FLOORMOD: _remainder,
    Op.MOD: _remainder,
}
