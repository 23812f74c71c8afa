"""Arithmetic on amaxes and scales, as nodes. A step's numbers travel together in one vector."""

import math
from collections.abc import Mapping, Sequence

import torch

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.pytorch.graphs.declarations import Declarations

Number = GraphTensor | float

# What each direction's quantising graph leaves for the attention nodes, and then for the history.
FORWARD_PORTS = ("descale_q", "descale_k", "descale_v")
FORWARD_NUMBERS = (*FORWARD_PORTS, "amax_q", "amax_k", "amax_v", "amax_s")
BACKWARD_PORTS = ("descale_dO", "scale_s", "descale_s", "scale_dP", "descale_dP")
BACKWARD_NUMBERS = (*BACKWARD_PORTS, "amax_d_o", "bound_d_s")

_LARGEST = torch.finfo(torch.float32).max


def is_usable(amax: GraphTensor) -> GraphTensor:
    return (amax > 0) & (amax < math.inf)


def scale_for(graph: PyGraph, amax: GraphTensor, target: Number, default: float = 1) -> GraphTensor:
    """Takes `amax` to `target`. Zero, infinity and NaN say nothing of a tensor's size."""
    return graph.binary_select(graph.min(target / amax, _LARGEST), float(default), is_usable(amax))


def descale_for(graph: PyGraph, scale: GraphTensor, amax: GraphTensor) -> GraphTensor:
    """NaN for a tensor that is not finite, whose infinities the saturating cast would hide."""
    return graph.binary_select(1 / scale, math.nan, amax < math.inf)


def power_of_two_below(graph: PyGraph, scale: GraphTensor) -> GraphTensor:
    exponent = graph.floor(graph.log(scale) * math.log2(math.e))
    return graph.pow(2.0, graph.min(exponent, 126.0))


def read(declarations: Declarations, vector: str, names: Sequence[str]) -> dict[str, GraphTensor]:
    tensor = declarations.input(vector, (len(names),), (1,))
    return {name: tensor[place] for place, name in enumerate(names)}


def write(declarations: Declarations, numbers: Mapping[str, Number], names: Sequence[str]) -> None:
    """Fills the vector that `vector_output` binds, in one kernel."""
    shape = (1, 1, 1, len(names)), (len(names),) * 3 + (1,)
    places = declarations.graph.gen_index(declarations.input("places", *shape), 3)
    vector = by_place(declarations.graph, places, [numbers[name] for name in names])
    declarations.output("numbers", vector, *shape)


def vector_output(vector: torch.Tensor) -> dict[str, torch.Tensor]:
    """An index is made from an input, so the vector lends its shape to one that is never read."""
    return {"places": vector, "numbers": vector}


def by_place(graph: PyGraph, places: GraphTensor, numbers: Sequence[Number]) -> GraphTensor:
    """A tensor that has the nth number wherever `places` is n."""
    result = graph.binary_select(numbers[0], 0.0, places < 1)
    for place, number in enumerate(numbers[1:], 1):
        result = graph.binary_select(result, number, places < place)
    return result
