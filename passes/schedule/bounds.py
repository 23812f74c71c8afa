"""Interval analysis of a mask: which part of an axis a tile must visit, and which needs no mask."""

from dataclasses import dataclass
from functools import cache, reduce

from sdpa_graph.nodes.dtypes import INT32, INT64, INTEGERS
from sdpa_graph.nodes.elements import Axis, Slot
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Constant,
    Pointwise,
    Value,
    all_of,
    cast,
    maximum,
    minimum,
    where,
)
from sdpa_graph.passes.schedule.hooks import conjuncts, is_per_head
from sdpa_graph.passes.simplify.identities import simplify, terms

# The lowest and the highest index of the tile that a program owns.
FIRST, LAST = Slot("first", INT32, ()), Slot("last", INT32, ())


@dataclass(frozen=True)
class Span:
    start: Value
    stop: Value


@dataclass(frozen=True)
class Bounds:
    """Outside `some` the mask hides the whole tile, and inside `every` it hides none of it."""

    some: Span
    every: Span


@dataclass(frozen=True)
class _Linear:
    """`along * x + across * y + rest`, where x is the axis of the loop and y that of the tile."""

    along: int
    across: int
    rest: Value

    def plus(self, other: "_Linear") -> "_Linear":
        return _Linear(self.along + other.along, self.across + other.across, self.rest + other.rest)

    def times(self, factor: int) -> "_Linear":
        return _Linear(self.along * factor, self.across * factor, self.rest * factor)


class _Solver:
    """When unsure, it answers that everything is visited and masked: slower, never wrong."""

    def __init__(self, along: Axis, across: Axis | None) -> None:
        self._along = along
        self._across = across
        self._whole = Span(ZERO, along.extent)
        self._unknown = Bounds(self._whole, Span(ZERO, ZERO))
        # Conditions share their parts, and each is worked out once.
        self.solve = cache(self._solve)
        self._linear = cache(self._linear_form)

    def _solve(self, condition: Value, holds: bool = True) -> Bounds:
        if is_per_head(condition):
            span = self._all_or_nothing(condition if holds else ~condition)
            return Bounds(span, span)
        if not isinstance(condition, Pointwise):
            return self._unknown
        match condition.op, condition.args:
            case Op.NOT, (negated,):
                return self.solve(negated, not holds)
            case Op.AND | Op.OR, _:
                both = (condition.op is Op.AND) == holds
                parts = [self.solve(part, holds) for part in terms(condition, condition.op)]
                return reduce(_intersection if both else _union, parts)
            case Op.EQ | Op.NE, (left, right) if left.dtype in INTEGERS:
                is_equal = (left <= right) & (right <= left)
                return self.solve(is_equal, holds == (condition.op is Op.EQ))
            case Op.LT | Op.LE, (left, right) if left.dtype in INTEGERS:
                low, high = (left, right) if holds else (right, left)
                is_strict = (condition.op is Op.LT) == holds
                if gap := self._linear(high - low - int(is_strict)):
                    return self._not_negative(gap)
        return self._unknown

    def _all_or_nothing(self, condition: Value) -> Span:
        return Span(ZERO, where(condition, self._along.extent, 0))

    def _not_negative(self, gap: _Linear) -> Bounds:
        if abs(gap.along) > 1:
            return self._unknown

        def span(y: Value) -> Span:
            rest = gap.rest + cast(y, INT64) * gap.across
            if gap.along == 0:
                return self._all_or_nothing(rest >= 0)
            edge = -rest if gap.along > 0 else rest + 1
            edge = cast(minimum(maximum(edge, 0), self._along.extent), INT32)
            return Span(edge, self._along.extent) if gap.along > 0 else Span(ZERO, edge)

        most, least = (LAST, FIRST) if gap.across > 0 else (FIRST, LAST)
        return Bounds(span(most), span(least))

    def _linear_form(self, value: Value) -> _Linear | None:
        if value is self._along or value is self._across:
            is_along = value is self._along
            return _Linear(int(is_along), int(not is_along), cast(ZERO, INT64))
        if is_per_head(value):
            return _Linear(0, 0, cast(value, INT64))
        if not isinstance(value, Pointwise):
            return None
        match value.op, value.args:
            case Op.CAST, (x,) if x.dtype is INT32:
                return self._linear(x)
            case Op.NEG, (x,):
                return self._linear(x * -1)
            case (Op.MUL, (x, Constant(number=n))) | (Op.MUL, (Constant(number=n), x)):
                linear = self._linear(x)
                return linear.times(int(n)) if linear else None
            case Op.ADD | Op.SUB, (x, y):
                left, right = self._linear(x), self._linear(y)
                if left and right:
                    return left.plus(right if value.op is Op.ADD else right.times(-1))
        return None


def _intersection(a: Bounds, b: Bounds) -> Bounds:
    def shared(x: Span, y: Span) -> Span:
        return Span(maximum(x.start, y.start), minimum(x.stop, y.stop))

    return Bounds(shared(a.some, b.some), shared(a.every, b.every))


def _union(a: Bounds, b: Bounds) -> Bounds:
    hull = Span(minimum(a.some.start, b.some.start), maximum(a.some.stop, b.some.stop))
    x, y = a.every, b.every
    is_longer = x.stop - x.start >= y.stop - y.start
    return Bounds(hull, Span(where(is_longer, x.start, y.start), where(is_longer, x.stop, y.stop)))


def loop_bounds(keep: Value, along: Axis, across: Axis) -> tuple[Value, Value, Value, Value]:
    """(start, first unmasked, end of unmasked, stop) for the tile FIRST..LAST of `across`."""
    bounds = _Solver(along, across).solve(keep)
    some, every = bounds.some, bounds.every
    return simplify(some.start), simplify(every.start), simplify(every.stop), simplify(some.stop)


def tile_mask(keep: Value, along: Axis, across: Axis) -> Value:
    """`keep`, with all the conditions that bound `along` merged into two comparisons an element."""
    solver = _Solver(along, across)

    def for_one_row(span: Span) -> tuple[Value, Value]:
        start, stop = (simplify(x, {FIRST: across, LAST: across}) for x in (span.start, span.stop))
        return start, stop

    def is_interval(condition: Value) -> bool:
        bounds = solver.solve(condition)
        return for_one_row(bounds.some) == for_one_row(bounds.every)

    intervals = [condition for condition in conjuncts(keep) if is_interval(condition)]
    others = [condition for condition in conjuncts(keep) if condition not in intervals]
    start, stop = for_one_row(solver.solve(all_of(intervals)).some)
    return all_of([TRUE if start is ZERO else along >= start, along < stop, *others])


def prefix_length(condition: Value, axis: Axis) -> Value | None:
    """n, if the condition holds exactly for the first n indices of the axis."""
    bounds = _Solver(axis, None).solve(condition)
    stop = simplify(bounds.some.stop)
    is_exact = stop is simplify(bounds.every.stop)
    starts_at_zero = simplify(bounds.some.start) is simplify(bounds.every.start) is ZERO
    return stop if is_exact and starts_at_zero else None
