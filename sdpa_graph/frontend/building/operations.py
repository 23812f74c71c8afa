"""The graph's methods for products, reductions, indices, gathers and views."""

import builtins
from collections.abc import Iterable, Sequence
from typing import Any

from sdpa_graph.frontend.arguments import (
    NOT_SET,
    AnyDataType,
    as_float,
    as_int,
    as_ints,
    as_member,
    refusal,
    wrong_type,
)
from sdpa_graph.frontend.building.builder import Builder
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.enums import ReductionMode, ReshapeMode
from sdpa_graph.nodes.operations import (
    BlockAmaxNode,
    IndexNode,
    MatmulNode,
    Node,
    ReductionNode,
    ReshapeNode,
    SliceNode,
    TransposeNode,
)


class OperationMethods:
    _builder: Builder

    def matmul(
        self,
        A: GraphTensor,
        B: GraphTensor,
        compute_data_type: AnyDataType = NOT_SET,
        padding: float = 0.0,
        name: str = "",
    ) -> GraphTensor:
        """On a batch axis the smaller size must divide the larger, as K's heads divide Q's."""
        if as_float(padding, "padding"):
            raise refusal("matmul", "padding")
        operands = {"A": A, "B": B}
        return self._builder.add_node(MatmulNode, operands, compute_data_type, name)["output"]

    def reduction(
        self,
        input: GraphTensor,
        mode: ReductionMode,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """Reduces each axis to the size, 1 or another divisor, that `set_dim` gives the result."""
        mode = as_member(mode, ReductionMode, "mode")
        return self._unary(ReductionNode, input, compute_data_type, name, mode=mode)

    def block_amax(
        self,
        input: GraphTensor,
        block_size: int,
        axis: int,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """The largest magnitude in each block along `axis`. The last block may be partial."""
        fields = {"block_size": as_int(block_size, "block_size"), "axis": as_int(axis, "axis")}
        return self._unary(BlockAmaxNode, input, compute_data_type, name, **fields)

    def gen_index(
        self,
        input: GraphTensor,
        axis: int,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """Each element's position along `axis`."""
        return self._unary(IndexNode, input, compute_data_type, name, axis=as_int(axis, "axis"))

    def gather(
        self, input: GraphTensor, indices: Sequence[GraphTensor | int], name: str = ""
    ) -> GraphTensor:
        """`input[indices]`, with one integer tensor or number for each axis.

        A negative index counts from the end, and one that is out of range reads 0.
        """
        if not isinstance(indices, list | tuple):
            raise wrong_type("indices", "a list with an index for each axis", indices)
        return self._builder.gather(input, indices, name)

    def reshape(
        self, input: GraphTensor, name: str = "", reshape_mode: ReshapeMode = ReshapeMode.VIEW_ONLY
    ) -> GraphTensor:
        """Gives the result the dim, and for VIEW_ONLY the stride, that are then set on it."""
        mode = as_member(reshape_mode, ReshapeMode, "reshape_mode")
        return self._unary(ReshapeNode, input, NOT_SET, name, mode=mode)

    def transpose(
        self,
        input: GraphTensor,
        permutation: Iterable[int],
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """Axis n of the result is axis `permutation[n]` of the input."""
        axes = as_ints(permutation, "permutation")
        return self._unary(TransposeNode, input, compute_data_type, name, permutation=axes)

    def slice(
        self,
        input: GraphTensor,
        slices: Iterable[builtins.slice],
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """Applies one Python slice to each leading axis."""
        if not isinstance(slices, Iterable):
            raise wrong_type("slices", "a sequence of slices", slices)
        bounds = tuple(map(_bounds, slices))
        return self._unary(SliceNode, input, compute_data_type, name, slices=bounds)

    def _unary(
        self,
        kind: type[Node],
        input: GraphTensor,
        compute_data_type: AnyDataType,
        name: str,
        **fields: Any,
    ) -> GraphTensor:
        inputs = {"input": input}
        return self._builder.add_node(kind, inputs, compute_data_type, name, **fields)["output"]


def _bounds(entry: object) -> tuple[int | None, ...]:
    if not isinstance(entry, slice):
        raise wrong_type("each entry of slices", "a slice", entry)
    bounds = entry.start, entry.stop, entry.step
    return tuple(None if bound is None else as_int(bound, "a slice's bound") for bound in bounds)
