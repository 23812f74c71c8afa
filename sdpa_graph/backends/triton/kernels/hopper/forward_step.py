"""The Hopper forward loop: a warpgroup's 64 queries against 128 keys at a time.

It is a pipeline. A tile's maxima are found while the previous tile's weights meet V. Its state is
(softmax rows, those weights, the decay of the sums before them, the sums, the count of tiles).
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.hopper.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    as_operand,
    beside,
    by_thread,
    column,
    for_masking,
    packed,
    row,
    unpacked,
)
from sdpa_graph.backends.triton.kernels.hopper.rings import acquire, release

KEYS = gl.constexpr(128)


class Own(NamedTuple):
    """A warpgroup's queries start at `first`, and those of its program at `origin`."""

    u: gl.tuple
    b: gl.tensor
    h: gl.tensor
    origin: gl.tensor
    first: gl.tensor
    q: gl.tensor
    factor: gl.tensor


@gluon.jit
def begin_scores(q: gl.tensor, shared: gl.tuple, count: gl.tensor) -> gl.base_value:
    k = acquire(shared.k, count)
    unused = gl.zeros([WARPGROUP_ROWS, KEYS], gl.float32, accumulator_layout(KEYS, q.dtype))
    return warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _begin_drain(
    weights: gl.tensor, acc: gl.tensor, shared: gl.tuple, count: gl.tensor
) -> gl.base_value:
    v = acquire(shared.v, count)
    if v.dtype.is_fp8():
        left, unused = unpacked(weights, v), gl.zeros_like(acc)
        return warpgroup_mma(left, v.permute((1, 0)), unused, use_acc=False, is_async=True)
    else:
        return warpgroup_mma(weights, v, acc, is_async=True)


@gluon.jit
def _summed(drained: gl.tensor, acc: gl.tensor, decay: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """FP8 wgmma keeps only about 14 bits of a sum, so tiles are summed here, in fp32."""
    if dtype.is_fp8():
        return gl.fma(acc, beside(decay, acc), drained)
    else:
        return drained


@gluon.jit
def _thread_sums(tile: gl.tensor) -> gl.tensor:
    """Each of a row's four threads keeps its own total, so the loop needs no shuffle for it."""
    return gl.sum(gl.sum(by_thread(tile), 3), 1)


@gluon.jit
def _thread_maxima(tile: gl.tensor) -> gl.tensor:
    """Pairs first: one long chain of maxima would stall on every step."""
    return gl.max(gl.max(by_thread(tile), 3), 1)


@gluon.jit
def _score(
    args: gl.tuple,
    own: gl.tuple,
    rows: gl.tuple,
    s: gl.tensor,
    tile: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """The softmax up to the exponentials: (rows, scores, the old sums' decay)."""
    u, b, h, _origin, first, _q, factor = own
    SCORES: gl.constexpr = s.type.layout
    i, j = column(first, SCORES), row(tile * KEYS, KEYS, SCORES)
    scores = K.score(args, u, b, h, i, for_masking(j) if EDGE else j, s, EDGE)
    if K.has_softmax:
        peaks = gl.max(_thread_maxima(scores), 1)
        peaks = gl.convert_layout(peaks, gl.SliceLayout(1, SCORES), assert_trivial=True)
        peak, shift, totals, heaviest = rows
        risen, decay = softmax.rise((peak, shift, totals), peaks, factor, K)
        rows = (risen[0], risen[1], totals, heaviest)
    else:
        decay = gl.zeros_like(rows[0]) + 1.0
    return rows, scores, decay


@gluon.jit
def _weigh(
    args: gl.tuple,
    own: gl.tuple,
    scored: gl.tuple,
    s: gl.tensor,
    tile: gl.tensor,
    acc: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """The rest of it: (rows, weights that can be added to `acc`, decay)."""
    u, b, h, _origin, first, q, factor = own
    rows, e, decay = scored
    peak, shift, totals, heaviest = rows
    if K.has_softmax:
        e = softmax.exponentials(peak, e, factor, K)
        totals = gl.fma(totals, beside(decay, totals), _thread_sums(e))
    SCORES: gl.constexpr = s.type.layout
    RESULT: gl.constexpr = acc.type.layout
    i, j = column(first, SCORES), row(tile * KEYS, KEYS, SCORES)
    weights = K.weight(args, u, b, h, i, for_masking(j) if EDGE else j, s, s, e, EDGE)
    if K.has_heaviest:
        heaviest = gl.maximum(heaviest * beside(decay, heaviest), _thread_maxima(weights))
    return (peak, shift, totals, heaviest), packed(as_operand(weights, q.dtype, RESULT)), decay


@gluon.jit
def start_pipeline(
    args: gl.tuple,
    own: gl.tuple,
    s: gl.tensor,
    place: gl.tensor,
    acc: gl.tensor,
    count: gl.tensor,
    K: gl.constexpr,
) -> gl.tuple:
    """The state after the first tile, whose product is `s`."""
    SCORES: gl.constexpr = s.type.layout
    peak, shift, _ = softmax.start(
        gl.zeros([WARPGROUP_ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    )
    zeros, tile = _thread_sums(gl.zeros_like(s)), K.tile(args, own.b, own.h, own.origin, place)
    scored = _score(args, own, (peak, shift, zeros, zeros), s, tile, True, K)
    rows, weights, decay = _weigh(args, own, scored, s, tile, acc, True, K)
    return rows, weights, decay, acc, count


@gluon.jit
def attend(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """The key tiles at places `stop - 1` down to `start`."""
    q = own.q
    rows, weights, decay, acc, count = state
    for done in range(stop - start):
        tile = K.tile(args, own.b, own.h, own.origin, stop - 1 - done)
        s_token = begin_scores(q, shared, count + 1)
        acc_token = _begin_drain(weights, acc, shared, count)
        s = warpgroup_mma_wait(1, deps=[s_token])
        scored = _score(args, own, rows, s, tile, EDGE, K)
        # Already there. It ends the basic block, or ptxas hoists the next wait over the maxima.
        acquire(shared.v, count)
        drained = warpgroup_mma_wait(0, deps=[acc_token])
        release(shared.k, count + 1)
        release(shared.v, count)
        acc = _summed(drained, acc, decay, q.dtype)
        rows, weights, decay = _weigh(args, own, scored, s, tile, acc, EDGE, K)
        if not q.dtype.is_fp8():
            acc = acc * beside(decay, acc)
        count += 1
    return rows, weights, decay, acc, count


@gluon.jit
def end_pipeline(shared: gl.tuple, own: gl.tuple, state: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """Takes in the last weights. Returns (each row's numbers, the sums, the count)."""
    rows, weights, decay, acc, count = state
    peak, shift, totals, heaviest = rows
    acc_token = _begin_drain(weights, acc, shared, count)
    peak, total, unit = softmax.finish((peak, shift, gl.sum(totals, 1)), own.factor, K)
    acc = _summed(warpgroup_mma_wait(0, deps=[acc_token]), acc, decay, own.q.dtype)
    release(shared.v, count)
    return (peak, total, gl.max(heaviest, 1), unit), acc, count + 1
