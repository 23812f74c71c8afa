"""Rules on block scales: the nodes that have them, and the tensors that only those can read."""

import math
from collections.abc import Iterator

from sdpa_graph.nodes.block_scales import (
    TILE_LINES,
    DequantizeNode,
    MxAttention,
    QuantizeNode,
    Scaling,
    SdpaMxfp8Backward,
    scalings_of,
)
from sdpa_graph.nodes.dtypes import FLOATS, FP4, FP8, WIDE_FLOATS, DataType
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.primitives import last_two_swapped
from sdpa_graph.nodes.tensor import Tensor, packed
from sdpa_graph.passes.validate.node_view import NodeView
from sdpa_graph.passes.validate.tensors import MAX_AXIS_SIZE

_E8M0 = DataType.FP8_E8M0
# In backward, a port and the one whose dim it has.
_NAMESAKES = {"q_T": "q", "k_T": "k", "dO_T": "dO", "o_f16": "dO", "dO_f16": "dO"}


def block_scale_problems(view: NodeView) -> Iterator[Problem]:
    """For a node of any kind."""
    node, scalings = view.node, scalings_of(view.node, view.dims)
    for port, tensor in view.ports.items():
        is_scale = any(port == scaling.scale for scaling in scalings)
        if tensor.is_reordered and (is_scale or isinstance(node, ExpandedNode)):
            yield from _tiled_memory(view, port, tensor)
        elif not is_scale and not isinstance(node, ExpandedNode):
            yield from _not_a_scale(view, port, tensor)
        if tensor.data_type is FP4:
            yield from _pairs(view, port, tensor)
    if not scalings:
        return
    yield from _types(view)
    yield from _placement(view)
    yield from _options(view)
    for scaling in scalings:
        if scaling.fits(view.dims[scaling.data]):
            yield from _scales(view, scaling)


def block_scaled_types(view: NodeView) -> dict[str, tuple[DataType, ...]]:
    """The ports that these rules judge, in place of attention's own, and the types of each."""
    node = view.node
    if isinstance(node, QuantizeNode):
        return {"input": FLOATS, "Y": (*FP8, FP4), "scale": (_E8M0, DataType.FP8_E4M3)}
    if isinstance(node, DequantizeNode):
        return {"input": (FP4, *FLOATS), "descale": (_E8M0, *FLOATS), "output": FLOATS}
    if not isinstance(node, MxAttention):
        return {}
    return {
        **{scaling.data: FP8 for scaling in node.SCALINGS},
        **{scaling.scale: (_E8M0,) for scaling in node.SCALINGS},
        **{port: WIDE_FLOATS for port in node.INPUTS if port.endswith("_f16")},
    }


def _not_a_scale(view: NodeView, port: str, tensor: Tensor) -> Iterator[Problem]:
    if tensor.data_type is _E8M0:
        message = f"{port} is FP8_E8M0, which only a block scale can be"
        fix = "use another type, or apply the scales with block_scale_dequantize"
        yield view.unsupported(Code.DATA_TYPE, message, fix)
    elif tensor.is_reordered:
        message = f"{port} has the reordering F8_128x4, which only a block scale can have"
        yield view.unsupported(Code.STRIDE, message, "leave out reordering_type")


def _pairs(view: NodeView, port: str, tensor: Tensor) -> Iterator[Problem]:
    if port not in block_scaled_types(view) and not isinstance(view.node, ExpandedNode):
        message = f"{port} is FP4_E2M1, which only block-scaled data can be"
        fix = "use another type, or widen it with block_scale_dequantize"
        yield view.unsupported(Code.DATA_TYPE, message, fix)
    elif tensor.paired_axis is None or tensor.is_ragged or tensor.is_reordered:
        yield view.unsupported(
            Code.STRIDE,
            f"{port} has dim {tensor.dim} and stride {tensor.stride}, but FP4_E2M1 lies in pairs",
            "use a plain tensor with a stride of 1 along an even size, and even strides otherwise",
        )


def _tiled_memory(view: NodeView, port: str, tensor: Tensor) -> Iterator[Problem]:
    """The tiles decide the order in a matrix, so its two strides may come in either order."""
    dim, rank = tensor.dim, len(tensor.dim)
    if tensor.data_type.itemsize > 1 or rank < 2 or tensor.is_ragged:
        message = f"{port} has the reordering F8_128x4, which is for dense matrices of 8-bit scales"
        yield view.invalid(Code.STRIDE, message, "leave out reordering_type")
    elif math.prod(dim) > MAX_AXIS_SIZE:
        message = f"{port} has dim {dim}, and the limit in F8_128x4 is {MAX_AXIS_SIZE} scales"
        yield view.unsupported(Code.DIM, message, "split the batch")
    elif len(tensor.stride) == rank:
        layouts = [packed(dim, order) for order in (tuple(range(rank)), last_two_swapped(rank))]
        counted = [axis for axis, size in enumerate(dim) if size > 1]
        if not any(all(tensor.stride[n] == layout[n] for n in counted) for layout in layouts):
            message = f"{port} has stride {tensor.stride}, but F8_128x4 matrices follow one another"
            yield view.unsupported(Code.STRIDE, message, f"use {layouts[0]} or {layouts[1]}")


def _types(view: NodeView) -> Iterator[Problem]:
    for port, allowed in block_scaled_types(view).items():
        dtype = view.ports[port].data_type
        if dtype not in (*allowed, DataType.NOT_SET):
            message = f"{port} is {dtype.name}, but must be {' or '.join(x.name for x in allowed)}"
            yield view.unsupported(Code.DATA_TYPE, message, f"call set_data_type on {port}")


def _placement(view: NodeView) -> Iterator[Problem]:
    node = view.node
    for port in [x.scale for x in node.SCALINGS] if isinstance(node, MxAttention) else view.ports:
        if view.ports[port].is_ragged:
            message = (
                f"{port} is ragged, which of block-scaled tensors only attention's data can be"
            )
            yield view.unsupported(Code.RAGGED, message, "leave out its ragged offset")
    if not view.graph.scoped.keys().isdisjoint(node.outputs.values()):
        message = "it reads a callback's argument, but a block spans several scores"
        yield view.unsupported(Code.CALLBACK, message, "use pointwise nodes on the scores")


def _options(view: NodeView) -> Iterator[Problem]:
    match node := view.node:
        case QuantizeNode():
            yield from _quantize(view, node)
        case DequantizeNode(block_size=block):
            dim = view.dims["input"]
            if not scalings_of(node, view.dims)[0].fits(dim):
                message = f"block_size is {list(block)}, and the input has dim {dim}"
                fix = "give a size of 1 or more for each of its last axes, such as [1, 32]"
                yield view.invalid(Code.OPTION_VALUE, message, fix)
            if node.is_negative_scale and view.inputs["descale"].data_type is _E8M0:
                message = "is_negative_scale is set, but FP8_E8M0 has no sign"
                yield view.invalid(Code.OPTION_CONFLICT, message, "leave it out")
        case SdpaMxfp8Backward():
            for port, model in _NAMESAKES.items():
                if view.dims[port] != view.dims[model]:
                    message = f"{port} has dim {view.dims[port]}, but {model} {view.dims[model]}"
                    fix = "give both the same dim; _T says how a tensor was quantised"
                    yield view.invalid(Code.SHAPE_MISMATCH, message, fix)


def _quantize(view: NodeView, node: QuantizeNode) -> Iterator[Problem]:
    rank, y = len(view.dims["input"]), view.outputs["Y"]
    if node.block_size < 1:
        yield view.invalid(Code.OPTION_VALUE, f"block_size is {node.block_size}", "use 1 or more")
    if (axis := node.blocked_axis(rank)) is None:
        message = f"axis is {node.axis}, but the input has {rank} axes"
        yield view.invalid(Code.OPTION_VALUE, message, f"use 0 to {rank - 1}")
    elif node.transpose and len(y.dim) == len(y.stride) == rank:
        if y.dim[axis] > 1 and y.stride[axis] != 1:
            message = f"transpose makes axis {axis} contiguous, but Y has stride {y.stride}"
            yield view.invalid(Code.OPTION_CONFLICT, message, "leave out one of the two")


def _scales(view: NodeView, scaling: Scaling) -> Iterator[Problem]:
    dim, scale = view.dims[scaling.data], view.ports[scaling.scale]
    blocks = f"blocks of {scaling.block_for(dim)}"
    expected = scaling.scale_dim(dim, scale.is_reordered)
    if max(scaling.block) > MAX_AXIS_SIZE:
        message = f"it has {blocks}, and the limit is {MAX_AXIS_SIZE}"
        yield view.unsupported(Code.OPTION_VALUE, message, "use a smaller block_size")
    elif scale.is_reordered and not scaling.tile_axes(dim):
        message = f"it has {blocks}, but F8_128x4 is for blocks along one of a matrix's two axes"
        yield view.unsupported(Code.STRIDE, message, f"leave {scaling.scale} unreordered")
    elif scale.dim != expected:
        yield view.invalid(
            Code.SHAPE_MISMATCH,
            f"{scaling.scale} has dim {scale.dim}, but for {blocks} of {scaling.data} {dim} "
            f"it must be {expected}",
            "F8_128x4 pads to whole tiles of 128 by 4; in any other tensor, strides skip padding",
        )
    elif scale.is_reordered and scaling.has_planes and _is_tiled_by_matrix(view, scaling):
        yield view.unsupported(
            Code.STRIDE,
            f"{scaling.scale} comes from block_scale_quantize, which orders F8_128x4 tiles "
            f"otherwise than attention does for more than {TILE_LINES} features",
            f"leave {scaling.scale} unreordered",
        )


def _is_tiled_by_matrix(view: NodeView, scaling: Scaling) -> bool:
    """Whether a node of this graph has written the tiles in an order that is not that of planes."""
    *matrices, _, features = view.dims[scaling.scale]
    producer = view.graph.producers.get(view.node.inputs[scaling.scale])
    return isinstance(producer, QuantizeNode) and features > TILE_LINES and math.prod(matrices) > 1
