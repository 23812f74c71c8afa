"""What is looked up by the distance from query to key is worked out once for each distance.

A relative bias may take a logarithm, two loads and their bounds checks. From a table that covers
every distance, it takes one load, whose address is a row's plus a column's.
"""

from collections.abc import Iterable

from sdpa_graph.nodes.elements import Axis, Buffer, Load, load, runtime_axis, store
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Domain
from sdpa_graph.nodes.values import ZERO, Value, constant, extract, maximum, substitute, walk
from sdpa_graph.passes.schedule.auxiliary.generic import map_stage
from sdpa_graph.passes.schedule.masks.diagonals import constant_on_diagonals
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES
from sdpa_graph.passes.simplify.identities import simplify

_DISTANCE_BLOCK = 256


class DistanceTables:
    """The mask's `conditions` stay outside the tables, where the loop's bounds can follow them."""

    def __init__(self, domain: Domain, conditions: Iterable[Value]) -> None:
        self._domain = domain
        self._conditions = {form for each in conditions for form in (each, simplify(~each))}
        self._entries: dict[Value, Value] = {}
        self.stages: list[Stage] = []

    def rewritten(self, root: Value) -> Value:
        i, j = self._domain.i, self._domain.j
        by_distance = constant_on_diagonals(root, i, j)
        looked_up: set[Value] = set()
        masked: set[Value] = set()
        for value in walk([root]):
            is_lookup = isinstance(value, Load) and i in value.axes
            if is_lookup or not looked_up.isdisjoint(value.operands):
                looked_up.add(value)
            if value in self._conditions or not masked.isdisjoint(value.operands):
                masked.add(value)
        candidates = (by_distance & looked_up) - masked

        def is_wanted(value: Value) -> bool:
            is_candidate = value in candidates and value.dtype.is_float and i in value.axes
            return is_candidate and i.size > FEW_QUERIES

        return extract(root, is_wanted, self._entry)

    def _entry(self, value: Value) -> Value:
        if value not in self._entries:
            self._entries[value] = self._tabulated(value)
        return self._entries[value]

    def _tabulated(self, value: Value) -> Value:
        """Read as a matrix whose rows overlap: each starts one entry after the row below it."""
        domain, one = self._domain, Axis("i", constant(1))
        i, j = domain.i, domain.j
        b, h = (a if a in value.axes else runtime_axis(a.name, 1) for a in (domain.b, domain.h))
        entry = runtime_axis("d", i.size + j.size - 1)
        shape, strides = (b.size, h.size, i.size, j.size), (h.size * entry.size, entry.size, 1, 1)
        table = Buffer("distances", value.dtype, shape, strides, alignment=value.dtype.itemsize)
        last = i.extent - 1
        term = substitute(value, {i: maximum(last - entry, 0), j: maximum(entry - last, 0)})
        write = store(table, (b, h, ZERO, entry), term)
        blocks = {one: 1, entry: _DISTANCE_BLOCK}
        self.stages.append(map_stage("distances", Domain(b, h, one, entry), [write], blocks))
        return load(table, (b, h, last - i, j))
