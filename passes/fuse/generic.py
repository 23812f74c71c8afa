"""Clusters of one, for whatever lies outside a region."""

from dataclasses import dataclass, field

from sdpa_graph.nodes.elements import Update, feature_axis, runtime_axis, slot
from sdpa_graph.nodes.primitives import Amax, Matmul, Reduce, Scatter
from sdpa_graph.nodes.regions import Contraction, Domain, Map, Product, Reduction
from sdpa_graph.nodes.sizes import is_traced
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ZERO, Value, all_of, equal
from sdpa_graph.passes.fuse.cluster import Contribution, Draft, Result
from sdpa_graph.passes.fuse.indexing import (
    Coordinates,
    Indexer,
    broadcast_from,
    leading_axes,
    replaced,
)

# A last axis up to this size is compiled in, which lets its loads be vectors.
_MAX_FIXED_COLUMNS = 1024
# From this many on, the rows that a reduction combines are worth a tile's height.
_MANY_ROWS = 64


def has_fixed_columns(shape: Shape) -> bool:
    return not is_traced(shape[-1]) and shape[-1] <= _MAX_FIXED_COLUMNS


def domain_of(shape: Shape) -> tuple[Domain, Coordinates]:
    *batch, rows, columns = (1, 1, *shape) if len(shape) < 2 else shape
    b, h, leading = leading_axes(tuple(batch))
    i = runtime_axis("i", rows)
    j = feature_axis(columns) if has_fixed_columns((columns,)) else runtime_axis("d", columns)
    return Domain(b, h, i, j), (*leading, i, j)[-len(shape) :]


@dataclass(frozen=True, eq=False)
class Single:
    value: Value
    reduction_name: str = "reduce"
    # Outputs that an amax's kernel writes on its way, from the elements that it reads anyway.
    riders: list[Value] = field(default_factory=list)

    @property
    def members(self) -> tuple[Value, ...]:
        return (self.value,)

    def draft(self, indexer: Indexer) -> Draft:
        value = self.value
        if isinstance(value, Matmul):
            return _contraction(value, indexer)
        if isinstance(value, Reduce):
            return _reduction(self.reduction_name, value, indexer)
        if isinstance(value, Amax):
            domain, at = domain_of(value.x.shape)
            result = amax_result(value, indexer.read(value.x, at), at)
        elif isinstance(value, Scatter):
            domain, at = domain_of(value.x.shape)
            result = scatter_result(value, indexer, at, domain)
        else:
            domain, at = domain_of(value.shape)
            result = Result(indexer.compute(value, at), at)
        results = {rider: Result(indexer.read(rider, at), at) for rider in self.riders}
        return Draft({value: result, **results}, lambda stores: Map(domain, stores["result"]))


@dataclass(frozen=True, eq=False)
class Copy:
    """Writes out a value that no epilogue stores in that place."""

    value: Value

    @property
    def members(self) -> tuple[Value, ...]:
        return ()

    def draft(self, indexer: Indexer) -> Draft:
        domain, at = domain_of(self.value.shape)
        result = Result(indexer.read(self.value, at), at)
        return Draft({self.value: result}, lambda stores: Map(domain, stores["result"]))


def amax_place(value: Amax, at: Coordinates) -> Coordinates:
    """The element of an amax that takes in the element of its operand at `at`."""
    axes = zip(at, value.x.shape, value.shape, strict=True)
    return tuple(index // (whole // size) if size > 1 else ZERO for index, whole, size in axes)


def amax_result(value: Amax, element: Value, at: Coordinates, part: str = "result") -> Result:
    return Result(element, None, part, Contribution(amax_place(value, at), Update.AMAX))


def scatter_result(value: Scatter, indexer: Indexer, at: Coordinates, domain: Domain) -> Result:
    term = indexer.read(value.x, at)
    place, exists = indexer.place(value, value.x.shape, at, value.shape)
    # The mask spans the tile, so that a term counts as often as it is broadcast.
    mask = all_of([domain.i.in_range, domain.j.in_range, exists, ~equal(term, 0)])
    return Result(term, None, contribution=Contribution(place, Update.ADD, mask))


def read_operand(indexer: Indexer, product: Matmul, operand: Value, at: Coordinates) -> Value:
    """Reads one of a matmul's operands, whose batch axes may be broadcast."""
    batch = broadcast_from(operand.shape[:-2], product.shape[:-2], at[:-2])
    return indexer.read(operand, (*batch, *at[-2:]))


def _contraction(value: Matmul, indexer: Indexer) -> Draft:
    domain, at = domain_of(value.shape)
    k = runtime_axis("k", value.depth)
    product = Product(
        slot("acc", domain.i, domain.j),
        read_operand(indexer, value, value.left, (*at[:-1], k)),
        read_operand(indexer, value, value.right, (*at[:-2], k, domain.j)),
        k,
    )
    return Draft(
        {value: Result(product.result, at)},
        lambda stores: Contraction(domain, product, stores["result"]),
    )


def _are_many(rows: int) -> bool:
    return is_traced(rows) or rows >= _MANY_ROWS


def _reduction(name: str, value: Reduce, indexer: Indexer) -> Draft:
    if all(size == 1 for size in value.shape[value.axis :]):
        domain, leading = domain_of(value.x.shape[: value.axis + 1])
        term_at = (*leading, *[ZERO] * (len(value.shape) - len(leading)))
        over, at, total = domain.j, replaced(term_at, value.axis, ZERO), slot("acc", domain.i)
    elif value.axis == len(value.shape) - 2 and value.size == 1 and _are_many(value.group):
        domain, term_at = domain_of(value.x.shape)
        over, at, total = domain.i, replaced(term_at, value.axis, ZERO), slot("acc", domain.j)
    else:
        domain, at = domain_of(value.shape)
        over, total = runtime_axis("r", value.group), slot("acc", domain.i, domain.j)
        term_at = replaced(at, value.axis, at[value.axis] * over.extent + over)
    term = indexer.read(value.x, term_at)
    return Draft(
        {value: Result(total, at)},
        lambda stores: Reduction(name, domain, value.kind, term, over, total, stores["result"]),
    )
