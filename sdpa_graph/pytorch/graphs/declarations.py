"""What a function that builds a graph is given, in place of torch tensors."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch

from sdpa_graph.frontend.arguments import as_data_type
from sdpa_graph.frontend.building.inputs import scalar_declaration
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph, builder_of
from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.graph import Graph, Packing
from sdpa_graph.nodes.tensor import VECTOR_BYTES, Shape, Tensor

# What the caller knows a tensor as, for messages.
_SHOWN_AS = {"q": "query", "k": "key", "v": "value", "cu_seqlens_q": "cu_seqlens"}


class TensorMetadata(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    stride: Shape
    alignment: int


def metadata_of(tensor: torch.Tensor) -> TensorMetadata:
    alignment = tensor.element_size() if tensor.data_ptr() % VECTOR_BYTES else VECTOR_BYTES
    stride = tuple(_strides(tensor))[::-1]
    return TensorMetadata(tensor.dtype, tuple(tensor.shape), stride, alignment)


def _strides(tensor: torch.Tensor) -> Iterator[int]:
    """From the last axis. One of size 1 may have any stride, and is given a dense one."""
    reach = 1
    for size, step in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        yield reach if size == 1 else step
        reach = max(reach, size * step if size > 1 else 1)


class Declarations:
    """Sizes, strides and `integers` may be symbols, which take arithmetic and comparisons.

    `int(size)` fixes one, so that other values get a graph of their own: do that to the heads and
    the features. A tensor that is never declared is not read.
    """

    def __init__(self, name: str, given: Mapping[str, TensorMetadata], integers: Shape) -> None:
        self.graph = PyGraph(name, FLOAT, FLOAT)  # for its pointwise ops and reductions
        self.builder = builder_of(self.graph)
        self.given = given
        self.integers = integers
        self.packings: dict[str, Packing] = {}
        self._declared: dict[str, GraphTensor] = {}

    def input(self, name: str, dim: Shape = (), stride: Shape = ()) -> GraphTensor:
        """With the torch tensor's own shape and strides, unless others are given."""
        if name not in self._declared:
            self.output(name, self.builder.add_tensor(Tensor()), dim, stride)
        return self._declared[name]

    def output(
        self, name: str, tensor: GraphTensor, dim: Shape = (), stride: Shape = ()
    ) -> GraphTensor:
        """Has a node's result written to the torch tensor of that name."""
        given = self.given[name]
        if not dim:
            dim, stride = given.shape or (1,), given.stride or (1,)
        self.builder.update(
            tensor,
            name=_SHOWN_AS.get(name, name),
            dim=tuple(map(_specialized, dim)),
            stride=tuple(map(_specialized, stride)),
            data_type=as_data_type(given.dtype, name),
            alignment=given.alignment,
            is_virtual=False,
        )
        self._declared[name] = tensor
        return tensor

    def scalar(self, name: str, number: float) -> GraphTensor:
        """A number that kernels take at launch."""
        return self.builder.add_tensor(scalar_declaration(number, ScalarType.RUNTIME_PARAM, name))

    def position(self, name: str) -> int:
        """In the graph, or -1 for a tensor that is not read."""
        return self.builder.position_of(self._declared[name]) if name in self._declared else -1

    def finished(self) -> Graph:
        packings = {self.position(name): packing for name, packing in self.packings.items()}
        return replace(self.builder.graph, packings=packings)


def _specialized(size: int) -> int:
    """0 and 1 get graphs of their own. The passes look them up in sets, which no tape sees."""
    return 0 if size == 0 else 1 if size == 1 else size


class GraphCall(NamedTuple):
    """A call of a graph, without the tensors' addresses: all that its graph and plan depend on."""

    name: str
    build: Callable[[Declarations, Any], None]  # adds the nodes, from `settings` and nothing else
    settings: Hashable
    tensors: tuple[tuple[str, TensorMetadata], ...]
    integers: Shape
    backend: str
    device: int

    def sizes(self) -> list[int]:
        """The numbers that may change under one plan."""
        return [*self.integers, *(n for _, x in self.tensors for n in (*x.shape, *x.stride))]

    def without_sizes(self) -> Hashable:
        types = ((name, x.dtype, len(x.shape), x.alignment) for name, x in self.tensors)
        return self.settings, self.backend, self.device, len(self.integers), *types

    def declare(self, sizes: Sequence[int]) -> Declarations:
        """`sizes` stand for its own, and may be traced."""
        rest = iter(sizes)

        def like(numbers: Shape) -> Shape:
            return tuple(islice(rest, len(numbers)))

        integers = like(self.integers)
        given = {n: x._replace(shape=like(x.shape), stride=like(x.stride)) for n, x in self.tensors}
        declarations = Declarations(self.name, given, integers)
        self.build(declarations, self.settings)
        return declarations
