"""Interval analysis of a mask: which part of an axis a tile must visit, and which needs no mask."""

from dataclasses import dataclass
from functools import cache, reduce

from sdpa_graph.nodes.dtypes import INT32, INT64, INTEGERS
from sdpa_graph.nodes.elements import Axis, Slot, is_per_head
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Constant,
    Pointwise,
    Value,
    all_of,
    cast,
    ceil_div,
    maximum,
    minimum,
    substitute,
    where,
)
from sdpa_graph.passes.simplify.groups import group_size, in_groups
from sdpa_graph.passes.simplify.identities import conjuncts, simplify, terms

# The lowest and the highest index of the tile that a program owns.
FIRST, LAST = Slot("first", INT32, ()), Slot("last", INT32, ())


@dataclass(frozen=True)
class Span:
    start: Value
    stop: Value


@dataclass(frozen=True)
class Bounds:
    """Outside `some` the mask hides the whole tile, and inside `every` it hides none of it.

    If tight, `some` has no gap. Two spans that reach the same end of the axis join without one.
    """

    some: Span
    every: Span
    is_tight: bool = True
    ends_reached: frozenset[str] = frozenset({"start", "stop"})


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
        self._unknown = Bounds(self._whole, Span(ZERO, ZERO), is_tight=False)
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
                return self._not_negative(high - low - int(is_strict))
        return self._unknown

    def _all_or_nothing(self, condition: Value) -> Span:
        return Span(ZERO, where(condition, self._along.extent, 0))

    def _not_negative(self, value: Value) -> Bounds:
        group = 1
        if self._across is not None:
            group = group_size(value, self._across) or 1
            value = substitute(value, in_groups(value, self._across, group, self._across))
        gap = self._linear(value)
        if gap is None or abs(gap.along) > 1:
            return self._unknown

        def span(y: Value) -> Span:
            rest = gap.rest + cast(y // group, INT64) * gap.across
            if gap.along == 0:
                return self._all_or_nothing(rest >= 0)
            edge = -rest if gap.along > 0 else rest + 1
            edge = cast(minimum(maximum(edge, 0), self._along.extent), INT32)
            return Span(edge, self._along.extent) if gap.along > 0 else Span(ZERO, edge)

        most, least = (LAST, FIRST) if gap.across > 0 else (FIRST, LAST)
        ends = {1: {"stop"}, 0: {"start", "stop"}, -1: {"start"}}[gap.along]
        return Bounds(span(most), span(least), ends_reached=frozenset(ends))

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

    is_tight, ends = a.is_tight and b.is_tight, a.ends_reached & b.ends_reached
    return Bounds(shared(a.some, b.some), shared(a.every, b.every), is_tight, ends)


def _either(condition: Value, x: Span, y: Span) -> Span:
    return Span(where(condition, x.start, y.start), where(condition, x.stop, y.stop))


def _union(a: Bounds, b: Bounds) -> Bounds:
    x, y = a.some, b.some
    hull = Span(minimum(x.start, y.start), maximum(x.stop, y.stop))
    some = _either(x.stop <= x.start, y, _either(y.stop <= y.start, x, hull))
    x, y = a.every, b.every
    every = _either(x.stop - x.start >= y.stop - y.start, x, y)
    ends = a.ends_reached & b.ends_reached
    return Bounds(some, every, a.is_tight and b.is_tight and bool(ends), ends)


def is_solvable(condition: Value, along: Axis, across: Axis) -> bool:
    """Whether one range of `along` describes the condition for each tile of `across`."""
    return _Solver(along, across).solve(condition).is_tight


def loop_bounds(keep: Value, along: Axis, across: Axis) -> tuple[Value, Value, Value, Value]:
    """(start, first unmasked, end of unmasked, stop) for the tile FIRST..LAST of `across`."""
    bounds = _Solver(along, across).solve(keep)
    some, every = bounds.some, bounds.every
    return simplify(some.start), simplify(every.start), simplify(every.stop), simplify(some.stop)


@dataclass(frozen=True)
class Tiles:
    """A program has `own` indices of `across` from FIRST on, and takes `along` in `step`s."""

    keep: Value
    along: Axis
    across: Axis
    step: int
    own: int
    # Such a kernel reads a masked tile even when it has none to visit, and is sent to place 0.
    always_reads: bool = False

    def bounds(self, may_skip_masks: Value = TRUE) -> tuple[Value, Value, Value, Value]:
        """`loop_bounds`, in tiles."""
        last = FIRST + (self.own - 1)
        if self.across.in_range not in conjuncts(self.keep):  # nothing is kept of the overhang
            last = minimum(last, self.across.extent - 1)
        bounds = loop_bounds(self.keep, self.along, self.across)
        start, low, high, stop = (substitute(bound, {LAST: last}) for bound in bounds)
        high = where(may_skip_masks, high, 0)
        has_work = stop > start
        start = where(has_work, start // self.step, 0) if self.always_reads else start // self.step
        stop = where(has_work, ceil_div(stop, self.step), 0 if self.always_reads else start)
        low = minimum(maximum(ceil_div(low, self.step), start), stop)
        return start, low, minimum(maximum(high // self.step, low), stop), stop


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
