"""Fills in the sizes, strides, types and uids that a graph leaves unset.

Declared properties are never changed, and whatever cannot be derived stays unset for `validate`.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

from sdpa_graph.nodes.attention import STATISTICS, AttentionNode, Sdpa, SdpaBackward, is_scale_port
from sdpa_graph.nodes.block_scales import DequantizeNode, QuantizeNode, scalings_of
from sdpa_graph.nodes.dtypes import ANY_INTEGERS, BOOLEAN, FLOAT, INT32, INT64, INTEGERS, DataType
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import (
    BITWISE,
    BlockAmaxNode,
    GatherNode,
    IndexNode,
    MatmulNode,
    Node,
    PointwiseMode,
    PointwiseNode,
    ReshapeNode,
    SliceNode,
    TransposeNode,
)
from sdpa_graph.nodes.primitives import with_size
from sdpa_graph.nodes.tensor import Shape, Tensor, may_overlap, memory_order, packed, row_major
from sdpa_graph.nodes.values import broadcast_shapes

Ports = dict[str, Tensor]

_EXACT_ON_INTEGERS = "ADD SUB MUL FLOOR_DIV ADD_SQUARE MAX MIN MOD NEG ABS IDENTITY BINARY_SELECT"
KEEP_INTEGERS = {PointwiseMode[name] for name in _EXACT_ON_INTEGERS.split()} | BITWISE
PREDICATES = {mode for mode in PointwiseMode if mode.name.startswith(("CMP_", "LOGICAL_"))}


def infer(graph: Graph) -> Graph:
    tensors = list(graph.tensors)
    for position, tensor in enumerate(tensors):
        if position not in graph.producers and position not in graph.suppliers:
            tensors[position] = _completed(graph, tensor, (), None)
    for node in graph.ordered_nodes:
        for position in filter(graph.suppliers.__contains__, node.inputs.values()):
            supplier = graph.suppliers[position]
            shape = supplier.score_shape(port_dims(supplier, tensors))
            tensors[position] = _completed(graph, tensors[position], shape, FLOAT)
        inputs = {port: tensors[position] for port, position in node.inputs.items()}
        shapes = result_shapes(node, port_dims(node, tensors))
        for port, position in node.outputs.items():
            tensor = tensors[position]
            if isinstance(node, QuantizeNode):
                tensor = _quantized(node, port, inputs["input"], tensor)
            dtype = _natural_type(node, port, inputs, tensor.is_virtual)
            tensors[position] = _completed(graph, tensor, shapes.get(port, ()), dtype)
    return replace(graph, tensors=with_uids(tensors))


def with_uids(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    taken = {tensor.uid for tensor in tensors}
    free_uids = (uid for uid in count(1) if uid not in taken)
    return tuple(replace(t, uid=next(free_uids)) if t.uid is None else t for t in tensors)


def port_dims(node: Node, tensors: Sequence[Tensor]) -> dict[str, Shape]:
    return {port: tensors[at].dim for port, at in (*node.inputs.items(), *node.outputs.items())}


def _completed(graph: Graph, tensor: Tensor, shape: Shape, natural: DataType | None) -> Tensor:
    dim = tensor.dim or shape
    dtype = tensor.data_type
    if dtype is DataType.NOT_SET:
        default = graph.intermediate_data_type if tensor.is_virtual else graph.io_data_type
        dtype = natural or default
    return replace(tensor, dim=dim, stride=tensor.stride or row_major(dim), data_type=dtype)


def _quantized(node: QuantizeNode, port: str, x: Tensor, result: Tensor) -> Tensor:
    """A result with cuDNN's layout: the input's order, turned by `transpose`."""
    (scaling,) = scalings_of(node, {"input": x.dim})
    if not scaling.fits(x.dim) or len(x.stride) != len(x.dim):
        return result
    dim = result.dim or (x.dim if port == "Y" else scaling.scale_dim(x.dim, result.is_reordered))
    if result.stride or result.is_reordered or len(dim) != len(x.dim):
        return replace(result, dim=dim)
    # By its stride of 0, a broadcast axis would be the innermost.
    stride = row_major(x.dim) if may_overlap(x.dim, x.stride) else x.stride
    if port == "Y" and not node.transpose:
        return replace(result, dim=dim, stride=stride)
    order = memory_order(stride)
    turn = order.index(len(dim) - len(scaling.block)) + 1 if node.transpose else 0
    return replace(result, dim=dim, stride=packed(dim, order[turn:] + order[:turn]))


def _natural_type(node: Node, port: str, inputs: Ports, is_virtual: bool) -> DataType | None:
    """The type of a result that the graph's default types would spoil, such as an index."""
    if isinstance(node, AttentionNode):
        return FLOAT if port in STATISTICS or is_scale_port(port) else None
    if isinstance(node, QuantizeNode):
        return DataType.FP8_E8M0 if port == "scale" else None
    if not is_virtual:
        return None
    match node:
        case IndexNode():
            return INT32
        case ReshapeNode() | TransposeNode() | SliceNode() | GatherNode():
            return inputs["input"].data_type
        case PointwiseNode(mode=mode) if mode in PREDICATES:
            return BOOLEAN
        case PointwiseNode(mode=mode) if mode in KEEP_INTEGERS:
            if node.compute_data_type in INTEGERS:
                return node.compute_data_type
            numbers = [inputs[operand].data_type for operand in mode.ports[:2]]
            if all(dtype in ANY_INTEGERS for dtype in numbers):
                return INT64 if INT64 in numbers else INT32
    return None


def result_shapes(node: Node, dims: dict[str, Shape]) -> dict[str, Shape]:
    """The shape that each result must have, given `port_dims`. Results with none are left out."""
    if isinstance(node, AttentionNode):
        return _attention_shapes(node, dims)
    dims = {port: dims[port] for port in node.inputs}
    shape = _result_shape(node, dims) if all(dims.values()) else ()
    return {node.OUTPUTS[0]: shape} if shape else {}


def _attention_shapes(node: AttentionNode, dims: dict[str, Shape]) -> dict[str, Shape]:
    # These may be declared with other shapes.
    shapes = {port: dims[port] or (1, 1, 1, 1) for port in node.outputs if is_scale_port(port)}
    scores = node.score_shape(dims)
    if not scores:
        return shapes
    b, h, s_q, s_kv = scores
    q, k, v = dims["q"], dims["k"], dims["v"]
    shapes["rng_dump"] = scores
    if isinstance(node, Sdpa):
        return shapes | {"O": (b, h, s_q, v[3])} | dict.fromkeys(STATISTICS, (b, h, s_q, 1))
    assert isinstance(node, SdpaBackward)
    return shapes | {
        "dQ": q,
        "dK": (b, k[1], s_kv, k[3]),
        "dV": (b, v[1], s_kv, v[3]),
        "row_sums": (b, h, s_q, 1),
        "dBias": dims.get("dBias") or dims.get("bias", scores),
        "dSink_token": dims.get("sink_token", ()),
        **{gradient: dims[port] for port, gradient in node.captured.items()},
    }


def _result_shape(node: Node, dims: dict[str, Shape]) -> Shape:
    match node:
        case PointwiseNode() | IndexNode():
            return broadcast_shapes(*dims.values())
        case QuantizeNode() | DequantizeNode():
            return dims["input"]
        case GatherNode():
            return broadcast_shapes(*(dims[port] for port in node.index_ports))
        case MatmulNode() if min(map(len, dims.values())) >= 2:
            left, right = dims["A"], dims["B"]
            return (*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])
        case BlockAmaxNode(block_size=size, axis=axis) if size > 0:
            dim = dims["input"]
            if -len(dim) <= axis < len(dim):
                return with_size(dim, axis % len(dim), -(-dim[axis] // size))
        case TransposeNode() if sorted(node.permutation) == list(range(len(dims["input"]))):
            return tuple(dims["input"][axis] for axis in node.permutation)
        case SliceNode() if len(node.slices) <= len(dims["input"]):
            # `len` cannot count a range of any size.
            if all(step != 0 for *_, step in node.slices) and max(dims["input"]) <= sys.maxsize:
                return tuple(map(len, node.ranges(dims["input"])))
    return ()
