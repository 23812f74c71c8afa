"""Reads an FP8 V two features at a time, since Hopper cannot transpose bytes as it loads them.

The kernel widens the even and the odd features to fp16, and accumulates them apart.
"""

from dataclasses import dataclass, replace

from sdpa_graph.nodes.dtypes import FLOAT, FP8, SIXTEEN_BIT, DataType
from sdpa_graph.nodes.elements import Axis, Load, PairLoad
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.specs.loops import ForwardLoopSpec
from sdpa_graph.nodes.values import Pointwise, Value, is_constant, where
from sdpa_graph.passes.simplify.identities import simplify

# Scaled by this, a weight of at most 1 keeps bf16's precision in fp16 down to 2**-31.
_HALF_HEADROOM_BITS = 14


@dataclass(frozen=True)
class Pairs:
    """`operand` has the bits of two features of this type."""

    operand: Value
    dtype: DataType

    def adapted(self, loop: ForwardLoopSpec) -> ForwardLoopSpec:
        """Weights in bf16 are rounded to fp16 instead."""
        if loop.weight_type is not DataType.BFLOAT16 or not loop.softmax:
            return loop
        softmax = replace(loop.softmax, headroom_bits=_HALF_HEADROOM_BITS)
        return replace(loop, weight_type=DataType.HALF, softmax=softmax)


def fp8_pairs(region: ForwardRegion, width: int) -> Pairs | None:
    """For an accumulation that takes `width` features at a time, of an FP8 tensor."""
    accumulation, softmax, d = region.accumulation, region.softmax, region.accumulation.feature
    is_bounded = softmax is not None and softmax.only_drops(accumulation.weight)
    if accumulation.weight_type not in (DataType.HALF, *FP8, *[DataType.BFLOAT16] * is_bounded):
        return None
    if softmax and softmax.is_coarse:
        return None

    load, conditions = _unwrapped(simplify(accumulation.operand))
    if not isinstance(load, Load) or not _has_pairs(load, d):
        return None
    if any(d in each.axes for each in conditions):
        return None
    if d.size % width:
        conditions.append(d < d.size // 2)
    operand: Value = PairLoad(load.buffer, load.indices, load.mask)
    for condition in conditions:
        operand = where(condition, operand, 0)
    return Pairs(operand, load.dtype)


def _unwrapped(operand: Value) -> tuple[Value, list[Value]]:
    """What lies under casts that hold every FP8 number, and the conditions that keep it."""
    conditions = []
    while True:
        match operand:
            case Pointwise(op=Op.CAST, args=(inner,)) if operand.dtype in (FLOAT, *SIXTEEN_BIT):
                operand = inner
            case Pointwise(op=Op.SELECT, args=(condition, inner, zero)) if is_constant(zero, 0):
                operand = inner
                conditions.append(condition)
            case _:
                return operand, conditions


def _has_pairs(load: Load, d: Axis) -> bool:
    """Whether it reads FP8 features from contiguous rows, each at an even address."""
    buffer, (*row, feature) = load.buffer, load.indices
    if buffer.dtype not in FP8 or buffer.is_ragged or feature is not d or buffer.strides[-1] != 1:
        return False
    steps = zip(row, buffer.strides[:-1], strict=True)
    strides = [stride for index, stride in steps if not is_constant(index, 0)]
    is_even = all(number % 2 == 0 for number in (d.size, buffer.alignment, *strides))
    return is_even and not any(d in each.axes for each in (*row, load.mask))
