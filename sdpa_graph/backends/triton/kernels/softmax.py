"""The online softmax of both families.

Plain scores are a product times one factor. Their maximum is taken before that factor, which then
rides on the exponential's FMA. Any other score has its row max subtracted first.
"""

import triton
import triton.language as tl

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
def _exponent(row_max: tl.tensor, factor: tl.tensor, K: tl.constexpr) -> tl.tuple:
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
def start(zeros: tl.tensor) -> tl.tuple:
    """(row_max, shift, total) of rows that have seen no key."""
    return zeros + float("-inf"), zeros + float("-inf"), zeros


@triton.jit
def rise(rows: tl.tuple, tile_max: tl.tensor, factor: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Takes in a tile's maxima. Returns the new state, and the old sums' decay."""
    row_max, shift, total = rows
    row_max = tl.maximum(row_max, tile_max)
    if K.has_plain_scores:
        _slope, new_shift = _exponent(row_max, factor, K)
        return (row_max, new_shift, total), tl.exp2(shift - or_zero(new_shift))
    else:
        return (row_max, row_max, total), tl.exp2((shift - or_zero(row_max)) * LOG2_E)


@triton.jit
def exponentials(
    row_max: tl.tensor, scores: tl.tensor, factor: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    if K.has_plain_scores:
        slope, shift = _exponent(row_max, factor, K)
        return tl.exp2(tl.fma(scores, slope[:, None], -or_zero(shift)[:, None]))
    else:
        return tl.exp2(tl.fma(scores - or_zero(row_max)[:, None], LOG2_E, 1.0 * K.headroom_bits))


@triton.jit
def advance(rows: tl.tuple, scores: tl.tensor, factor: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Takes in a tile. Returns the new state, the tile's exponentials, and the old sums' decay."""
    if K.has_softmax:
        rows, decay = rise(rows, tl.max(scores, 1), factor, K)
        e = exponentials(rows[0], scores, factor, K)
        return (rows[0], rows[1], tl.fma(rows[2], decay, tl.sum(e, 1))), e, decay
    else:
        return rows, scores, rows[2] + 1.0


@triton.jit
def finish(rows: tl.tuple, factor: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """(row_max, total, unit). Times `unit`, the largest score's weight is 1."""
    row_max, _, total = rows
    if K.has_plain_scores:
        slope, shift = _exponent(or_zero(row_max), factor, K)
        return row_max * factor, total, tl.exp2(-tl.fma(or_zero(row_max), slope, -shift))
    else:
        return row_max, total, tl.where(row_max == row_max, 0.5**K.headroom_bits, row_max)


@triton.jit
def moderate_exponent(row_max: tl.tensor, factor: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """(slope, offset) of exp2(score * slope + offset), or a NaN offset if FMAs would spoil it."""
    slope = factor * LOG2_E
    offset = -tl.fma(row_max, slope, -1.0 * K.headroom_bits)
    return slope, tl.where(tl.abs(offset) < MODERATE_EXPONENT, offset, float("nan"))
