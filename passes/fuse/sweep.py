"""What else is made of a region's tiles: a second pass recomputes them, so none reaches memory."""

from collections.abc import Container
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import slot
from sdpa_graph.nodes.ops import ReduceKind
from sdpa_graph.nodes.primitives import Amax, Reduce, Scatter
from sdpa_graph.nodes.regions import Sweep
from sdpa_graph.nodes.values import ZERO, Value, cast, constant, maximum
from sdpa_graph.passes.fuse.cluster import Draft, Epilogues, Result
from sdpa_graph.passes.fuse.generic import amax_result, scatter_result
from sdpa_graph.passes.fuse.indexing import Indexer, replaced
from sdpa_graph.passes.fuse.tiles import Frame, Sources, flipped


def can_sweep(value: Reduce | Amax | Scatter) -> bool:
    if not isinstance(value, Reduce):
        return True
    rank = len(value.shape)
    return value.size == 1 if value.axis >= rank - 2 else rank <= 4


@dataclass(frozen=True, eq=False)
class Recomputed:
    """`members` take `tile` in: one of any kind, or reductions of both batch axes in turn.

    With none, the tile itself is the result. `cone` lies between it and its products.
    """

    tile: Value
    sources: Sources
    cone: Container[Value]
    members: tuple[Value, ...]

    @property
    def value(self) -> Value:
        return self.members[-1] if self.members else self.tile

    def draft(self, indexer: Indexer) -> Draft:
        value, rank = self.value, len(self.tile.shape)
        sums_rows = isinstance(value, Reduce) and value.axis == rank - 2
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
