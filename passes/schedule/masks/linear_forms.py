"""Integer expressions as linear functions of a tile's two axes, and when they do not wrap."""

from dataclasses import dataclass, replace

from sdpa_graph.nodes.dtypes import INT32, INT64, INTEGERS
from sdpa_graph.nodes.elements import Axis, is_per_head
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Constant,
    Pointwise,
    Value,
    all_of,
    apply,
    cast,
    constant,
    maximum,
    minimum,
)
from sdpa_graph.passes.simplify.limits import exactly, limits_finder, of_type

# An index times a difference of two slopes stays under half of _FAR, so 64 bits hold every sum.
_MAX_SLOPE, _FAR = 2**28, 2**61


@dataclass(frozen=True)
class Linear:
    """`along * x + across * (y // group) + rest`, wrapped to the type of `rest`, if `guard` holds.

    x is the axis of the loop, and y that of the tile.
    """

    along: int
    across: int
    rest: Value
    group: int = 1
    guard: Value = TRUE

    def times(self, factor: Constant) -> "Linear":
        n = int(factor.number)
        return replace(self, along=self.along * n, across=self.across * n, rest=self.rest * factor)

    def joined(self, op: Op, other: "Linear") -> "Linear | None":
        """Their sum or their difference."""
        if self.across and other.across and self.group != other.group:
            return None
        sign = 1 if op is Op.ADD else -1
        return Linear(
            self.along + sign * other.along,
            self.across + sign * other.across,
            apply(op, self.rest, other.rest),
            self.group if self.across else other.group,
            all_of([self.guard, other.guard]),
        )


class LinearForms:
    """Whatever follows from the head, and from an axis that stands `still`, is part of the `rest`.

    Sums and products may wrap on the way. That matters only where they are compared or widened.
    """

    def __init__(self, along: Axis, across: Axis | None, still: Axis | None = None) -> None:
        self._along, self._across, self._still = along, across, still
        self.limits = limits_finder()
        self.of = unrolled(self._form)

    def is_fixed(self, value: Value) -> bool:
        return all(axis is self._still or is_per_head(axis) for axis in value.axes)

    def gap(self, low: Value, high: Value) -> Linear | None:
        """`high - low`, in 64 bits and with no wrapping. A gap that is huge only keeps its sign."""
        lower, upper = self.of(low), self.of(high)
        if lower is None or upper is None:
            return None
        sides = [self._widened(upper), self._widened(lower)]
        large = [n for n, x in enumerate(sides) if self.limits(x.rest).magnitude > _FAR // 8]
        if large:
            # Beside a side that is not large, one that lies beyond _FAR could lie anywhere there.
            side, other = sides[large[0]], sides[1 - large[0]]
            guards = [other.rest >= -_FAR // 8, other.rest <= _FAR // 8] if large[1:] else []
            rest = minimum(maximum(side.rest, -_FAR), _FAR)
            sides[large[0]] = replace(side, rest=rest, guard=all_of([side.guard, *guards]))
        return sides[0].joined(Op.SUB, sides[1])

    def _form(self, value: Value) -> Recursion[Linear | None]:
        if self.is_fixed(value):
            return Linear(0, 0, value)
        if value is self._along or value is self._across:
            return Linear(int(value is self._along), int(value is self._across), ZERO)
        if not isinstance(value, Pointwise):
            return None
        form = None
        match value.op, value.args:
            case Op.FLOORDIV, (y, Constant(number=n)) if y is self._across and n > 0:
                form = Linear(0, 1, ZERO, int(n))
            case Op.CAST, (x,) if x.dtype in INTEGERS and (inner := (yield (x,))):
                is_narrowed = value.dtype is INT32
                narrowed = replace(inner, rest=cast(inner.rest, INT32))
                form = narrowed if is_narrowed else self._widened(inner)
            case Op.NEG, (x,):
                form = yield (x * constant(-1, x.dtype),)
            case Op.BIT_NOT, (x,):
                form = yield (constant(-1, x.dtype) - x,)
            case Op.SHIFT_LEFT, (x, Constant(number=n)) if 0 <= n < _MAX_SLOPE.bit_length():
                form = yield (x * constant(2**n, x.dtype),)
            case (Op.MUL, (x, Constant() as factor)) | (Op.MUL, (Constant() as factor, x)):
                form = (inner := (yield (x,))) and inner.times(factor)
            case Op.ADD | Op.SUB, (x, y):
                left, right = (yield (x,)), (yield (y,))
                form = left and right and left.joined(value.op, right)
        return form if form and max(abs(form.along), abs(form.across)) <= _MAX_SLOPE else None

    def _widened(self, form: Linear) -> Linear:
        """The same numbers in 64 bits, under a guard that none wraps within the axes' extents."""
        sloped = ((self._along, form.along), (self._across, form.across))
        terms = [(axis, slope) for axis, slope in sloped if axis is not None and slope]
        reach, whole = self.limits(form.rest), of_type(form.rest.dtype)
        for axis, slope in terms:
            reach = reach.plus(self.limits(axis).times(exactly(slope)))

        def room(end: int) -> Value:
            outward = [cast(axis.extent - 1, INT64) * n for axis, n in terms if n * end > 0]
            return constant(end, INT64) - sum(outward, constant(0, INT64))

        rest, guards = cast(form.rest, INT64), [form.guard]
        if reach.low < whole.low:
            guards.append(rest >= room(whole.low))
        if reach.high > whole.high:
            guards.append(rest <= room(whole.high))
        return replace(form, rest=rest, guard=all_of(guards))
