"""The online softmax of both families.

Plain scores are a product times one factor. Their maximum is taken before that factor, which then
rides on the exponential's FMA. Any other score has its row max subtracted first.
"""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.state import Args, RowStats
from sdpa_graph.nodes.specs.loops import SoftmaxSpec

LOG2_E = tl.constexpr(1.4426950408889634)
# From here on, a rounded `row_max * slope` could be out by more than a half.
HUGE_EXPONENT = tl.constexpr(2.0**23)
MODERATE_EXPONENT = tl.constexpr(2.0**12)


@triton.jit
def positive(factor: tl.tensor) -> tl.tensor:
    """A negative factor would swap maximum and minimum, so its sign, or its zero, moves into Q."""
    return tl.where(factor == 0.0, 1.0, tl.abs(factor))


@triton.jit
def signed(q: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Q for a factor that is not positive."""
    return (q.to(tl.float32) * tl.where(factor < 0.0, -1.0, 0.0)).to(q.dtype)


@triton.jit
def _exponent(
    row_max: tl.tensor, factor: tl.tensor, K: "SoftmaxSpec"
) -> tuple[tl.tensor, tl.tensor]:
    """(slope, shift) of each row's exp2(score * slope - shift).

    For a huge row max, the FMA's residue would overflow the exponential. Scores that large are
    already rounded by a unit of the exponent, so the slope may become a power of two, which is
    exact.
    """
    slope = factor * LOG2_E
    exact_slope = ((slope.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(
        tl.float32, bitcast=True
    )
    shift = tl.fma(row_max, slope, -1.0 * K.headroom_bits)
    is_huge = tl.abs(shift) >= HUGE_EXPONENT
    return tl.where(is_huge, exact_slope, slope), tl.where(is_huge, row_max * exact_slope, shift)


@triton.jit
def or_zero(x: tl.tensor) -> tl.tensor:
    return tl.where(x == float("-inf"), 0.0, x)


@triton.jit
def factor_of(args: Args, b: tl.tensor, h: tl.tensor, K: "SoftmaxSpec | None") -> tl.tensor:
    return tl.cast(1.0 if K is None else K.factor(args, b, h), tl.float32)


@triton.jit
def start(zeros: tl.tensor, zero_sums: tl.tensor) -> RowStats:
    """Of rows that have seen no key."""
    return RowStats(zeros + float("-inf"), zeros + float("-inf"), zero_sums, zero_sums)


@triton.jit
def rise(
    stats: RowStats, tile_max: tl.tensor, factor: tl.tensor, K: "SoftmaxSpec"
) -> tuple[RowStats, tl.tensor]:
    """Takes in a tile's maxima. Also gives the decay that the sums have yet to be scaled by."""
    row_max = tl.maximum(stats.max, tile_max)
    if K.has_plain_scores:
        _slope, shift = _exponent(row_max, factor, K)
        decay = tl.exp2(stats.shift - or_zero(shift))
    else:
        shift, decay = row_max, tl.exp2((stats.shift - or_zero(row_max)) * LOG2_E)
    return RowStats(row_max, shift, stats.sum, stats.weight_max), decay


@triton.jit
def exponentials(
    row_max: tl.tensor, scores: tl.tensor, factor: tl.tensor, K: "SoftmaxSpec"
) -> tl.tensor:
    if K.has_plain_scores:
        slope, shift = _exponent(row_max, factor, K)
        return tl.exp2(tl.fma(scores, slope[:, None], -or_zero(shift)[:, None]))
    else:
        return tl.exp2(tl.fma(scores - or_zero(row_max)[:, None], LOG2_E, 1.0 * K.headroom_bits))


@triton.jit
def finish(
    stats: RowStats, factor: tl.tensor, K: "SoftmaxSpec | None"
) -> tuple[tl.tensor, tl.tensor]:
    """(row max, unit). Times `unit`, the largest score's weight is 1."""
    row_max = stats.max
    if K is None:
        return row_max, row_max
    elif K.coarse is not None:
        return row_max, tl.exp2(
            (or_zero(stats.shift) - or_zero(row_max)) * LOG2_E - K.headroom_bits
        )
    elif K.has_plain_scores:
        slope, shift = _exponent(or_zero(row_max), factor, K)
        return row_max * factor, tl.exp2(-tl.fma(or_zero(row_max), slope, -shift))
    else:
        return row_max, tl.where(row_max == row_max, 0.5**K.headroom_bits, row_max)


@triton.jit
def moderate_exponent(
    row_max: tl.tensor, factor: tl.tensor, K: "SoftmaxSpec"
) -> tuple[tl.tensor, tl.tensor]:
    """(slope, offset) of exp2(score * slope + offset), or a NaN offset if FMAs would spoil it."""
    slope = factor * LOG2_E
    offset = -tl.fma(row_max, slope, -1.0 * K.headroom_bits)
    return slope, tl.where(tl.abs(offset) < MODERATE_EXPONENT, offset, float("nan"))
