"""Index maths is often declared in floats. As integers, the analysis of masks can read it."""

from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import INT32, INTEGERS
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import (
    TRUE,
    Constant,
    Pointwise,
    Value,
    apply,
    cast,
    constant,
    maximum,
    minimum,
)
from sdpa_graph.passes.simplify.limits import limits_finder

# Up to here fp32 holds every integer.
_EXACT = 2**24
_SMALL = _EXACT // 4


@dataclass(frozen=True)
class _Sum:
    """The magnitudes of its small terms add up to `small`. Any other term is clamped to ±2²⁴."""

    integer: Value
    small: int
    large_terms: int = 0
    largest: Value | None = None


class FloatSums:
    def __init__(self) -> None:
        self._limits = limits_finder()
        self._sum = unrolled(self._spelled)

    def compared(self, comparison: Pointwise) -> tuple[Value, Value] | None:
        """(a comparison of integers, the condition under which it agrees with that of floats)."""
        left, right = map(self._sum, comparison.args)
        if left is None or right is None or max(left.small, right.small) > _EXACT:
            return None
        integers, whole = apply(comparison.op, left.integer, right.integer), _joined(left, right)
        # Long before a single large term is rounded or clamped, it alone has settled the outcome.
        if whole.largest is None or (whole.large_terms == 1 and whole.small < _EXACT // 2):
            return integers, TRUE
        return integers, whole.largest < max(_EXACT - whole.small, 0) // whole.large_terms

    def _spelled(self, value: Value) -> Recursion[_Sum | None]:
        match value:
            case Constant(number=number) if abs(number) < _EXACT and number == int(number):
                return _Sum(constant(number, INT32), abs(int(number)))
            case Pointwise(op=Op.CAST, args=(x,)) if x.dtype in INTEGERS:
                if (magnitude := self._limits(x).magnitude) <= _SMALL:
                    return _Sum(x, magnitude)
                clamped = cast(minimum(maximum(x, -_EXACT), _EXACT), INT32)
                return _Sum(clamped, 0, 1, abs(clamped))
            case Pointwise(op=Op.ADD | Op.SUB as op, args=(x, y)):
                left, right = (yield (x,)), (yield (y,))
                return left and right and _joined(left, right, op)
        return None


def _joined(left: _Sum, right: _Sum, op: Op = Op.SUB) -> _Sum:
    sizes = [each.largest for each in (left, right) if each.largest is not None]
    return _Sum(
        apply(op, left.integer, right.integer),
        left.small + right.small,
        left.large_terms + right.large_terms,
        maximum(*sizes) if len(sizes) == 2 else next(iter(sizes), None),
    )
