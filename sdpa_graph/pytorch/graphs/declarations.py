"""What a function that builds a cached graph is given, in place of torch tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph, builder_of
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.graph import Graph, Packing
from sdpa_graph.nodes.tensor import Shape

# What the caller knows a tensor as, for messages.
_ARGUMENTS = {"q": "query", "k": "key", "v": "value", "cu_seqlens_q": "cu_seqlens"}


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    stride: Shape
    alignment: int


class Declarations:
    """Sizes, strides and `integers` may be symbols, which take arithmetic and comparisons.

    `int(size)` fixes one, so that other values get a graph of their own: do that to the heads and
    the features. A tensor that is never declared is not read.
    """

    def __init__(self, graph: PyGraph, layouts: Mapping[str, Layout], integers: Shape) -> None:
        self.graph = graph
        self.layouts = layouts
        self.integers = integers
        self.declared: dict[str, GraphTensor] = {}
        self.packings: dict[str, Packing] = {}

    def input(self, name: str, dim: Shape = (), stride: Shape = ()) -> GraphTensor:
        """With the torch tensor's own shape and strides, unless others are given."""
        if name not in self.declared:
            self.output(name, self.graph.tensor((1,)), dim, stride)
        return self.declared[name]

    def output(
        self, name: str, tensor: GraphTensor, dim: Shape = (), stride: Shape = ()
    ) -> GraphTensor:
        """Has a node's result written to the torch tensor of that name."""
        layout = self.layouts[name]
        if not dim:
            dim, stride = layout.shape or (1,), layout.stride or (1,)
        dim, stride = tuple(map(_settled, dim)), tuple(map(_settled, stride))
        tensor.set_name(_ARGUMENTS.get(name, name)).set_output(True).set_data_type(layout.dtype)
        self.declared[name] = tensor.set_dim(dim).set_stride(stride).set_alignment(layout.alignment)
        return tensor

    def scalar(self, name: str, number: float) -> GraphTensor:
        """A number that kernels take at launch."""
        return self.graph.tensor_scalar(number, ScalarType.RUNTIME_PARAM, name)

    def finished(self) -> Graph:
        builder = builder_of(self.graph)
        packings = {
            builder.position_of(self.declared[name]): x for name, x in self.packings.items()
        }
        return replace(builder.graph, packings=packings)


def _settled(size: int) -> int:
    """0 and 1 get graphs of their own. The passes look them up in sets, which no tape sees."""
    return 0 if size == 0 else 1 if size == 1 else size
