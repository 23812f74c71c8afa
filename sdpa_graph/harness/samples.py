"""Seeded inputs that suit their use: lengths that fit, offsets that part sequences, and so on."""

import math
from collections import defaultdict
from itertools import accumulate

import torch

from sdpa_graph.harness.memory import (
    SIDES,
    Memory,
    attention_nodes,
    laid_out,
    longest,
    total_bound,
)
from sdpa_graph.harness.ragged import buffer_size, sequence_spans
from sdpa_graph.nodes.attention import (
    BATCH,
    HEADS,
    LENGTH_PORTS,
    PAGE_TABLES,
    ROWS,
    AttentionNode,
    is_scale_port,
)
from sdpa_graph.nodes.dtypes import BOOLEAN, FP4, INT8
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.int8_attention import INT8_NODES, MAX_ROW_LENGTH
from sdpa_graph.nodes.operations import GatherNode, Node, PointwiseMode, PointwiseNode
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.passes.ragged import Extents

_KEPT = 0.75  # the share of a mask that is set
_GROUPS = 4  # of integers that label positions, as document ids do
_DEFAULT_BOUND = 16  # of other integers, in a graph with no attention to give one
_PAGED_BY = {table: port for port, table in PAGE_TABLES.items()}
_NEEDS_POSITIVE = {
    *((mode, "in_0") for mode in (PointwiseMode.LOG, PointwiseMode.SQRT, PointwiseMode.RSQRT)),
    *((mode, "in_0") for mode in (PointwiseMode.RECIPROCAL, PointwiseMode.POW)),
    *((mode, "in_1") for mode in (PointwiseMode.DIV, PointwiseMode.FLOOR_DIV, PointwiseMode.MOD)),
}

Use = tuple[Node, str]


def uses_of(graph: Graph) -> dict[int, list[Use]]:
    uses = defaultdict(list)
    for node in graph.nodes:
        for port, position in node.inputs.items():
            uses[position].append((node, port))
    return uses


def of_unknown_use(graph: Graph) -> list[int]:
    """The inputs of an expanded graph, which no longer says what each is for."""
    return list(graph.inputs) if any(isinstance(n, ExpandedNode) for n in graph.nodes) else []


def with_samples(graph: Graph, given: Memory, seed: int) -> Memory:
    """`given`, and a buffer for each other input. Those that take a run are left to `derived`."""
    return _Sampler(graph, given, seed).fill()


class _Sampler:
    def __init__(self, graph: Graph, given: Memory, seed: int) -> None:
        self._graph, self._memory, self._uses = graph, dict(given), uses_of(graph)
        self._generator = torch.Generator().manual_seed(seed)
        self._parted: dict[int, list[int]] = defaultdict(list)  # ragged tensors, by their offsets
        for position in (*graph.inputs, *graph.outputs):
            if (offsets := graph.tensors[position].ragged_offset) is not None:
                self._parted[offsets].append(position)
        sizes = (longest(graph, node, side) for node in attention_nodes(graph) for side in SIDES)
        self._shortest = min((size for size in sizes if size > 1), default=_DEFAULT_BOUND)

    def fill(self) -> Memory:
        """Offsets follow from lengths, and a ragged buffer's size from both."""
        lengths = [at for at in self._graph.inputs if self._length_uses(at)]
        steps = [
            (lengths, self._lengths),
            (list(self._parted), self._offsets),
            (list(self._graph.inputs), self._values),
        ]
        for positions, draw in steps:
            for at in positions:
                if at not in self._memory:
                    self._memory[at] = laid_out(draw(at), self._graph.tensors[at])
        return self._memory

    def _attention_uses(self, position: int) -> list[tuple[AttentionNode, str]]:
        return [(n, port) for n, port in self._uses[position] if isinstance(n, AttentionNode)]

    def _length_uses(self, position: int) -> list[tuple[AttentionNode, str]]:
        return [(n, port) for n, port in self._attention_uses(position) if port in LENGTH_PORTS]

    def _lengths(self, position: int) -> torch.Tensor:
        uses = self._length_uses(position)
        sides = [(node, port.rpartition("_")[2]) for node, port in uses]
        limit = min(longest(self._graph, *side) for side in sides)
        budget = min(total_bound(*side) for side in sides)
        are_sums = uses[0][1].startswith("cu_")
        return self._counts(position, limit, budget, are_sums)

    def _counts(self, position: int, limit: int, budget: float, are_sums: bool) -> torch.Tensor:
        drawn = self._integers(1, limit + 1, self._graph.tensors[position].dim[BATCH] - are_sums)
        drawn[0] = limit
        if (total := int(drawn.sum())) > budget:
            drawn = drawn * int(budget) // total
        return torch.cat([drawn.new_zeros(1), drawn.cumsum(0)]) if are_sums else drawn

    def _starts(self, position: int) -> torch.Tensor:
        """Offsets that also give the lengths. No head's rows may run into the next head's."""
        tensors = [self._graph.tensors[at] for at in self._parted[position]]
        by_heads = (x for x in tensors if x.dim[HEADS] > 1 and x.stride[HEADS] > x.stride[ROWS])
        budget = min((x.stride[HEADS] // x.stride[ROWS] for x in by_heads), default=math.inf)
        return self._counts(position, min(x.dim[ROWS] for x in tensors), budget, are_sums=True)

    def _offsets(self, position: int) -> torch.Tensor:
        """Sequences follow one another, each as aligned as every tensor that shares them needs."""
        if Extents(self._graph).reaches_next_start(self._parted[position][0]):
            return self._starts(position)
        unit, needs = 1, []
        for at in self._parted[position]:
            tensor = self._graph.tensors[at]
            multiplier = tensor.ragged_offset_multiplier
            unit = math.lcm(unit, tensor.offset_unit // math.gcd(tensor.offset_unit, multiplier))
            spans = sequence_spans(self._graph, at, self._memory)
            needs.append([-(-size // multiplier) for size in spans])
        steps = (-(-max(sizes) // unit) * unit for sizes in zip(*needs, strict=True))
        offsets = [0, *accumulate(steps)]
        offsets_type = self._graph.tensors[position].data_type
        if offsets[-1] >= 2 ** (8 * offsets_type.itemsize - 1):
            label = self._graph.label(position)
            raise ValueError(f"the offsets in {label} would pass {offsets_type.name}: give them")
        return torch.tensor(offsets)

    def _values(self, position: int) -> torch.Tensor:
        tensor = self._graph.tensors[position]
        count = math.prod(tensor.dim)
        if tensor.is_ragged:
            count = buffer_size(self._graph, position, self._memory)
        for node, port in self._attention_uses(position):
            if (values := self._for_port(node, port, count)) is not None:
                return values
        if tensor.data_type is FP4:
            return self._integers(0, 256, count // 2)
        if tensor.data_type is BOOLEAN:
            return self._uniform(count) < _KEPT
        if not tensor.data_type.is_float:
            return self._other_integers(tensor, self._uses[position], count)
        operations = (
            (n.mode, port) for n, port in self._uses[position] if isinstance(n, PointwiseNode)
        )
        if count == 1 or not _NEEDS_POSITIVE.isdisjoint(operations):
            return self._uniform(count) + 0.5
        return torch.randn(count, generator=self._generator)

    def _for_port(self, node: AttentionNode, port: str, count: int) -> torch.Tensor | None:
        def dim(port: str) -> tuple[int, ...]:
            return self._graph.tensors[node.inputs[port]].dim

        if port in _PAGED_BY:  # no page is used twice, while there are enough
            pages = dim(_PAGED_BY[port])[BATCH]
            return torch.randperm(max(count, pages), generator=self._generator)[:count] % pages
        if isinstance(node, INT8_NODES) and port in ("v", "dO"):  # whose rows have a limit
            return (2 * self._uniform(count) - 1) * 0.9 * MAX_ROW_LENGTH / math.sqrt(dim(port)[-1])
        if is_scale_port(port):
            return torch.ones(count)
        match port:
            case "attn_scale":
                return torch.full((count,), dim("q")[-1] ** -0.5)
            case "q_descale" | "k_descale":
                return (self._uniform(count) + 0.5) / 64
            case "v_descale" | "dO_descale":
                return 2.0 ** self._integers(-6, -3, count)
            case "alibi_slopes":
                return 2 ** (-8 * self._uniform(count))
            case "attn_mask" | "dropout_mask":
                return self._uniform(count) < _KEPT
            case "dropout_scale":
                return torch.full((count,), 1 / _KEPT)
            case "dropout_scale_inv":
                return torch.full((count,), _KEPT)
            case "block_mask":  # the first block stays, so that a short sequence sees something
                return self._integers(0, 256, count) | 1
            case "seed" | "offset":
                return self._integers(0, 2**31, count)
        return None

    def _other_integers(self, tensor: Tensor, uses: list[Use], count: int) -> torch.Tensor:
        """Indices, quantised numbers, labels along a sequence, or else positions in one."""
        table_sizes = [
            self._graph.tensors[node.inputs["input"]].dim[node.index_ports.index(port)]
            for node, port in uses
            if isinstance(node, GatherNode) and port in node.index_ports
        ]
        if table_sizes:
            return self._integers(0, min(table_sizes), count)
        if tensor.data_type is INT8:
            return self._integers(-127, 128, count)
        if max(tensor.dim) < self._shortest or tensor.is_ragged:
            highest = min(self._shortest, 2 ** (8 * tensor.data_type.itemsize) - 1)
            return self._integers(1, highest + 1, count)
        labels = self._integers(1, _GROUPS + 1, count).view(tensor.dim)
        return labels.sort(tensor.dim.index(max(tensor.dim))).values

    def _uniform(self, count: int) -> torch.Tensor:
        return torch.rand(count, generator=self._generator)

    def _integers(self, low: int, high: int, count: int) -> torch.Tensor:
        return torch.randint(low, high, (count,), generator=self._generator)
