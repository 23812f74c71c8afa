"""Tiles: values that are pointwise functions of a matmul's result, and so need not reach memory."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Slot, feature_axis, runtime_axis, slot
from sdpa_graph.nodes.primitives import Gather, Matmul, Transpose, last_two_swapped
from sdpa_graph.nodes.regions import Accumulation, Domain, Product
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import Pointwise, Value, cast, walk
from sdpa_graph.passes.fuse.cluster import Result
from sdpa_graph.passes.fuse.generic import read_operand
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer, leading_axes
from sdpa_graph.passes.simplify.identities import simplify

# The matmuls under a tile. True marks one that is read transposed.
Sources = Mapping[Matmul, bool]


def flipped(sources: Sources, flip: bool = True) -> Sources:
    return {product: transposed != flip for product, transposed in sources.items()}


def find_tiles(values: Iterable[Value], cuts: Container[Value]) -> dict[Value, Sources]:
    tiles: dict[Value, Sources] = {}
    for value in values:
        if value in cuts:
            continue
        if isinstance(value, Matmul):
            tiles[value] = {value: False}
        elif isinstance(value, Transpose) and value.x in tiles:
            if value.permutation == last_two_swapped(len(value.shape)):
                tiles[value] = flipped(tiles[value.x])
        elif isinstance(value, Pointwise | Gather):
            args = value.indices if isinstance(value, Gather) else value.args
            full_size = [arg for arg in args if arg in tiles and arg.shape == value.shape]
            uses = dict.fromkeys(use for arg in full_size for use in tiles[arg].items())
            if uses and len(dict(uses.keys())) == len(uses):  # each in one orientation only
                tiles[value] = dict(uses.keys())
    return tiles


def cone(tile: Value, tiles: Container[Value]) -> list[Value]:
    """The values between a tile and its products."""
    values = walk([tile], stop=lambda v: isinstance(v, Matmul) or v not in tiles)
    return [v for v in values if v in tiles and not isinstance(v, Matmul)]


@dataclass(frozen=True)
class Outlet:
    """A matmul that takes a tile as its left or right operand."""

    matmul: Matmul
    is_left: bool
    # As the tile reads them once it is turned so that the matmul sums along its last axis.
    sources: Sources

    @property
    def tile(self) -> Value:
        return self.matmul.left if self.is_left else self.matmul.right

    @property
    def features(self) -> int:
        return self.matmul.shape[-1 if self.is_left else -2]


class Frame:
    """A region's axes, with i along the rows of each product that `sources` does not transpose."""

    def __init__(self, sources: Sources, outer: Indexer) -> None:
        first, transposed = next(iter(sources.items()))
        rows, columns = first.shape[-2:][:: -1 if transposed else 1]
        b, h, self._leading = leading_axes(first.shape[:-2])
        self.domain = Domain(b, h, runtime_axis("i", rows), runtime_axis("j", columns))
        self._sources = sources
        self._outer = outer
        self.slots: dict[Value, Slot] = {
            product: slot(name, self.domain.i, self.domain.j)
            for product, name in zip(sources, ("s", "dp"), strict=False)
        }

    def at(self, transposed: bool) -> Coordinates:
        i, j = self.domain.i, self.domain.j
        return (*self._leading, j, i) if transposed else (*self._leading, i, j)

    def is_transposed(self, sources: Sources) -> bool:
        """Whether a tile with these sources has j before i."""
        product, transposed = next(iter(sources.items()))
        return transposed != self._sources[product]

    def lookup(self, value: Value, at: Coordinates) -> Value | None:
        if isinstance(value, Matmul) and value in self._sources:
            if same_element(value.shape, at, self.at(self._sources[value])):
                return self.slots[value]
        return None

    def products(self) -> tuple[Product, ...]:
        return tuple(map(self._product, self._sources))

    def _product(self, matmul: Matmul) -> Product:
        *leading, first, second = self.at(self._sources[matmul])
        d = feature_axis(matmul.depth)
        self._outer.visited.add(matmul)
        left = read_operand(self._outer, matmul, matmul.left, (*leading, first, d))
        right = read_operand(self._outer, matmul, matmul.right, (*leading, d, second))
        rows, columns = (right, left) if self._sources[matmul] else (left, right)
        return Product(self.slots[matmul], simplify(rows), simplify(columns), d)

    def accumulation(
        self, outlet: Outlet, name: str, inner: Indexer
    ) -> tuple[Accumulation, Result]:
        matmul, d = outlet.matmul, feature_axis(outlet.features)
        along_i = self.is_transposed(outlet.sources)
        *leading, kept, summed = self.at(along_i)
        weight = inner.read(outlet.tile, self.at(along_i == outlet.is_left))
        if outlet.is_left:
            operand = read_operand(self._outer, matmul, matmul.right, (*leading, summed, d))
            at = (*leading, kept, d)
        else:
            operand = read_operand(self._outer, matmul, matmul.left, (*leading, d, summed))
            at = (*leading, d, kept)
        total = slot("acc", self.domain.j if along_i else self.domain.i, d)
        unrounded = _before_rounding(simplify(weight))
        accumulation = Accumulation(
            total, unrounded, weight.dtype, simplify(operand), d, matmul.summation
        )
        return accumulation, Result(total, at, name)


def same_element(shape: Shape, at: Coordinates, expected: Coordinates) -> bool:
    return all(size == 1 or a is b for size, a, b in zip(shape, at, expected, strict=True))


def _before_rounding(weight: Value) -> Value:
    match weight:
        case Pointwise(args=(unrounded,)) if cast(unrounded, weight.dtype) is weight:
            return cast(unrounded, FLOAT)
    return cast(weight, FLOAT)
