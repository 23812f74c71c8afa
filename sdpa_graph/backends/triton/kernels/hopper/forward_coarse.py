"""The Hopper forward loop for coarse e4m3 weights: 64 queries against one tile of keys at a time.

Nothing is exponentiated, so a plain score takes a conversion, an FMA and half each of a maximum and
a rounding. Each tile is summed apart, and joins the sums in fp32 under its own share.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from sdpa_graph.backends.triton.kernels import coarse_softmax, softmax
from sdpa_graph.backends.triton.kernels.gluon import coarse_weights, ping_pong
from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    accumulator_layout,
    beside,
    column,
    packed,
    unpacked,
)
from sdpa_graph.backends.triton.kernels.gluon.magnitudes import row_max_or_nan
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, acquired, release
from sdpa_graph.backends.triton.kernels.gluon.votes import any_in_warp_above
from sdpa_graph.backends.triton.kernels.hopper.forward_producer import Shared
from sdpa_graph.backends.triton.kernels.hopper.forward_products import (
    begin_products,
    finished_products,
    release_products,
    release_rows,
    with_bias,
)
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import (
    Descent,
    Own,
    _thread_sums,
    first_stats,
    row_maxima,
    score,
    tile_indices,
    weigh,
)
from sdpa_graph.backends.triton.kernels.lib import COARSE_BIAS, EIGHTHS
from sdpa_graph.backends.triton.kernels.state import Args, Parts, RowStats, Uniforms
from sdpa_graph.nodes.specs.hopper import ForwardSpec

# The bits of a peak's own weight, 256.
PEAK_BITS = gl.constexpr(120.0)
# An integer product stands for -inf. Times no less than this factor, its weight is zero.
MASKED, LEAST_FACTOR = gl.constexpr(-(2**31)), gl.constexpr(2.0**-26)


class Exponents(NamedTuple):
    """A tile's weights have the bits `scores * slope + offset`."""

    scores: gl.tensor
    slope: gl.tensor
    offset: gl.tensor
    tile_max: gl.tensor
    peak: gl.tensor


@gluon.jit
def _as_written(scores: gl.tensor) -> Exponents:
    """The peak is subtracted first, so that a score of any size leaves no residue."""
    tile_max = row_max_or_nan(scores)
    peak = coarse_softmax.peak_of(tile_max)
    zeros = gl.zeros_like(peak)
    below = scores - softmax.or_zero(peak)[:, None]
    return Exponents(below, zeros + EIGHTHS, zeros + (PEAK_BITS + COARSE_BIAS), tile_max, peak)


@gluon.jit
def _exponents(
    args: Args,
    own: Own,
    u: Uniforms,
    s: gl.tensor,
    factor: gl.tensor,
    tile: gl.tensor,
    is_edge: gl.tensor,
    K: "ForwardSpec",
) -> Exponents:
    if K.loop.softmax.coarse.score_factor is not None:
        if is_edge:
            i, j = tile_indices(own, tile, s, True)
            s = gl.where(K.loop.softmax.coarse.mask(args, u, own.b, own.h, i, j), s, MASKED)
        largest = row_maxima(s).to(gl.float32)
        tile_max = gl.where(largest == MASKED, float("-inf"), largest * factor)
        size = gl.abs(softmax.or_zero(tile_max))
        doubt = gl.where(factor >= gl.where(is_edge, LEAST_FACTOR, 0.0), size, float("nan"))
        if any_in_warp_above(doubt, coarse_softmax.MAX_WHOLE_SHIFT - 1):
            found = _as_written(score(args, own, u, s.to(gl.float32), tile, True, K))
        else:
            peak = coarse_softmax.whole_binades(tile_max)
            offset = gl.fma(softmax.or_zero(peak), -EIGHTHS, PEAK_BITS + COARSE_BIAS)
            found = Exponents(s.to(gl.float32), factor * EIGHTHS, offset, tile_max, peak)
    else:
        if is_edge:
            scores = score(args, own, u, s.to(gl.float32), tile, True, K)
        else:
            scores = score(args, own, u, s.to(gl.float32), tile, False, K)
        found = _as_written(scores)
    return found


@gluon.jit
def _factor(args: Args, own: Own, key: gl.tensor, like: gl.tensor, K: "ForwardSpec") -> gl.tensor:
    if K.loop.softmax.coarse.score_factor is not None:
        i = column(own.first, accumulator_layout(K.keys, K.loop.weight_type))
        factor = K.loop.softmax.coarse.score_factor(args, own.u, own.b, own.h, i, key)
        return gl.sum(gl.zeros_like(like)[:, None] + factor, 1)
    else:
        return like


@gluon.jit
def attend(
    args: Args,
    shared: Shared,
    own: Own,
    places: Descent,
    first_count: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "ForwardSpec",
) -> tuple[RowStats, Parts, gl.tensor]:
    """Gives the sums, and the new count."""
    TYPE: gl.constexpr = K.loop.weight_type
    RESULT: gl.constexpr = accumulator_layout(K.width, TYPE)
    start, low, high, top = places
    stats, sums = first_stats(zero_tile(K.keys, TYPE)), zero_sums(K.parts, K.width, TYPE)
    row_max, shift, total, count = stats.max, stats.shift, stats.sum, first_count
    if K.x_sum:
        ones = gl.allocate_shared_memory(TYPE, [8, K.keys], gl.NVMMASharedLayout(128, 8))
        ones.store(gl.full([8, K.keys], 1.0, gl.float32, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])).to(TYPE))
        fence_async_shared()
    if K.defers_accumulation:
        acquire(shared.operand, count)
        words = gl.zeros_like(packed(coarse_weights.from_eighths(zero_tile(K.keys, TYPE), RESULT)))
        owed, owed_total = gl.zeros_like(shift), gl.zeros_like(shift)
    for place in range(top, start - 1, -1):
        tile = K.loop.tile(args, own.b, own.h, own.first, place)
        if K.x_turn == 1:
            ping_pong.wait(CONSUMER)
        tokens = begin_products(own, shared, count, K)
        if K.defers_accumulation:
            before = acquired(shared.operand, gl.maximum(count - 1, first_count), 0)
            accumulating = begin_accumulation(unpacked(words, TYPE), before, sums, False)
            if K.x_sum:
                accumulating = accumulating + begin_accumulation(unpacked(words, TYPE, 8), (ones,), (zero_tile(8, TYPE),), False)
        if K.x_turn == 1:
            ping_pong.signal_next(CONSUMER, K.roles.consumers)
        factor = _factor(args, own, tile * K.keys, shift, K)
        operand_factor = K.loop.softmax.coarse.operand_factor(args, own.u, own.b, own.h, tile * K.keys)
        u = with_bias(own, shared, count, CONSUMER, K)
        s = finished_products(tokens, (1 + K.x_sum) if K.defers_accumulation else 0, K)[0]
        if not K.defers_accumulation:
            release_products(shared, count, K)
        if K.x_turn == 2:
            ping_pong.wait(CONSUMER)
        found = _exponents(args, own, u, s, factor, tile, (place < low) | (place >= high), K)
        row_max = gl.maximum(row_max, found.tile_max)
        operand = acquire(shared.operand, count)
        if K.defers_accumulation:
            done = finished(accumulating)
            sums = (gl.fma(done[0], beside(owed, sums[0]), sums[0]),)
            if K.x_sum:
                total = gl.fma(gl.convert_layout(_thread_sums(done[1]), total.type.layout, assert_trivial=True), beside(owed_total, total), total)
            release_products(shared, count, K)
            release(shared.operand, count - 1, place < top)
        if any_in_warp_above(found.peak - shift, coarse_softmax.SLACK):
            shift, decay = coarse_softmax.rise(shift, found.peak)
            sums, total = [x * beside(decay, x) for x in sums], total * beside(decay, total)
        share = coarse_softmax.share_of(found.peak, shift)
        eighths = gl.fma(found.scores, found.slope[:, None], found.offset[:, None])
        kept = weigh(args, own, u, (eighths,), eighths, tile, True, K)
        weights = coarse_weights.from_eighths(kept, RESULT)
        if not K.x_sum:
            every = coarse_weights.from_eighths(eighths, RESULT)
            tile_total = coarse_weights.thread_sums(every, total)
            total = gl.fma(tile_total, beside(share, total), total)
        if K.defers_accumulation:
            words, owed, owed_total = packed(weights), share * operand_factor, share * 0.125
            if K.x_turn == 2:
                ping_pong.signal_next(CONSUMER, K.roles.consumers)
        else:
            parts: Parts = ()
            for n in gl.static_range(K.parts):
                accumulating = begin_accumulation(weights, (operand[n],), (sums[n],), False)
                if K.x_sum and n == 0:
                    accumulating = accumulating + begin_accumulation(unpacked(packed(weights), TYPE, 8), (ones,), (zero_tile(8, TYPE),), False)
                if n == 0 and K.x_turn == 2:
                    ping_pong.signal_next(CONSUMER, K.roles.consumers)
                done = finished(accumulating)
                parts = parts + (gl.fma(done[0], beside(share * operand_factor, sums[n]), sums[n]),)
                if K.x_sum and n == 0:
                    total = gl.fma(gl.convert_layout(_thread_sums(done[1]), total.type.layout, assert_trivial=True), beside(share * 0.125, total), total)
            sums = parts
            release(shared.operand, count)
        count += 1

    release_rows(shared, own.rows_count, False, K)
    if K.defers_accumulation:
        last = acquired(shared.operand, count - 1, 0)
        accumulating = begin_accumulation(unpacked(words, TYPE), last, sums, False)
        if K.x_sum:
            accumulating = accumulating + begin_accumulation(unpacked(words, TYPE, 8), (ones,), (zero_tile(8, TYPE),), False)
        done = finished(accumulating)
        sums = (gl.fma(done[0], beside(owed, sums[0]), sums[0]),)
        if K.x_sum:
            total = gl.fma(gl.convert_layout(_thread_sums(done[1]), total.type.layout, assert_trivial=True), beside(owed_total, total), total)
        release(shared.operand, count - 1)
    return RowStats(row_max, shift, total, stats.weight_max), sums, count
