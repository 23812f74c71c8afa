"""What else is made of a region's tiles: a second pass recomputes them, so none reaches memory."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Fold, Update, slot
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.primitives import Amax, Reduce, Scatter
from sdpa_graph.nodes.regions import Sweep
from sdpa_graph.nodes.values import ZERO, Value, cast, constant, maximum
from sdpa_graph.passes.fuse.cluster import Contribution, Draft, Epilogues, Result
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.generic import amax_result, scatter_result
from sdpa_graph.passes.fuse.indexing import Indexer, replaced
from sdpa_graph.passes.fuse.tiles import Frame, Sources, flipped

# From this many on, sums share a pass. A scatter alone can take a route that saves its atomics.
_JOINT_FROM: dict[type[Value], int] = {Reduce: 3, Scatter: 9}


def can_sweep(value: Reduce | Amax | Scatter) -> bool:
    if not isinstance(value, Reduce):
        return True
    rank = len(value.shape)
    return value.size == 1 if value.axis >= rank - 2 else rank <= 4


def sums_an_axis_of_tiles(value: Value) -> bool:
    match value:
        case Reduce(kind=ReduceKind.SUM, axis=axis, size=1):
            return axis >= len(value.shape) - 2
    return False


@dataclass(frozen=True, eq=False)
class Recomputed:
    """`members` take `tile` in: one of any kind, or reductions of both batch axes in turn.

    With none, the tile itself is the result. `cone` lies between it and its products.
    """

    tile: Value
    sources: Sources
    cone: Collection[Value]
    members: tuple[Value, ...]

    @property
    def value(self) -> Value:
        return self.members[-1] if self.members else self.tile

    @property
    def sums_rows(self) -> bool:
        return isinstance(self.value, Reduce) and self.value.axis == len(self.tile.shape) - 2

    def draft(self, indexer: Indexer) -> Draft:
        value, rank, sums_rows = self.value, len(self.tile.shape), self.sums_rows
        frame = Frame(flipped(self.sources, sums_rows), indexer)
        domain, at = frame.domain, frame.at(sums_rows)
        inner = indexer.inside(frame.lookup, inline=self.cone)
        term = cast(inner.read(self.tile, at), FLOAT)
        kind = value.kind if isinstance(value, Reduce) else ReduceKind.SUM
        folds, groups = True, (1, 1)
        per_row = slot("acc", domain.i)
        if isinstance(value, Scatter):
            term, result = constant(0.0), scatter_result(value, inner, at, domain)
        elif isinstance(value, Amax):
            largest = maximum(per_row, 0.0)  # a row whose tiles were all skipped has -inf
            kind, term, result = ReduceKind.MAX, abs(term), amax_result(value, largest, at)
        elif isinstance(value, Reduce) and value.axis >= rank - 2:
            result = Result(per_row, replaced(at, value.axis, ZERO))
        else:
            sizes = zip(self.tile.shape[:-2], value.shape[:-2], strict=True)
            *_, batches, heads = (1, 1, *(whole // part for whole, part in sizes))
            folds, groups = False, (batches, heads)
            result = Result(cast(slot("acc", domain.i, domain.j), value.dtype), at)
        products = frame.products()

        def finish(epilogues: Epilogues) -> Sweep:
            stores = epilogues["result"]
            if isinstance(value, Scatter):
                return Sweep(domain, products, kind, term, folds, groups, (), stores)
            return Sweep(domain, products, kind, term, folds, groups, stores)

        return Draft({value: result}, finish)


@dataclass(frozen=True, eq=False)
class Joint:
    """One pass for many scatters, or many sums along one axis. Each tile adds its part to them."""

    sweeps: tuple[Recomputed, ...]

    @property
    def members(self) -> tuple[Value, ...]:
        return tuple(sweep.value for sweep in self.sweeps)

    def draft(self, indexer: Indexer) -> Draft:
        first = self.sweeps[0]
        frame = Frame(flipped(first.sources, first.sums_rows), indexer)
        domain, at = frame.domain, frame.at(first.sums_rows)
        inner = indexer.inside(frame.lookup, inline={x for each in self.sweeps for x in each.cone})
        results: dict[Value, Result] = {}
        for value in self.members:
            if isinstance(value, Scatter):
                results[value] = scatter_result(value, inner, at, domain)
            elif isinstance(value, Reduce):  # a row has one program, so its sum is repeatable
                total = Fold(value.kind, inner.read(value.x, at), domain.j, domain.i)
                part = Contribution(replaced(at, value.axis, ZERO), Update.ADD, domain.i.in_range)
                results[value] = Result(total, None, contribution=part)
        products, zero = frame.products(), constant(0.0)

        def finish(epilogues: Epilogues) -> Sweep:
            return Sweep(
                domain, products, ReduceKind.SUM, zero, True, (1, 1), (), epilogues["result"]
            )

        return Draft(results, finish)


def joined(sweeps: Sequence[Recomputed], flow: Dataflow) -> Iterator[Recomputed | Joint]:
    """Each pass computes a whole mod again, so one for each element of a vector would not do."""
    alike: dict[Hashable, list[Recomputed]] = defaultdict(list)
    for sweep in sweeps:
        value = sweep.value
        if sums_an_axis_of_tiles(value) or isinstance(value, Scatter):
            # Those that read the same anchors do not read one another.
            likeness = type(value), sweep.sums_rows, *sweep.sources.items(), flow.anchors[value]
            alike[likeness].append(sweep)
        else:
            yield sweep
    for group in alike.values():
        is_many = len(group) >= _JOINT_FROM[type(group[0].value)]
        yield from [Joint(tuple(group))] if is_many else group
