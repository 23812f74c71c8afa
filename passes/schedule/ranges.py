"""Judges a tile from the least and greatest of what its mask compares, such as document ids."""

from functools import cache

from sdpa_graph.nodes.dtypes import BOOLEAN, INT32, INTEGERS
from sdpa_graph.nodes.elements import Axis, Slot
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.values import TRUE, Pointwise, Value, cast, equal
from sdpa_graph.passes.simplify.identities import simplify


class Ranges:
    """`vectors` vary along one axis of the tile. `verdict` reads their `lows` and `highs`."""

    def __init__(self, condition: Value, i: Axis, j: Axis) -> None:
        self._axes = frozenset((i, j))
        self._judge = cache(self._outcomes)
        self.vectors: list[Value] = []
        may_hold, may_fail = self._judge(condition)
        self.verdict = simplify(may_hold), simplify(may_fail)

    def _is_vector(self, value: Value) -> bool:
        return not self._axes <= value.axes

    def _range(self, vector: Value) -> tuple[Value, Value]:
        if self._axes.isdisjoint(vector.axes):
            return vector, vector
        if vector not in self.vectors:
            self.vectors.append(vector)
        n = self.vectors.index(vector)
        return Slot(f"lows[{n}]", vector.dtype, ()), Slot(f"highs[{n}]", vector.dtype, ())

    def _outcomes(self, condition: Value) -> tuple[Value, Value]:
        """(may hold, may fail) somewhere in the tile. When unsure, both."""
        if self._is_vector(condition):
            low, high = self._range(cast(condition, INT32))
            return cast(high, BOOLEAN), equal(low, 0)
        match condition:
            case Pointwise(op=Op.NOT, args=(negated,)):
                holds, fails = self._judge(negated)
                return fails, holds
            case Pointwise(op=Op.AND | Op.OR as op, args=(left, right)):
                (holds, fails), (other_holds, other_fails) = self._judge(left), self._judge(right)
                if op is Op.AND:
                    return holds & other_holds, fails | other_fails
                return holds | other_holds, fails & other_fails
            case Pointwise(op=Op.EQ | Op.NE | Op.LT | Op.LE as op, args=(left, right)):
                if left.dtype in INTEGERS and self._is_vector(left) and self._is_vector(right):
                    return _compared(op, *self._range(left), *self._range(right))
        return TRUE, TRUE


def _compared(op: Op, low: Value, high: Value, least: Value, most: Value) -> tuple[Value, Value]:
    """The outcomes of `x op y`, for x in low..high and y in least..most."""
    if op is Op.LT:
        return low < most, high >= least
    if op is Op.LE:
        return low <= most, high > least
    may_match, may_differ = (low <= most) & (least <= high), (low < most) | (least < high)
    return (may_match, may_differ) if op is Op.EQ else (may_differ, may_match)
