"""The Hopper forward loop in 16 bits: a consumer's 64 queries against one tile of keys at a time.

A step starts its tile's products and the accumulation of the weights before. Consumers ping-pong at
that, so that one has the tensor cores while another has its softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon import ping_pong
from sdpa_graph.backends.triton.kernels.gluon.layouts import beside, opaque, unpacked
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, release
from sdpa_graph.backends.triton.kernels.gluon.votes import any_above
from sdpa_graph.backends.triton.kernels.hopper.forward_producer import Shared
from sdpa_graph.backends.triton.kernels.hopper.forward_products import (
    begin_products,
    release_products,
    release_rows,
    with_bias,
)
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import (
    SLACK,
    Descent,
    Own,
    exponentiate,
    exponentiate_again,
    exponentiate_lazily,
    first_stats,
    rise,
    rounded,
    score,
    weigh,
    with_sums,
    with_weights,
)
from sdpa_graph.backends.triton.kernels.state import Args, Parts, RowStats
from sdpa_graph.nodes.specs.hopper import ForwardSpec


class Pipeline(NamedTuple):
    """After `count` tiles. The last one's weights have yet to join the sums."""

    stats: RowStats
    weights: gl.tensor
    sums: Parts
    count: gl.tensor


@gluon.jit
def _begin_accumulation(state: Pipeline, shared: Shared, K: "ForwardSpec") -> Parts:
    operand = acquire(shared.operand, state.count - 1)
    return begin_accumulation(unpacked(state.weights, K.loop.weight_type), operand, state.sums)


@gluon.jit
def _end_accumulation(tokens: Parts, state: Pipeline, shared: Shared) -> Parts:
    sums = finished(tokens)
    release(shared.operand, state.count - 1)
    return sums


@gluon.jit
def _decayed(sums: Parts, decay: gl.tensor, K: "ForwardSpec") -> Parts:
    if K.loop.softmax is not None:
        return [part * beside(decay, part) for part in sums]
    else:
        return sums


@gluon.jit
def _take_edge(
    args: Args,
    shared: Shared,
    own: Own,
    state: Pipeline,
    tile: gl.tensor,
    has_weights: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "ForwardSpec",
) -> Pipeline:
    """The softmax waits for all the matmuls, since this may be the first step."""
    count, sums = state.count, state.sums
    ping_pong.wait(CONSUMER)
    tokens = begin_products(own, shared, count, K)
    ping_pong.signal_next(CONSUMER, K.roles.consumers)
    if has_weights:
        sums = _end_accumulation(_begin_accumulation(state, shared, K), state, shared)
    u = with_bias(own, shared, count, CONSUMER, K)
    products = finished(tokens)
    release_products(shared, count, K)
    scores = score(args, own, u, products[0], tile, True, K)
    stats, decay = rise(own, state.stats, scores, K)
    stats, e = exponentiate(own, stats, scores, decay, K)
    sums = _decayed(sums, decay, K)
    weights = weigh(args, own, u, products, e, tile, True, K)
    return Pipeline(with_weights(stats, weights, decay, K), rounded(weights, K), sums, count + 1)


@gluon.jit
def _take_interior(
    args: Args,
    shared: Shared,
    own: Own,
    state: Pipeline,
    tile: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "ForwardSpec",
) -> Pipeline:
    """The softmax begins while the last weights are accumulated."""
    stats, count = state.stats, state.count
    ping_pong.wait(CONSUMER)
    product_tokens = begin_products(own, shared, count, K)
    accumulation_tokens = _begin_accumulation(state, shared, K)
    ping_pong.signal_next(CONSUMER, K.roles.consumers)
    u = with_bias(own, shared, count, CONSUMER, K)
    products = finished(product_tokens, K.parts)

    if K.lazy_exponentials is not None:
        e, tile_sums = exponentiate_lazily(args, own, u, stats, products[0], tile, K)
        has_risen = any_above(tile_sums, SLACK, CONSUMER)
        sums = _end_accumulation(accumulation_tokens, state, shared)
        decay = gl.zeros_like(stats.max) + 1.0
        if has_risen:
            s = finished(begin_products(own, shared, count, K))[0]
            # Fetched anew, or LLVM would keep what the two tries share, and spill it.
            same_u, same_tile = with_bias(own, shared, count, CONSUMER, K), opaque(tile)
            stats, e, decay = exponentiate_again(
                args, own, same_u, stats, s, same_tile, tile_sums, K
            )
            sums = _decayed(sums, decay, K)
        else:
            stats = with_sums(stats, stats.sum + tile_sums)
        release_products(shared, count, K)
    else:
        scores = score(args, own, u, products[0], tile, False, K)
        stats, decay = rise(own, stats, scores, K)
        if K.loop.softmax is not None:
            # Already there. It ends the basic block, or ptxas hoists the next wait over the maxima.
            acquire(shared.operand, count - 1)
        sums = _end_accumulation(accumulation_tokens, state, shared)
        release_products(shared, count, K)
        stats, e = exponentiate(own, stats, scores, decay, K)
        sums = _decayed(sums, decay, K)
    weights = weigh(args, own, u, products, e, tile, False, K)
    return Pipeline(with_weights(stats, weights, decay, K), rounded(weights, K), sums, count + 1)


@gluon.jit
def attend(
    args: Args,
    shared: Shared,
    own: Own,
    places: Descent,
    count: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "ForwardSpec",
) -> tuple[RowStats, Parts, gl.tensor]:
    """Upper edge, interior, lower edge. Gives the sums, and the new count."""
    start, low, high, top = places
    nothing = zero_tile(K.keys, K.loop.weight_type)
    sums = zero_sums(K.parts, K.width, K.loop.weight_type)
    state = Pipeline(first_stats(nothing), rounded(nothing, K), sums, count)
    for side in range(2 if K.has_lower_edge else 1):  # two rounds keep one copy of each loop
        upper, lower = gl.where(side == 0, top + 1, low), gl.where(side == 0, high, start)
        for place in range(upper - 1, lower - 1, -1):
            tile = K.loop.tile(args, own.b, own.h, own.first, place)
            state = _take_edge(args, shared, own, state, tile, place < top, CONSUMER, K)
        for place in range(gl.where(side == 0, high, low) - 1, low - 1, -1):
            tile = K.loop.tile(args, own.b, own.h, own.first, place)
            state = _take_interior(args, shared, own, state, tile, CONSUMER, K)
    release_rows(shared, own.rows_count, False, K)
    sums = _end_accumulation(_begin_accumulation(state, shared, K), state, shared)
    return state.stats, sums, state.count
