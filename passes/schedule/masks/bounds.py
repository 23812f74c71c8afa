"""Interval analysis of a mask: which part of an axis a tile must visit, and which needs no mask."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.dtypes import FLOAT, INT32, INT64, INTEGERS
from sdpa_graph.nodes.elements import Axis, Slot, is_per_head
from sdpa_graph.nodes.op_table import Op, TypeRule
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Pointwise,
    Value,
    all_of,
    cast,
    ceil_div,
    constant,
    maximum,
    minimum,
    substitute,
    where,
)
from sdpa_graph.passes.schedule.masks.linear_forms import LinearForms
from sdpa_graph.passes.simplify.float_sums import FloatSums
from sdpa_graph.passes.simplify.identities import conjuncts, simplify
from sdpa_graph.passes.simplify.limits import of_type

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


class _Solver:
    """When unsure, it answers that everything is visited and masked: slower, never wrong."""

    def __init__(self, along: Axis, across: Axis | None, is_for_row: bool = False) -> None:
        self._along = along
        self._whole = Span(ZERO, along.extent)
        self._unknown = Bounds(self._whole, Span(ZERO, ZERO), is_tight=False)
        self._forms, self._float_sums = LinearForms(along, across), FloatSums()
        # A single row can compute all that is its own as written, wrapping or not.
        self._row = across if is_for_row else None
        self._row_forms = LinearForms(along, None, self._row)
        self._solved = unrolled(self._solve)

    def solve(self, condition: Value) -> Bounds:
        return self._solved(condition, True)

    def bounding(self, keep: Value) -> Iterator[Value]:
        """Those of its conditions that narrow the span."""
        for condition in conjuncts(keep):
            if (bounds := self.solve(condition)).is_tight and bounds.some != self._whole:
                yield condition

    def _solve(self, condition: Value, holds: bool) -> Recursion[Bounds]:
        if self._row_forms.is_fixed(condition):
            span = self._all_or_nothing(condition if holds else ~condition)
            return Bounds(span, span)
        if not isinstance(condition, Pointwise):
            return self._unknown
        match condition.op, condition.args:
            case Op.NOT, (negated,):
                return (yield negated, not holds)
            case Op.AND | Op.OR, (left, right):
                both = (condition.op is Op.AND) == holds
                first, second = (yield left, holds), (yield right, holds)
                return _intersection(first, second) if both else _union(first, second)
            case op, (left, _) if op.rule is TypeRule.COMPARISON and left.dtype is FLOAT:
                match self._float_sums.compared(condition):
                    case (of_integers, guard) if is_per_head(guard):
                        return self._provided(guard, (yield of_integers, holds))
            case Op.EQ | Op.NE, (left, right) if left.dtype in INTEGERS:
                return (yield (left <= right) & (right <= left), holds == (condition.op is Op.EQ))
            case Op.LT | Op.LE, (left, right) if left.dtype in INTEGERS:
                low, high = (left, right) if holds else (right, left)
                return self._ordered(low, high, int((condition.op is Op.LT) == holds))
        return self._unknown

    def _all_or_nothing(self, condition: Value) -> Span:
        return Span(ZERO, where(condition, self._along.extent, 0))

    def _provided(self, guard: Value, bounds: Bounds) -> Bounds:
        """Where the guard fails at run time, every tile is visited and masked."""
        if guard is TRUE:
            return bounds
        some, every, extent = bounds.some, bounds.every, self._along.extent
        start = ZERO if some.start is ZERO else where(guard, some.start, 0)
        stop = extent if some.stop is extent else where(guard, some.stop, extent)
        every = Span(every.start, where(guard, every.stop, 0))
        return replace(bounds, some=Span(start, stop), every=every)

    def _ordered(self, low: Value, high: Value, least_gap: int) -> Bounds:
        gap = self._forms.gap(low, high)
        if self._row is not None and (gap is None or gap.guard is not TRUE):
            gap = self._row_forms.gap(low, high)
        if gap is None or abs(gap.along) > 1:
            return self._unknown
        if self._row is not None and gap.guard is not TRUE:
            run = self._wrapping_run(low, high, least_gap)
            return self._unknown if run is None else Bounds(run, run)

        def span(y: Value) -> Span:
            rest = gap.rest - least_gap
            if gap.across:
                rest += cast(y // gap.group, INT64) * gap.across
            if gap.along == 0:
                return self._all_or_nothing(rest >= 0)
            edge = -rest if gap.along > 0 else rest + 1
            edge = cast(minimum(maximum(edge, 0), self._along.extent), INT32)
            return Span(edge, self._along.extent) if gap.along > 0 else Span(ZERO, edge)

        first, last = (FIRST, LAST) if self._row is None else (self._row, self._row)
        most, least = (last, first) if gap.across > 0 else (first, last)
        ends = {1: {"stop"}, 0: {"start", "stop"}, -1: {"start"}}[gap.along]
        bounds = Bounds(span(most), span(least), ends_reached=frozenset(ends))
        return self._provided(gap.guard, bounds)

    def _wrapping_run(self, low: Value, high: Value, least_gap: int) -> Span | None:
        """A row's exact span, if one side may wrap and the other is a number of modest size.

        The outcome changes where the first passes the second, and where it wraps. Those places are
        too far apart for both to lie on the axis.
        """
        is_above = self._along in high.axes
        moving, fixed = (high, low) if is_above else (low, high)
        form, limits = self._row_forms.of(moving), self._row_forms.limits
        lowest, extent = of_type(moving.dtype).low, self._along.extent
        if form is None or form.guard is not TRUE or not self._row_forms.is_fixed(fixed):
            return None
        if max(limits(fixed).magnitude, limits(self._along).high) >= -lowest // 2:
            return None

        def place_of(number: Value) -> Value:
            """The first index at which `moving` has crossed between `number - 1` and `number`."""
            x = number - form.rest if form.along > 0 else form.rest - number + 1
            return cast(where(x < 0, extent, minimum(x, extent)), INT32)

        threshold = fixed + (least_gap if is_above else 1 - least_gap)
        passes, wraps = place_of(threshold), place_of(constant(lowest, moving.dtype))
        start, stop = (passes, wraps) if is_above == (form.along > 0) else (wraps, passes)
        holds_at_first = form.rest >= threshold if is_above else form.rest < threshold
        return _either(holds_at_first, Span(ZERO, stop), Span(start, extent))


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


def unsolvable(conditions: Iterable[Value], along: Axis, across: Axis) -> list[Value]:
    """Those that no single range of `along` describes for each tile of `across`."""
    solver = _Solver(along, across)
    return [condition for condition in conditions if not solver.solve(condition).is_tight]


def loop_bounds(keep: Value, along: Axis, across: Axis) -> tuple[Value, Value, Value, Value]:
    """(start, first unmasked, end of unmasked, stop) for the tile FIRST..LAST of `across`."""
    solver = _Solver(along, across)
    bounds = solver.solve(keep)
    some, every = bounds.some, bounds.every
    provenance.folded(solver.bounding(keep), some.start, some.stop)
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
    # The interior also ends here, whatever the mask says.
    interior_end: Value | None = None

    @cached_property
    def in_elements(self) -> tuple[Value, Value, Value, Value]:
        return loop_bounds(self.keep, self.along, self.across)

    def bounds(self, may_skip_masks: Value = TRUE) -> tuple[Value, Value, Value, Value]:
        """`loop_bounds`, in tiles."""
        last = FIRST + (self.own - 1)
        if self.across.in_range not in conjuncts(self.keep):  # nothing is kept of the overhang
            last = minimum(last, self.across.extent - 1)
        start, low, high, stop = (substitute(x, {LAST: last}) for x in self.in_elements)
        high = where(may_skip_masks, high, 0)
        if self.interior_end is not None:
            high = minimum(high, self.interior_end)
        has_work = stop > start
        start = where(has_work, start // self.step, 0) if self.always_reads else start // self.step
        stop = where(has_work, ceil_div(stop, self.step), 0 if self.always_reads else start)
        low = minimum(maximum(ceil_div(low, self.step), start), stop)
        return start, low, minimum(maximum(high // self.step, low), stop), stop


def tile_mask(keep: Value, along: Axis, across: Axis) -> Value:
    """`keep`, with all the conditions that bound `along` merged into two comparisons an element."""
    solver, runs, others = _Solver(along, across, is_for_row=True), [], []
    for condition in (conditions := conjuncts(keep)):
        bounds = solver.solve(condition)
        if bounds.some == bounds.every:
            runs.append(bounds)
        else:
            others.append(condition)
    run = reduce(_intersection, runs).some if runs else Span(ZERO, along.extent)
    start, stop = simplify(run.start), simplify(run.stop)
    mask = all_of([TRUE if start is ZERO else along >= start, along < stop, *others])
    provenance.folded(conditions, mask)
    return mask


def prefix_length(condition: Value, axis: Axis) -> Value | None:
    """n, if the condition holds exactly for the first n indices of the axis."""
    bounds = _Solver(axis, None).solve(condition)
    stop = simplify(bounds.some.stop)
    is_exact = stop is simplify(bounds.every.stop)
    starts_at_zero = simplify(bounds.some.start) is simplify(bounds.every.start) is ZERO
    return stop if is_exact and starts_at_zero else None
