"""Judges a tile from the least and greatest of what its mask compares, such as document ids."""

from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT32, INTEGERS
from sdpa_graph.nodes.elements import Axis, Slot
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import TRUE, Pointwise, Value, cast, equal
from sdpa_graph.passes.simplify.identities import simplify


class Ranges:
    """`vectors` vary along one axis of the tile. `verdict` reads their `lows` and `highs`."""

    def __init__(self, condition: Value, i: Axis, j: Axis) -> None:
        self._axes = frozenset((i, j))
        self._numbers: dict[Value, int] = {}
        may_hold, may_fail = unrolled(self._outcomes)(condition)
        self.vectors = list(self._numbers)
        self.verdict = simplify(may_hold), simplify(may_fail)

    def _is_vector(self, value: Value) -> bool:
        return not self._axes <= value.axes

    def _has_order(self, value: Value) -> bool:
        """Whether it is a vector with no NaN."""
        return self._is_vector(value) and _uncast(value).dtype in INTEGERS

    def _range(self, vector: Value) -> tuple[Value, Value]:
        if self._axes.isdisjoint(vector.axes):
            return vector, vector
        integers = _uncast(vector)
        n = self._numbers.setdefault(integers, len(self._numbers))
        low, high = (Slot(f"{end}[{n}]", integers.dtype, ()) for end in ("lows", "highs"))
        return cast(low, vector.dtype), cast(high, vector.dtype)

    def _outcomes(self, condition: Value) -> Recursion[tuple[Value, Value]]:
        """(may hold, may fail) somewhere in the tile. When unsure, both."""
        if self._is_vector(condition):
            low, high = self._range(cast(condition, INT32))
            return cast(high, BOOLEAN), equal(low, 0)
        match condition:
            case Pointwise(op=Op.NOT, args=(negated,)):
                holds, fails = yield (negated,)
                return fails, holds
            case Pointwise(op=Op.AND | Op.OR as op, args=(left, right)):
                (holds, fails), (other_holds, other_fails) = (yield (left,)), (yield (right,))
                if op is Op.AND:
                    return holds & other_holds, fails | other_fails
                return holds | other_holds, fails & other_fails
            case Pointwise(op=Op.EQ | Op.NE | Op.LT | Op.LE as op, args=(left, right)):
                if self._has_order(left) and self._has_order(right):
                    return _compared(op, *self._range(left), *self._range(right))
        return TRUE, TRUE


def _uncast(value: Value) -> Value:
    """A cast to fp32 may round integers, but keeps their order."""
    match value:
        case Pointwise(op=Op.CAST, args=(x,)) if value.dtype is FLOAT and x.dtype in INTEGERS:
            return x
    return value


def _compared(op: Op, low: Value, high: Value, least: Value, most: Value) -> tuple[Value, Value]:
    """The outcomes of `x op y`, for x in low..high and y in least..most."""
    if op is Op.LT:
        return low < most, high >= least
    if op is Op.LE:
        return low <= most, high > least
    may_match, may_differ = (low <= most) & (least <= high), (low < most) | (least < high)
    return (may_match, may_differ) if op is Op.EQ else (may_differ, may_match)
