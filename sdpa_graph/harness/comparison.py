"""How far outputs are from the reference back end's, and how far they may be."""

import math
from dataclasses import dataclass

import torch

from sdpa_graph.harness.memory import Memory, widened
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import Node, PointwiseMode, PointwiseNode

# Both sides round, at different points, so each limit is a few roundings of its type.
_LIMITS = {
    DataType.FLOAT: 1e-4,
    DataType.HALF: 2e-3,
    DataType.BFLOAT16: 1.6e-2,
    DataType.FP8_E4M3: 0.08,
    DataType.FP8_E5M2: 0.16,
    DataType.FP4_E2M1: 0.32,
}
_WORST_ELEMENT_ALLOWANCE = 4
_INT8_LIMIT = 1 / 127  # where a node rounds floats to that type, a tie may fall either way


@dataclass(frozen=True)
class Difference:
    error: float  # the difference's norm over the reference's
    worst: float  # its largest element over the reference's
    limit: float

    @property
    def ok(self) -> bool:
        return self.error <= self.limit and self.worst <= _WORST_ELEMENT_ALLOWANCE * self.limit


def compare(graph: Graph, outputs: Memory, reference: Memory) -> dict[int, Difference]:
    """The narrowest float that the graph uses sets the limit."""
    used = {at for node in graph.nodes for at in (*node.inputs.values(), *node.outputs.values())}
    limit = max(_LIMITS.get(graph.tensors[at].data_type, 0.0) for at in used)
    rounded = _rounded_to_int8(graph)
    limit = max(limit, _INT8_LIMIT) if rounded else limit
    if any(map(_is_coarse, graph.nodes)):
        limit = max(limit, _LIMITS[DataType.FP8_E4M3])
    residuals = {node.outputs.get("stats_residual") for node in graph.nodes}

    def numbers(memory: Memory, at: int) -> torch.Tensor:
        if at in residuals:  # mostly a rounding error, which matters only as a factor on weights
            return memory[at].double().exp()
        return memory[at].float() if at in rounded else widened(memory[at], graph.tensors[at])

    return {at: _difference(numbers(outputs, at), numbers(reference, at), limit) for at in outputs}


def _is_coarse(node: Node) -> bool:
    """Its results have e4m3's digits, whatever their type."""
    return isinstance(node, PointwiseNode) and node.mode is PointwiseMode.COARSE_EXP


def _rounded_to_int8(graph: Graph) -> set[int]:
    return {
        position
        for position, node in graph.producers.items()
        if graph.tensors[position].data_type is DataType.INT8
        and any(graph.tensors[at].data_type.is_float for at in node.inputs.values())
    }


def _difference(got: torch.Tensor, wanted: torch.Tensor, limit: float) -> Difference:
    """Integers, infinities and NaNs must match exactly."""
    if not got.is_floating_point():
        share = (got != wanted).double().mean().item()
        return Difference(share, float(share > 0), 0.0)
    got, wanted = got.double(), wanted.double()
    is_same = (got == wanted) | (got.isnan() & wanted.isnan())
    gap = torch.where(is_same, 0.0, got - wanted).nan_to_num(math.inf, math.inf, math.inf)
    size = wanted.nan_to_num(0.0, 0.0, 0.0)

    def relative(order: float) -> float:
        top, bottom = (torch.linalg.vector_norm(x, order).item() for x in (gap, size))
        return float(top / (bottom or 1.0))

    return Difference(relative(2), relative(math.inf), limit)
