"""The Hopper forward loop in FP8: a consumer's 64 queries against one tile of keys at a time.

The matmuls take half as long as in 16 bits, so the softmax sets the pace. Consumers ping-pong at
its exponentials, and edges share the interior's loop, which then stays in the instruction cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon import ping_pong
from sdpa_graph.backends.triton.kernels.gluon.layouts import beside, unpacked
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, acquired, release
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
    exponentiate,
    first_stats,
    rise,
    rounded,
    score,
    weigh,
    with_weights,
)
from sdpa_graph.backends.triton.kernels.state import Args, Parts, RowStats
from sdpa_graph.nodes.specs.hopper import ForwardSpec


@gluon.jit
def _begin_accumulation(
    weights: gl.tensor, operand: gl.shared_memory_descriptor, sums: gl.tensor, K: "ForwardSpec"
) -> Parts:
    """Apart from `sums`, because FP8 wgmma keeps only about 14 bits of a running sum."""
    return begin_accumulation(unpacked(weights, K.loop.weight_type), (operand,), (sums,), False)


@gluon.jit
def _end_accumulation(tokens: Parts, sums: gl.tensor, decay: gl.tensor) -> gl.tensor:
    return gl.fma(sums, beside(decay, sums), finished(tokens)[0])


@gluon.jit
def _accumulate_now(
    operand: Parts,
    weights: gl.tensor,
    sums: Parts,
    decay: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "ForwardSpec",
) -> Parts:
    """One part at a time, in the registers that the scores have left."""
    parts: Parts = ()
    for n in gl.static_range(K.parts):
        tokens = _begin_accumulation(weights, operand[n], sums[n], K)
        if n == 0:  # any sooner, and ptxas would move it above the exponentials
            ping_pong.signal_next(CONSUMER, K.roles.consumers)
        parts = parts + (_end_accumulation(tokens, sums[n], decay),)
    return parts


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
    """Gives the sums, and the new count.

    With `defers_accumulation`, a tile's weights are accumulated while the next one's maxima are
    found. The first step then adds zeros.
    """
    start, low, high, top = places
    nothing, count = zero_tile(K.keys, K.loop.weight_type), first_count
    stats, sums = first_stats(nothing), zero_sums(K.parts, K.width, K.loop.weight_type)
    # Not rounded zeros: ptxas miscompiles a conversion to FP8 whose result is used twice.
    weights, decay = gl.zeros_like(rounded(nothing, K)), gl.zeros_like(stats.max)
    if K.defers_accumulation:
        acquire(shared.operand, count)
    for place in range(top, start - 1, -1):
        tile = K.loop.tile(args, own.b, own.h, own.first, place)
        is_edge = (place < low) | (place >= high)
        tokens = begin_products(own, shared, count, K)
        if K.defers_accumulation:
            before = acquired(shared.operand, gl.maximum(count - 1, first_count), 0)[0]
            accumulating = _begin_accumulation(weights, before, sums[0], K)
        u = with_bias(own, shared, count, CONSUMER, K)
        exact = finished_products(tokens, 1 if K.defers_accumulation else 0, K)
        products = [x.to(gl.float32) for x in exact]
        if is_edge:
            scores = score(args, own, u, products[0], tile, True, K)
        else:
            scores = score(args, own, u, products[0], tile, False, K)
        if not K.defers_accumulation:
            release_products(shared, count, K)
        stats, next_decay = rise(own, stats, scores, K)
        # This wait ends the basic block, or ptxas would hoist the next ones over the maxima.
        operand = acquire(shared.operand, count)

        ping_pong.wait(CONSUMER)
        if K.defers_accumulation:
            sums = (_end_accumulation(accumulating, sums[0], decay),)
            release_products(shared, count, K)
            release(shared.operand, count - 1, place < top)
        decay = next_decay
        stats, e = exponentiate(own, stats, scores, decay, K)
        if K.loop.softmax is not None or is_edge:
            unrounded = weigh(args, own, u, products, e, tile, True, K)
        else:
            unrounded = weigh(args, own, u, products, e, tile, False, K)
        stats, weights = with_weights(stats, unrounded, decay, K), rounded(unrounded, K)
        if K.defers_accumulation:
            ping_pong.signal_next(CONSUMER, K.roles.consumers)
        else:
            sums = _accumulate_now(operand, weights, sums, decay, CONSUMER, K)
            release(shared.operand, count)
        count += 1

    release_rows(shared, own.rows_count, False, K)
    if K.defers_accumulation:
        last = acquired(shared.operand, count - 1, 0)[0]
        sums = (_end_accumulation(_begin_accumulation(weights, last, sums[0], K), sums[0], decay),)
        release(shared.operand, count - 1)
    return stats, sums, count
