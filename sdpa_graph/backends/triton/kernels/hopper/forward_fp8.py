"""The Hopper forward loop in FP8: a warpgroup's 64 queries against one tile of keys at a time.

The matmuls take half as long as in 16 bits, so the softmax sets the pace. Warpgroups take turns at
its exponentials, and edges share the interior's loop, which then stays in the instruction cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import beside, unpacked
from sdpa_graph.backends.triton.kernels.gluon.ping_pong import await_turn, pass_turn
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, acquired, release
from sdpa_graph.backends.triton.kernels.hopper.forward_products import (
    begin_products,
    release_products,
    release_rows,
    with_bias,
)
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import (
    exponentiate,
    first_rows,
    rise,
    rounded,
    score,
    weigh,
)


@gluon.jit
def _begin_accumulation(
    weights: gl.tensor, operand: gl.shared_memory_descriptor, sums: gl.tensor, K: gl.constexpr
) -> gl.tuple:
    """Apart from `sums`, because FP8 wgmma keeps only about 14 bits of a running sum."""
    return begin_accumulation(unpacked(weights, K.weight_type), (operand,), (sums,), False)


@gluon.jit
def _end_accumulation(tokens: gl.tuple, sums: gl.tensor, decay: gl.tensor) -> gl.tensor:
    return gl.fma(sums, beside(decay, sums), finished(tokens)[0])


@gluon.jit
def _accumulate_now(
    operand: gl.tuple,
    weights: gl.tensor,
    sums: gl.tuple,
    decay: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """One part at a time, in the registers that the scores have left."""
    parts = ()
    for n in gl.static_range(K.parts):
        tokens = _begin_accumulation(weights, operand[n], sums[n], K)
        if n == 0:
            pass_turn(GROUP, K)  # any sooner, and ptxas would move it above the exponentials
        parts = parts + (_end_accumulation(tokens, sums[n], decay),)  # type: ignore[assignment]
    return parts


@gluon.jit
def attend(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    places: gl.tuple,
    first_count: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """Places go down. Returns (rows, sums, count).

    With `defers_accumulation`, a tile's weights are accumulated while the next one's maxima are
    found. The first step then accumulations zeros.
    """
    start, low, high, top = places
    nothing, count = zero_tile(K.keys, K.weight_type), first_count
    rows, sums = first_rows(nothing), zero_sums(K.parts, K.width, K.weight_type)
    # Not rounded zeros: ptxas miscompiles a conversion to FP8 whose result is used twice.
    weights, decay = gl.zeros_like(rounded(nothing, K)), gl.zeros_like(rows[0])
    if K.defers_accumulation:
        acquire(shared.operand, count)
    for place in range(top, start - 1, -1):
        tile = K.tile(args, own.b, own.h, own.first, place)
        is_edge = (place < low) | (place >= high)
        tokens = begin_products(own, shared, count, K)
        if K.defers_accumulation:
            before = acquired(shared.operand, gl.maximum(count - 1, first_count), 0)[0]
            accumulating = _begin_accumulation(weights, before, sums[0], K)
        u = with_bias(own, shared, count, GROUP, K)
        products = finished(tokens, 1 if K.defers_accumulation else 0)
        if is_edge:
            scores = score(args, own, u, products[0], tile, True, K)
        else:
            scores = score(args, own, u, products[0], tile, False, K)
        if not K.defers_accumulation:
            release_products(shared, count, K)
        rows, next_decay = rise(own, rows, scores, K)
        # This wait ends the basic block, or ptxas would hoist the next ones over the maxima.
        operand = acquire(shared.operand, count)

        await_turn(GROUP)
        if K.defers_accumulation:
            sums = (_end_accumulation(accumulating, sums[0], decay),)
            release_products(shared, count, K)
            release(shared.operand, count - 1, place < top)
        decay = next_decay
        rows, e = exponentiate(own, rows, scores, decay, K)
        if K.has_softmax or is_edge:
            rows, unrounded = weigh(args, own, u, (rows, e, decay), products, tile, True, K)
        else:
            rows, unrounded = weigh(args, own, u, (rows, e, decay), products, tile, False, K)
        weights = rounded(unrounded, K)
        if K.defers_accumulation:
            pass_turn(GROUP, K)
        else:
            sums = _accumulate_now(operand, weights, sums, decay, GROUP, K)
            release(shared.operand, count)
        count += 1

    release_rows(shared, own.rows_count, False, K)
    if K.defers_accumulation:
        last = acquired(shared.operand, count - 1, 0)[0]
        sums = (_end_accumulation(_begin_accumulation(weights, last, sums[0], K), sums[0], decay),)
        release(shared.operand, count - 1)
    return rows, sums, count
