"""The Hopper forward loop in 16 bits: a warpgroup's 64 queries against one tile of keys at a time.

A step starts its tile's products and the accumulation of the weights before. Warpgroups take turns
at that, so that one has the tensor cores while another has its softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import beside, opaque, unpacked
from sdpa_graph.backends.triton.kernels.gluon.ping_pong import await_turn, pass_turn
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, release
from sdpa_graph.backends.triton.kernels.gluon.votes import any_above
from sdpa_graph.backends.triton.kernels.hopper.forward_products import (
    begin_products,
    release_products,
    release_rows,
    with_bias,
)
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import (
    SLACK,
    exponentiate,
    exponentiate_again,
    exponentiate_as_before,
    first_rows,
    rise,
    rounded,
    score,
    weigh,
)


class Pipeline(NamedTuple):
    """After `count` tiles. The last one's weights have yet to join the sums."""

    rows: gl.tuple
    weights: gl.tensor
    sums: gl.tuple
    count: gl.tensor


@gluon.jit
def _begin_accumulation(state: gl.tuple, shared: gl.tuple, K: gl.constexpr) -> gl.tuple:
    operand = acquire(shared.operand, state.count - 1)
    return begin_accumulation(unpacked(state.weights, K.weight_type), operand, state.sums)


@gluon.jit
def _end_accumulation(tokens: gl.tuple, state: gl.tuple, shared: gl.tuple) -> gl.tuple:
    sums = finished(tokens)
    release(shared.operand, state.count - 1)
    return sums


@gluon.jit
def _decayed(sums: gl.tuple, decay: gl.tensor, K: gl.constexpr) -> gl.tuple:
    if K.has_softmax:
        return [part * beside(decay, part) for part in sums]
    else:
        return sums


@gluon.jit
def _take_edge(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    tile: gl.tensor,
    has_weights: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> Pipeline:
    """The softmax waits for all the matmuls, since this may be the first step."""
    count, sums = state.count, state.sums
    await_turn(GROUP)
    tokens = begin_products(own, shared, count, K)
    pass_turn(GROUP, K)
    if has_weights:
        sums = _end_accumulation(_begin_accumulation(state, shared, K), state, shared)
    u = with_bias(own, shared, count, GROUP, K)
    products = finished(tokens)
    release_products(shared, count, K)
    scores = score(args, own, u, products[0], tile, True, K)
    rows, decay = rise(own, state.rows, scores, K)
    rows, e = exponentiate(own, rows, scores, decay, K)
    sums = _decayed(sums, decay, K)
    rows, weights = weigh(args, own, u, (rows, e, decay), products, tile, True, K)
    return Pipeline(rows, rounded(weights, K), sums, count + 1)


@gluon.jit
def _take_interior(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    tile: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> Pipeline:
    """The softmax begins while the last weights are accumulated."""
    rows, count = state.rows, state.count
    await_turn(GROUP)
    product_tokens = begin_products(own, shared, count, K)
    accumulation_tokens = _begin_accumulation(state, shared, K)
    pass_turn(GROUP, K)
    u = with_bias(own, shared, count, GROUP, K)
    products = finished(product_tokens, K.parts)

    if K.rescales_lazily:
        e, tile_totals = exponentiate_as_before(args, own, u, rows, products[0], tile, K)
        has_risen = any_above(tile_totals, SLACK, GROUP)
        sums, decay = (
            _end_accumulation(accumulation_tokens, state, shared),
            gl.zeros_like(rows[0]) + 1.0,
        )
        if has_risen:
            s = finished(begin_products(own, shared, count, K))[0]
            # Fetched anew, or LLVM would keep what the two tries share, and spill it.
            same_u, same_tile = with_bias(own, shared, count, GROUP, K), opaque(tile)
            rows, e, decay = exponentiate_again(
                args, own, same_u, rows, s, same_tile, tile_totals, K
            )
            sums = _decayed(sums, decay, K)
        else:
            rows = (rows[0], rows[1], rows[2] + tile_totals, rows[3])
        release_products(shared, count, K)
    else:
        scores = score(args, own, u, products[0], tile, False, K)
        rows, decay = rise(own, rows, scores, K)
        if K.has_softmax:
            # Already there. It ends the basic block, or ptxas hoists the next wait over the maxima.
            acquire(shared.operand, count - 1)
        sums = _end_accumulation(accumulation_tokens, state, shared)
        release_products(shared, count, K)
        rows, e = exponentiate(own, rows, scores, decay, K)
        sums = _decayed(sums, decay, K)
    rows, weights = weigh(args, own, u, (rows, e, decay), products, tile, False, K)
    return Pipeline(rows, rounded(weights, K), sums, count + 1)


@gluon.jit
def attend(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    places: gl.tuple,
    count: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """Places go down: upper edge, interior, lower edge. Returns (rows, sums, count)."""
    start, low, high, top = places
    nothing = zero_tile(K.keys, K.weight_type)
    sums = zero_sums(K.parts, K.width, K.weight_type)
    state = Pipeline(first_rows(nothing), rounded(nothing, K), sums, count)
    for side in range(2 if K.has_lower_edge else 1):  # two rounds keep one copy of each loop
        upper, lower = gl.where(side == 0, top + 1, low), gl.where(side == 0, high, start)
        for place in range(upper - 1, lower - 1, -1):
            tile = K.tile(args, own.b, own.h, own.first, place)
            state = _take_edge(args, shared, own, state, tile, place < top, GROUP, K)
        for place in range(gl.where(side == 0, high, low) - 1, low - 1, -1):
            tile = K.tile(args, own.b, own.h, own.first, place)
            state = _take_interior(args, shared, own, state, tile, GROUP, K)
    release_rows(shared, own.rows_count, False, K)
    return (
        state.rows,
        _end_accumulation(_begin_accumulation(state, shared, K), state, shared),
        state.count,
    )
