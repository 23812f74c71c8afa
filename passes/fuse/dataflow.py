"""Which values must be finished by one kernel before another can start."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from sdpa_graph.nodes.checks import Check
from sdpa_graph.nodes.elements import load, scratch
from sdpa_graph.nodes.graph import dependency_order
from sdpa_graph.nodes.op_table import TypeRule
from sdpa_graph.nodes.primitives import (
    Amax,
    Broadcast,
    Gather,
    Indexed,
    Input,
    Matmul,
    Program,
    Reduce,
    Repeat,
    Reshape,
    Scatter,
    Slice,
    Transpose,
)
from sdpa_graph.nodes.values import Pointwise, Value
from sdpa_graph.passes.fuse.cluster import Cluster
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer
from sdpa_graph.passes.fuse.tiles import find_tiles

# Outside the tiles, a longer chain of pointwise ops and views is cut, and goes through memory.
MAX_INLINE_DEPTH = 96
# So is one that reaches its inputs along more routes of slices, reshapes and gathers. Each computes
# what lies behind it anew, and a stencil doubles their number with every step.
MAX_ROUTES = 32

_Rerouting = Slice | Reshape | Gather
_Route = tuple[Value, ...]
_DIRECT: frozenset[_Route] = frozenset({()})


def _compared_with_own_extreme(value: Value) -> Iterator[Value]:
    """Such a value is kept in memory: computed twice, it might equal its maximum nowhere."""
    if not isinstance(value, Pointwise) or value.op.rule is not TypeRule.COMPARISON:
        return
    for x, other in (value.args, value.args[::-1]):
        is_extreme = False
        while isinstance(other, Reduce | Amax | Broadcast | Repeat):
            is_extreme |= isinstance(other, Reduce | Amax)
            other = other.x
        if is_extreme and other in (x, *x.operands):
            yield other


def _after_a_matmul(values: Iterable[Value]) -> set[Value]:
    found: set[Value] = set()
    for value in values:
        if isinstance(value, Matmul) or not found.isdisjoint(value.operands):
            found.add(value)
    return found


def _in_tiles(values: Sequence[Value]) -> set[Value]:
    """What tiles are made of, masks too. It is as large as the scores, so it is never cut."""
    tiles = find_tiles(values, ())
    found = {*tiles, *(x for x in values if isinstance(x, Scatter) and x.x in tiles)}
    for value in reversed(values):
        if value in found and isinstance(value, Indexed):
            found.update(value.indices)
        elif value in found and isinstance(value, Pointwise | Broadcast | Transpose | Repeat):
            found.update(value.operands)
    return found - {value.x for value in values if isinstance(value, _Rerouting)}


class Dataflow:
    """Anchors are the values that cannot be recomputed element by element where they are read."""

    def __init__(self, program: Program) -> None:
        self.values = program.values
        compared = {x for value in self.values for x in _compared_with_own_extreme(value)}
        self.cuts = compared & _after_a_matmul(self.values)
        self._outputs = set(program.outputs.values())
        self._users: dict[Value, list[Value]] = defaultdict(list)
        # For each anchor, the nearest anchors that it reads.
        self.anchors: dict[Value, frozenset[Value]] = {}

        uncut = _in_tiles(self.values)
        nearest: dict[Value, frozenset[Value]] = {}
        depths: dict[Value, int] = {}
        routes: dict[Value, frozenset[_Route]] = {}
        for value in self.values:
            for operand in value.operands:
                self._users[operand].append(value)
            nearest[value] = frozenset().union(*(nearest[operand] for operand in value.operands))
            depths[value] = 1 + max((depths[operand] for operand in value.operands), default=0)
            if isinstance(value, _Rerouting):
                routes[value] = frozenset((value, *route) for route in routes[value.x])
            else:
                joined = _DIRECT.union(*(routes[operand] for operand in value.operands))
                routes[value] = frozenset(islice(joined, MAX_ROUTES + 1))
            is_anchor = isinstance(value, Matmul | Reduce | Amax | Scatter | Check)
            is_too_big = depths[value] > MAX_INLINE_DEPTH or len(routes[value]) > MAX_ROUTES
            if not is_anchor and is_too_big and value.shape and value not in uncut:
                self.cuts.add(value)
            if is_anchor or value in self.cuts:
                self.anchors[value] = nearest[value]
                nearest[value], depths[value], routes[value] = frozenset({value}), 0, _DIRECT

    def users(self, value: Value) -> list[Value | None]:
        """None stands for the caller, who reads the outputs."""
        return [*self._users[value], *([None] if value in self._outputs else [])]

    def in_order(self, clusters: Iterable[Cluster]) -> list[Value]:
        """The anchors, each after those it needs. A cluster's last member stands for them all."""
        positions = {value: position for position, value in enumerate(self.values)}
        positions |= {x: positions[each.members[-1]] for each in clusters for x in each.members}
        predecessors: dict[int, set[int]] = defaultdict(set)
        for anchor, needs in self.anchors.items():
            own = positions[anchor]
            predecessors[own] |= {positions[need] for need in needs} - {own}
        return [self.values[position] for position in dependency_order(predecessors)]

    def trial_indexer(self) -> tuple[Indexer, set[Value]]:
        """An indexer for which every anchor is in memory, and the set of those that it loads."""
        buffers = {}
        loaded: set[Value] = set()

        def lookup(value: Value, at: Coordinates) -> Value | None:
            if value not in self.anchors and not isinstance(value, Input):
                return None
            if value not in loaded:
                loaded.add(value)
                buffers[value] = scratch("trial", value.dtype, value.shape)
            return load(buffers[value], at)

        return Indexer(lookup), loaded
