"""An attention node's lengths, made safe, and the check that they needed no such help.

Whatever the lengths, starts and page tables hold, no load or store leaves its buffer. Where they
are wrong, the check turns the results into NaN, and names the cause.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

from sdpa_graph.nodes.attention import BATCH, COLUMNS, PAGE_TABLES, ROWS, AttentionNode
from sdpa_graph.nodes.checks import Check, Rule, Scope
from sdpa_graph.nodes.dtypes import INT32, INT64
from sdpa_graph.nodes.enums import DiagonalAlignment
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Index
from sdpa_graph.nodes.sizes import least
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import (
    Parameter,
    Value,
    all_of,
    apply,
    cast,
    ceil_div,
    maximum,
    minimum,
)
from sdpa_graph.passes.expand.placement import Fault, Placement, clamp, fitting, per_sequence
from sdpa_graph.passes.ragged import Extent

_AXES = {"q": ROWS, "kv": COLUMNS}
_NOUNS = {"q": "queries", "kv": "keys"}


@dataclass(frozen=True)
class Sequences:
    """`shape` is that of the scores. `ragged` has the tensors whose lengths are this node's."""

    graph: Graph
    node: AttentionNode
    ports: Mapping[str, Value]
    shape: Shape
    ragged: Sequence[tuple[Placement, Sequence[Extent]]]

    def length(self, side: str) -> Value | None:
        """How many queries ("q") or keys ("kv") each sequence has, if the node is told."""
        if (length := self._safe.get(side)) is None:
            return None
        if length is not self._declared[side]:  # it comes from workspace, where no analysis looks
            length = clamp(length, self._most(side))
        total = self._total(side)
        return length if total is None else apply(Op.SHARE, length, total)

    def count(self, side: str) -> Value:
        length = self.length(side)
        return self._most(side) if length is None else length

    def entries(self, extent: Extent) -> Value:
        """How far a ragged tensor reaches."""
        return _in_entries(self.count(extent.side), extent)

    def _most(self, side: str) -> Value:
        return Parameter(f"s_{side}", self.shape[_AXES[side]], INT32)

    def _total(self, side: str) -> Value | None:
        total = self.node.max_total_seq_len(side)
        return None if total is None or total >= 2**31 else Parameter(f"total_{side}", total, INT32)

    def _port(self, side: str) -> str | None:
        return Extent(self.node, side).length_port

    def _label(self, port: str) -> str:
        position = self.node.inputs[port]
        return self.graph.label(position) if self.graph.tensors[position].name else port

    def _sums(self, port: str) -> tuple[Value, Value]:
        start, end = (per_sequence(self.ports[port], n, self.shape[BATCH]) for n in (0, 1))
        return start, end

    @cached_property
    def _given(self) -> dict[str, Value]:
        lengths = {}
        for side in _AXES:
            if (port := self._port(side)) and port.startswith("cu_"):
                start, end = self._sums(port)
                lengths[side] = end - start
            elif port:
                lengths[side] = self.ports[port]
        return lengths

    @cached_property
    def _declared(self) -> dict[str, Value]:
        """The lengths, within the node's own sizes."""
        return {side: cast(clamp(x, self._most(side)), INT32) for side, x in self._given.items()}

    def _along_axes(self, extents: Sequence[Extent]) -> Iterator[tuple[Extent, dict[int, Value]]]:
        """A tensor's lengths, once for each extent of its first ragged axis."""
        lengths = {each: _in_entries(self._declared[each.side], each) for each in extents}
        first = min(each.axis for each in extents)
        others = {each.axis: lengths[each] for each in extents if each.axis != first}
        return ((x, {first: lengths[x], **others}) for x in extents if x.axis == first)

    @cached_property
    def _safe(self) -> dict[str, Value]:
        """The lengths, within every buffer too."""
        # Tensors with the same step share a division.
        rooms: dict[tuple[Extent, Value], dict[Value, None]] = defaultdict(dict)
        for placement, extents in self.ragged:
            for extent, lengths in self._along_axes(extents):
                room, step = placement.room(lengths)
                rooms[extent, step][room] = None
        safe = dict(self._declared)
        for (extent, step), found in rooms.items():
            length = safe[extent.side]
            fits = fitting(_in_entries(length, extent), reduce(minimum, found), step)
            if extent.per_entry > 1:
                fits = cast(minimum(cast(fits, INT64) * extent.per_entry, length), INT32)
            safe[extent.side] = fits
        return safe

    @cached_property
    def live_keys(self) -> tuple[Value | None, Value | None]:
        """(how many, before which): the keys that exist and that some query's window reaches.

        None leaves that end alone.
        """
        count, end = self._windows()
        if "q" not in self._given or self.count("q") is self.count("kv"):
            return count, end
        # With no query, none is live. LLVM would move a selection into each key's guard.
        return count, (self._most("kv") if end is None else end) * minimum(self.count("q"), 1)

    def _windows(self) -> tuple[Value | None, Value | None]:
        node, (queries, keys) = self.node, self.shape[ROWS:]
        left, right = node.left_bound, node.right_bound
        if node.diagonal_alignment is DiagonalAlignment.TOP_LEFT:
            if right is None or (right == 0 and self.count("q") is self.count("kv")):
                return None, self.length("kv")
            if not self._given:
                return None, Parameter("seen_keys", least(keys, queries + right), INT32)
            reach = Parameter("right_reach", least(right, keys), INT32)
            return None, minimum(self.count("kv") - reach, self.count("q")) + reach
        is_cut = left is not None and keys > left - 1 + (0 if "q" in self._given else queries)
        if not is_cut or self.count("q") is self.count("kv"):
            return None, self.length("kv")
        assert left is not None
        fewest = left - 1 + (1 if "q" in self._given else queries)
        seen = self.count("q") + Parameter("left_reach", left - 1, INT32)
        # The maximum tells the scheduler how few they can be.
        return maximum(seen, Parameter("fewest_keys", fewest, INT32)), self.count("kv")

    @cached_property
    def check(self) -> Value | None:
        rules: dict[Value, Rule] = {}
        for operand, rule in self._rules():
            rules.setdefault(operand, rule)
        if not rules:
            return None
        worked_out = [x for side, x in self._safe.items() if x is not self._declared[side]]
        worked_out += [placement.start for placement, _ in self.ragged]
        return Check(tuple(rules.values()), (*rules, *dict.fromkeys(worked_out)))

    def _rules(self) -> Iterator[tuple[Value, Rule]]:
        """Causes come before their effects."""
        # Packed sequences that are each sound can still overlap, if one between them is not.
        is_packed = any(placement.packing for placement, _ in self.ragged)
        # The tiles of a ragged operand's scales lie where the earlier lengths put them.
        is_tiled = any(self.graph.tensors[at].is_reordered for at in self.node.inputs.values())
        scope = Scope.ALL if is_packed or (is_tiled and self.ragged) else Scope.OWN
        for fault, message in self._length_faults():
            yield fault, Rule(scope, message)
        for fault, message in (*self._collisions(), *self._page_faults()):
            yield fault, Rule(Scope.OWN, message)
        for side, length in self._given.items():
            if (total := self._total(side)) is not None and not is_packed:
                message = f"the {_NOUNS[side]} add up to more than max_total_seq_len_{side}"
                yield length > total, Rule(Scope.OWN, message)
                yield apply(Op.SHARE, self._declared[side], total), Rule(Scope.TOTAL, message)

    def _length_faults(self) -> Iterator[Fault]:
        ports = {side: port for side in _AXES if (port := self._port(side))}
        for side, port in ports.items():
            label = self._label(port)
            if port.startswith("cu_"):
                start, end = self._sums(port)
                yield start < 0, f"{label} has a negative start"
                yield end < start, f"{label} decreases"
            else:
                yield self._given[side] < 0, f"{label} has a negative length"
        for placement, extents in self.ragged:
            for extent, lengths in self._along_axes(extents):
                yield from placement.faults(lengths)
                port = ports[extent.side]
                if placement.packing and not port.startswith("cu_"):
                    message = f"{self._label(port)} has a length that runs into the next sequence"
                    yield placement.overrun(self._given[extent.side]), message
        for side, port in ports.items():
            message = f"{self._label(port)} gives more {_NOUNS[side]} than {self._limit(side)}"
            yield self._given[side] > self._most(side), message

    def _limit(self, side: str) -> str:
        """What has set the most that a sequence may have."""
        if side == "kv" and any(map(self.node.is_paged, PAGE_TABLES)):
            return (
                "the page table holds, or than their bound allows "
                "(max_seqlen_kv, or a graph's paged_attention_max_seq_len_kv)"
            )
        position = self.node.inputs[side[0]]
        if position in self.graph.packings:
            return f"{self.graph.packings[position].bound_name} allows"
        return f"{self._label(side[0])} has rows for"

    def _collisions(self) -> Iterator[Fault]:
        for placement, extents in self.ragged:
            is_output = placement.position in self.graph.producers
            if is_output and not placement.packing and self.shape[BATCH] > 1:
                for extent in extents:
                    if extent.axis == ROWS:
                        yield placement.collisions(self._declared[extent.side])

    def _page_faults(self) -> Iterator[Fault]:
        count, end = self.live_keys
        end = self._most("kv") if end is None else end
        for operand, port in PAGE_TABLES.items():
            if port in self.ports:
                table, (pages, _, page_size, _) = self.ports[port], self.ports[operand].shape
                entry = Index(4, ROWS, table.shape[ROWS])
                conditions = [entry < ceil_div(end, page_size)]
                if count is not None:
                    conditions.append(entry >= maximum(end - count, 0) // page_size)
                conditions.append((table < 0) | (table >= Parameter("pages", pages, INT32)))
                message = f"{self._label(port)} puts a live key in a page that does not exist"
                yield all_of(conditions), message


def _in_entries(length: Value, extent: Extent) -> Value:
    return ceil_div(length, extent.per_entry) if extent.per_entry > 1 else length
