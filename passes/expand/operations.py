"""Pointwise, reduction, matmul, gather and view nodes in primitives."""

import math
from collections.abc import Mapping

from sdpa_graph.nodes.dtypes import FLOAT, INT32, INTEGERS
from sdpa_graph.nodes.enums import ReductionMode, ReshapeMode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.operations import (
    BITWISE,
    BlockAmaxNode,
    GatherNode,
    IndexNode,
    MatmulNode,
    Node,
    PointwiseNode,
    ReductionNode,
    ReshapeNode,
    SliceNode,
    TransposeNode,
)
from sdpa_graph.nodes.primitives import (
    Gather,
    Index,
    Slice,
    Transpose,
    amax,
    block_amax,
    is_within,
    matmul,
    reduce_axis,
    reshaped,
)
from sdpa_graph.nodes.tensor import Shape, Tensor, memory_order
from sdpa_graph.nodes.values import Parameter, Value, apply, cast, equal, where
from sdpa_graph.passes.expand.pointwise import FORMULAS


def expand_operation(graph: Graph, node: Node, inputs: Mapping[str, Value]) -> Value:
    if isinstance(node, MatmulNode):
        return matmul(inputs["A"], inputs["B"])
    if isinstance(node, PointwiseNode):
        return _pointwise(graph, node, inputs)

    x, result = inputs["input"], graph.tensors[node.outputs["output"]]
    match node:
        case IndexNode(axis=axis):
            return Index(len(x.shape), axis % len(x.shape), x.shape[axis])
        case GatherNode():
            indices = (inputs[port] for port in node.index_ports)
            return Gather(x, tuple(map(_from_start, indices, x.shape)))
        case ReductionNode(mode=mode):
            return _reduction(mode, cast(x, FLOAT), result.dim)
        case BlockAmaxNode(block_size=size, axis=axis):
            return block_amax(x, axis % len(x.shape), size)
        case TransposeNode(permutation=permutation):
            return _permuted(x, permutation)
        case SliceNode():
            return Slice(x, tuple(node.ranges(x.shape)))
        case ReshapeNode(mode=ReshapeMode.LOGICAL):
            return reshaped(x, result.dim)
        case ReshapeNode():
            return _viewed(x, graph.tensors[node.inputs["input"]], result)
    raise TypeError(f"{node.label} has no expansion")


def _pointwise(graph: Graph, node: PointwiseNode, inputs: Mapping[str, Value]) -> Value:
    operands = [inputs[port] for port in node.mode.ports]
    if node.compute_data_type in INTEGERS:
        operands[:2] = [cast(operand, node.compute_data_type) for operand in operands[:2]]
    elif graph.tensors[node.outputs["output"]].data_type.is_float and node.mode not in BITWISE:
        # A float result must not wrap around as an integer on its way.
        operands[:2] = [x if x.dtype.is_float else cast(x, FLOAT) for x in operands[:2]]
    return FORMULAS[node.mode](*operands, **node.parameters)


def _reduction(mode: ReductionMode, x: Value, shape: Shape) -> Value:
    def reduced(kind: ReduceKind, term: Value) -> Value:
        axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
        # With one key, a softmax still reduces along the keys.
        for axis in reversed(axes or [len(shape) - 1]):
            term = reduce_axis(kind, term, axis, shape[axis])
        return term

    match mode:
        case ReductionMode.ADD:
            return reduced(ReduceKind.SUM, x)
        case ReductionMode.MUL:
            return reduced(ReduceKind.PRODUCT, x)
        case ReductionMode.MIN:
            return reduced(ReduceKind.MIN, x)
        case ReductionMode.MAX:
            return reduced(ReduceKind.MAX, x)
        case ReductionMode.AMAX:
            return amax(x) if math.prod(shape) == 1 else reduced(ReduceKind.MAX, abs(x))
        case ReductionMode.AVG:
            return reduced(ReduceKind.SUM, x) / (math.prod(x.shape) / math.prod(shape))
        case ReductionMode.NORM1:
            return reduced(ReduceKind.SUM, abs(x))
        case ReductionMode.NORM2:
            return apply(Op.SQRT, reduced(ReduceKind.SUM, x * x))
        case ReductionMode.MUL_NO_ZEROS:
            return reduced(ReduceKind.PRODUCT, where(equal(x, 0.0), 1.0, x))
    raise ValueError(f"{mode} has no expansion")


def _permuted(x: Value, permutation: tuple[int, ...]) -> Value:
    while isinstance(x, Transpose):
        permutation = tuple(x.permutation[axis] for axis in permutation)
        x = x.x
    return x if list(permutation) == sorted(permutation) else Transpose(x, permutation)


def _from_start(index: Value, size: int) -> Value:
    """A negative index counts from the end."""
    if is_within(index, size):
        return index
    return where(index < 0, index + Parameter("size", size, INT32), index + 0)


def _viewed(x: Value, source: Tensor, result: Tensor) -> Value:
    """The same memory under other sizes and strides, which is also how cuDNN transposes."""
    order = memory_order(result.stride)
    as_stored = _permuted(x, memory_order(source.stride))
    regrouped = reshaped(as_stored, tuple(result.dim[axis] for axis in order))
    return _permuted(regrouped, tuple(order.index(axis) for axis in range(len(order))))
