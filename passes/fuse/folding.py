"""Outputs that share one generic kernel with the reductions that they follow from.

A tile holds whole rows, and a whole block of them if blocks are reduced. So a row's scale, and the
row cast under that scale, come from one read. Such a kernel only recomputes: any other reader of
those reductions gets them from kernels of their own.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.elements import Fold, Update
from sdpa_graph.nodes.primitives import Input, Reduce, without_padding
from sdpa_graph.nodes.regions import MAX_HELD_ELEMENTS, Map
from sdpa_graph.nodes.sizes import is_traced
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ZERO, Value, equal, walk
from sdpa_graph.passes.fuse.cluster import Contribution, Draft, Result
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.epilogues import Placement
from sdpa_graph.passes.fuse.generic import Single, domain_of, has_fixed_columns
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer
from sdpa_graph.passes.simplify.identities import simplify


@dataclass(frozen=True, eq=False)
class Folding:
    """Each output has `shape`, or one entry for each of its rows or of its blocks of rows.

    `terms` has what each reduction combines, and `inline` what would have been their epilogues.
    """

    shape: Shape
    block: int | None
    terms: Mapping[Reduce, Value]
    inline: Collection[Value]
    outputs: tuple[Value, ...]

    @property
    def members(self) -> tuple[Value, ...]:
        return ()

    def draft(self, indexer: Indexer) -> Draft:
        domain, whole = domain_of(self.shape)
        *leading, i, d = whole
        block = i // (self.block or 1)

        def own(shape: Shape, row: Value) -> Coordinates:
            return (*leading, row, d if shape[-1] > 1 else ZERO)

        def fold(value: Value, at: Coordinates) -> Value | None:
            if not isinstance(value, Reduce) or value not in self.terms:
                return None
            term, is_of_row = self.terms[value], _is_of_row(value)
            places = zip(value.shape, at, own(value.shape, i if is_of_row else block), strict=True)
            if any(size > 1 and simplify(a) is not simplify(b) for size, a, b in places):
                return None
            indexer.visited.update(walk([value], stop=lambda x: x in (term, *term.operands)))
            over = domain.j if is_of_row else domain.i
            return Fold(value.kind, inner.read(term, own(term.shape, i)), over, domain.i)

        def result(value: Value) -> Result:
            if value.shape[-2] == self.shape[-2]:
                at = own(value.shape, i)
                return Result(inner.read(value, at), at)
            at = own(value.shape, block)
            once = Contribution(at, Update.SET, equal(i % (self.block or 1), 0))
            return Result(inner.read(value, at), None, contribution=once)

        inner: Indexer = indexer.inside(fold, inline=self.inline)
        results = {value: result(value) for value in self.outputs}
        return Draft(results, lambda stores: Map(domain, stores["result"], self.block))


def foldings(
    flow: Dataflow, placements: Mapping[Value, Placement], outputs: Sequence[Value]
) -> Iterator[Folding]:
    """Each starts from an output that needs a kernel anyway, and takes in those beside it."""
    finder = _Finder(flow, placements)
    waiting = [x for x in dict.fromkeys(outputs) if finder.is_free(x)]
    for seed in [x for x in waiting if x not in placements]:
        if seed in waiting and (folding := finder.around(seed, waiting)):
            waiting = [x for x in waiting if x not in folding.outputs]
            yield folding


class _Finder:
    def __init__(self, flow: Dataflow, placements: Mapping[Value, Placement]) -> None:
        self._flow, self._placements = flow, placements
        # For each value in the kernel of a lone reduction, that reduction.
        self._owners = {
            value: each.cluster.value
            for value, each in placements.items()
            if isinstance(each.cluster, Single) and isinstance(each.cluster.value, Reduce)
            if each.at is not None
        }

    def is_free(self, value: Value) -> bool:
        return len(value.shape) > 1 and (value in self._owners or value not in self._placements)

    def around(self, seed: Value, candidates: Sequence[Value]) -> Folding | None:
        shape = seed.shape
        if not has_fixed_columns(shape) or shape[-1] == 1:
            return None
        folding = self._folding(shape, (seed,))
        if folding is None or self._loaded(folding) >= folding.terms.keys():
            return None
        shared = {x for x in self._sources(seed) if x.shape[:-1] == shape[:-1]}
        for other in candidates:
            if other is not seed and not shared.isdisjoint(self._sources(other)):
                grown = self._folding(shape, (*folding.outputs, other))
                if grown and self._loaded(grown).isdisjoint(grown.terms):
                    folding = grown
        return folding

    def _cone(self, roots: Sequence[Value]) -> list[Value]:
        """Down to the inputs, and to the anchors that no tile could fold."""
        return walk(roots, stop=lambda x: x in self._flow.anchors and not self._may_fold(x))

    def _may_fold(self, value: Value) -> bool:
        if not isinstance(value, Reduce) or self._owners.get(value) is not value:
            return False
        return _is_of_row(value) or _block_of(value) is not None

    def _sources(self, value: Value) -> set[Value]:
        return {x for x in self._cone([value]) if isinstance(x, Input) or x in self._flow.anchors}

    def _loaded(self, folding: Folding) -> set[Value]:
        indexer, loaded = self._flow.trial_indexer()
        folding.draft(indexer)
        return loaded

    def _folding(self, shape: Shape, outputs: tuple[Value, ...]) -> Folding | None:
        terms: dict[Reduce, Value] = {}
        block: int | None = None
        for value in self._cone(outputs):
            if not isinstance(value, Reduce) or not self._may_fold(value):
                continue
            term = without_padding(value)
            if _is_of_row(value) and value.x.shape == shape:
                terms[value] = value.x
            elif (size := _block_of(value)) and term.shape in (shape, (*shape[:-1], 1)):
                if block in (None, size) and size * shape[-1] <= MAX_HELD_ELEMENTS:
                    terms[value], block = term, size
        if not terms or not all(_fits(x.shape, shape, block) for x in outputs):
            return None
        inline = {x for x, owner in self._owners.items() if owner in terms and x is not owner}
        return Folding(shape, block, terms, inline, outputs)


def _is_of_row(value: Reduce) -> bool:
    return value.axis == len(value.shape) - 1 and value.size == 1


def _block_of(value: Reduce) -> int | None:
    """How many rows it combines, if that never changes and a tile can have as many."""
    if value.axis != len(value.shape) - 2:
        return None
    if is_traced(value.group) and without_padding(value) is value.x:
        return None
    return int(value.group) if int(value.group).bit_count() == 1 else None


def _fits(own: Shape, shape: Shape, block: int | None) -> bool:
    if own[:-2] != shape[:-2] or own[-1] not in (1, shape[-1]):
        return False
    return own[-2] == shape[-2] or (block is not None and own[-2] == -(-shape[-2] // block))
