"""Block scales in primitives. MXFP8 attention is 16-bit attention on dequantised operands."""

from collections.abc import Mapping, Sequence

from sdpa_graph.nodes.block_scales import (
    DequantizeNode,
    MxAttention,
    QuantizeNode,
    Scaling,
    scalings_of,
)
from sdpa_graph.nodes.dtypes import FLOAT, FP4, FP4_MAGNITUDES, FP8_MAX, DataType
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.primitives import Gather, indices_of, reduce_axis, with_size
from sdpa_graph.nodes.tensor import Shape, Tensor
from sdpa_graph.nodes.values import Value, cast
from sdpa_graph.passes.expand import e2m1, e4m3, e8m0
from sdpa_graph.passes.expand.scale_tiles import ScaleTiles
from sdpa_graph.passes.expand.sequences import Sequences
from sdpa_graph.passes.infer import port_dims

Ports = Mapping[str, Value]

_LARGEST = FP8_MAX | {FP4: max(FP4_MAGNITUDES)}


def expand_block_scales(
    node: QuantizeNode | DequantizeNode, tensors: Sequence[Tensor], ports: Ports
) -> Ports:
    (scaling,) = scalings_of(node, port_dims(node, tensors))
    if isinstance(node, DequantizeNode):
        return {"output": _dequantized(node, scaling, tensors, ports)}
    x = cast(ports["input"], FLOAT)
    result, scale = (tensors[node.outputs[port]] for port in node.OUTPUTS)
    amax = _block_amax(x, len(x.shape) - len(scaling.block), node.block_size)
    limit, blocks = _LARGEST[result.data_type], _block_indices(scaling, x.shape)
    if scale.data_type is DataType.FP8_E8M0:
        scales = e8m0.covering(amax, limit)
        y = x * e8m0.reciprocal(Gather(scales, blocks))
    else:
        scales = e4m3.covering(amax, limit)
        y = e4m3.divided(x, Gather(scales, blocks))
    if scale.is_reordered:  # the gather fills the padding with zeros
        scales = Gather(scales, ScaleTiles(scaling, scale.dim).places())
    return {"Y": e2m1.encoded(y, result) if result.data_type is FP4 else y, "scale": scales}


def without_block_scales(sequences: Sequences) -> Ports:
    """An attention node's ports, with each block-scaled operand times its scales."""
    node, tensors, ports = sequences.node, sequences.graph.tensors, sequences.ports
    if not isinstance(node, MxAttention):
        return ports
    plain = dict(ports)
    for scaling in node.SCALINGS:
        lengths = None
        if tensors[node.inputs[scaling.data]].is_ragged:
            lengths = sequences.length("kv" if scaling.data[0] in "kv" else "q")
        operand = _dequantized(node, scaling, tensors, ports, lengths)
        # BFLOAT16 has FP8's digits and a scale's range, so this rounds nothing.
        plain[scaling.data] = cast(operand, DataType.BFLOAT16)
        del plain[scaling.scale]
    return plain


def _dequantized(
    node: Node,
    scaling: Scaling,
    tensors: Sequence[Tensor],
    ports: Ports,
    lengths: Value | None = None,
) -> Value:
    """`lengths` are for ragged data."""
    data, scale = (tensors[node.inputs[port]] for port in (scaling.data, scaling.scale))
    x = e2m1.decoded(ports[scaling.data], data) if data.data_type is FP4 else ports[scaling.data]
    at = _block_indices(scaling, x.shape)
    if scale.is_reordered:
        tiles = ScaleTiles(scaling, scale.dim)
        at = (tiles.offset(at) if lengths is None else tiles.ragged_offset(at, lengths),)
    factor = Gather(ports[scaling.scale], at)
    return x * (e8m0.decoded(factor) if scale.data_type is DataType.FP8_E8M0 else factor)


def _block_indices(scaling: Scaling, shape: Shape) -> tuple[Value, ...]:
    """Of the block that each element is in."""
    sized = zip(indices_of(shape), scaling.block_for(shape), strict=True)
    return tuple(index // size if size > 1 else index for index, size in sized)


def _block_amax(x: Value, axis: int, block: int) -> Value:
    """Unlike the primitives' own, it pads no lone block, which may be far longer than its axis."""
    count = -(-x.shape[axis] // block)
    if count > 1 and x.shape[axis] % block:  # zeros complete the last block
        x = Gather(x, indices_of(with_size(x.shape, axis, count * block)))
    return reduce_axis(ReduceKind.MAX, abs(x), axis, count)
