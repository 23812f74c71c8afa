"""The Hopper forward loop: a warpgroup's 64 queries against one tile of keys at a time.

A step starts its tile's products and the drain of the weights before. Warpgroups take turns at
that, so that one has the tensor cores while another has its softmax.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.hopper.forward_rows import (
    SLACK,
    exponentiate,
    exponentiate_again,
    exponentiate_as_before,
    first_rows,
    score,
    weigh,
)
from sdpa_graph.backends.triton.kernels.hopper.layouts import (
    accumulator_layout,
    as_operand,
    beside,
    opaque,
    packed,
    unpacked,
)
from sdpa_graph.backends.triton.kernels.hopper.products import (
    begin_drain,
    begin_product,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.hopper.rings import acquire, acquired, release
from sdpa_graph.backends.triton.kernels.hopper.turns import await_turn, pass_turn
from sdpa_graph.backends.triton.kernels.hopper.votes import any_above


class Pipeline(NamedTuple):
    """After `count` tiles. The last one's weights have yet to join the sums, and `decay` is its."""

    rows: gl.tuple
    weights: gl.tensor
    decay: gl.tensor
    sums: gl.tuple
    count: gl.tensor


@gluon.jit
def _left(
    parts: gl.tuple, HELD: gl.constexpr, ring: gl.tuple, count: gl.tensor, zero: gl.tensor
) -> gl.tuple:
    blocks, left = acquired(ring, count, zero), ()
    for n in gl.static_range(len(parts)):
        left = left + (parts[n] if n < HELD else blocks[n],)  # type: ignore[assignment]
    return left


@gluon.jit
def _begin_products(own: gl.tuple, shared: gl.tuple, count: gl.tensor, K: gl.constexpr) -> gl.tuple:
    zero = count >> 30
    s_rows = _left(own.s_rows, K.s_held, shared.s_rows, own.rows_count, zero)
    s_token = begin_product(s_rows, acquire(shared.s_columns, count))
    if K.has_dp:
        dp_rows = _left(own.dp_rows, K.dp_held, shared.dp_rows, own.rows_count, zero)
        return s_token, begin_product(dp_rows, acquire(shared.dp_columns, count))
    else:
        return (s_token,)


@gluon.jit
def _with_bias(
    own: gl.tuple, shared: gl.tuple, count: gl.tensor, GROUP: gl.constexpr, K: gl.constexpr
) -> gl.tuple:
    """The hooks' `u`, which ends with the tile that was copied for them."""
    if K.has_bias:
        SCORES: gl.constexpr = accumulator_layout(K.keys, own.s_rows[0].dtype)
        return own.u + (acquire(shared.bias, count)[GROUP].load(SCORES),)
    else:
        return own.u


@gluon.jit
def _release_products(shared: gl.tuple, count: gl.tensor, K: gl.constexpr) -> None:
    if not K.drains_s_columns:
        release(shared.s_columns, count)
    if K.has_dp:
        release(shared.dp_columns, count)
    if K.has_bias:
        release(shared.bias, count)


@gluon.jit
def _begin_drain(state: gl.tuple, shared: gl.tuple, K: gl.constexpr) -> gl.tuple:
    operand, weights = (
        acquire(shared.operand, state.count - 1),
        unpacked(state.weights, K.weight_type),
    )
    return begin_drain(weights, operand, state.sums, not K.weight_type.is_fp8())


@gluon.jit
def _end_drain(tokens: gl.tuple, state: gl.tuple, shared: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """FP8 wgmma keeps only about 14 bits of a sum, so its tiles are summed here, in fp32."""
    sums = finished(tokens)
    release(shared.operand, state.count - 1)
    if K.weight_type.is_fp8():
        return ((gl.fma(state.sums[0], beside(state.decay, sums[0]), sums[0])),)
    else:
        return sums


@gluon.jit
def _drained(state: gl.tuple, shared: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """The sums with the weights taken in. FP8 has registers for one part of a tile's at a time."""
    if K.weight_type.is_fp8() and K.parts > 1:
        operand, weights = (
            acquire(shared.operand, state.count - 1),
            unpacked(state.weights, K.weight_type),
        )
        sums = ()
        for n in gl.static_range(K.parts):
            own = finished(begin_drain(weights, (operand[n],), (state.sums[n],), False))[0]
            sums = sums + ((gl.fma(state.sums[n], beside(state.decay, own), own)),)  # type: ignore[assignment]
        release(shared.operand, state.count - 1)
        return sums
    else:
        return _end_drain(_begin_drain(state, shared, K), state, shared, K)


@gluon.jit
def _decayed(sums: gl.tuple, decay: gl.tensor, K: gl.constexpr) -> gl.tuple:
    if K.has_softmax and not K.weight_type.is_fp8():
        return [part * beside(decay, part) for part in sums]
    else:
        return sums


@gluon.jit
def _rounded(weights: gl.tensor, K: gl.constexpr) -> gl.tensor:
    return packed(as_operand(weights, K.weight_type, accumulator_layout(K.width, K.weight_type)))


@gluon.jit
def skip(
    shared: gl.tuple, count: gl.tensor, tiles: gl.tensor, GROUP: gl.constexpr, K: gl.constexpr
) -> gl.tensor:
    """Lets tiles go by that only the other warpgroups need."""
    for passing in range(count, count + tiles):
        await_turn(GROUP)
        pass_turn(GROUP, K)
        acquire(shared.s_columns, passing)
        if K.has_dp:
            acquire(shared.dp_columns, passing)
        if K.has_bias:
            acquire(shared.bias, passing)
        _release_products(shared, passing, K)
        acquire(shared.operand, passing)
        release(shared.operand, passing)
    return count + tiles


@gluon.jit
def start_pipeline(count: gl.tensor, K: gl.constexpr) -> Pipeline:
    nothing = zero_tile(K.keys, K.weight_type)
    rows, sums = first_rows(nothing), zero_sums(K.parts, K.width, K.weight_type)
    return Pipeline(rows, _rounded(nothing, K), gl.zeros_like(rows[0]), sums, count)


@gluon.jit
def _advanced(
    args: gl.tuple,
    own: gl.tuple,
    u: gl.tuple,
    exponentiated: gl.tuple,
    products: gl.tuple,
    tile: gl.tensor,
    sums: gl.tuple,
    count: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> Pipeline:
    rows, weights = weigh(args, own, u, exponentiated, products, tile, EDGE, K)
    return Pipeline(rows, _rounded(weights, K), exponentiated[2], sums, count + 1)


@gluon.jit
def take_in_order(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    tile: gl.tensor,
    has_weights: gl.tensor,
    GROUP: gl.constexpr,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """A step in which the softmax waits for all the matmuls. It may be the first."""
    count, sums = state.count, state.sums
    await_turn(GROUP)
    if K.overlaps:
        tokens = _begin_products(own, shared, count, K)
        pass_turn(GROUP, K)
    if has_weights:
        sums = _drained(state, shared, K)
    if not K.overlaps:
        tokens = _begin_products(own, shared, count, K)
        pass_turn(GROUP, K)
    u = _with_bias(own, shared, count, GROUP, K)
    products = finished(tokens)
    _release_products(shared, count, K)
    risen = exponentiate(own, score(args, own, u, state.rows, products[0], tile, EDGE, K), K)
    sums = _decayed(sums, risen[2], K)
    return _advanced(args, own, u, risen, products, tile, sums, count, EDGE, K)


@gluon.jit
def take_overlapped(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    tile: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """A step in which the softmax begins while the last weights are drained."""
    rows, count = state.rows, state.count
    await_turn(GROUP)
    product_tokens = _begin_products(own, shared, count, K)
    drain_tokens = _begin_drain(state, shared, K)
    pass_turn(GROUP, K)
    u = _with_bias(own, shared, count, GROUP, K)
    products = finished(product_tokens, K.parts)

    if K.keeps_peaks:
        e, tile_totals = exponentiate_as_before(args, own, u, rows, products[0], tile, K)
        has_risen = any_above(tile_totals, SLACK, GROUP)
        sums, decay = _end_drain(drain_tokens, state, shared, K), gl.zeros_like(state.decay) + 1.0
        if has_risen:
            s = finished(_begin_products(own, shared, count, K))[0]
            # Fetched anew, or LLVM would keep what the two tries share, and spill it.
            same_u, same_tile = _with_bias(own, shared, count, GROUP, K), opaque(tile)
            rows, e, decay = exponentiate_again(
                args, own, same_u, rows, s, same_tile, tile_totals, K
            )
            sums = _decayed(sums, decay, K)
        else:
            rows = (rows[0], rows[1], rows[2] + tile_totals, rows[3])
        _release_products(shared, count, K)
    else:
        scored = score(args, own, u, rows, products[0], tile, False, K)
        if K.has_softmax:
            # Already there. It ends the basic block, or ptxas hoists the next wait over the maxima.
            acquire(shared.operand, count - 1)
        sums = _end_drain(drain_tokens, state, shared, K)
        _release_products(shared, count, K)
        rows, e, decay = exponentiate(own, scored, K)
        sums = _decayed(sums, decay, K)
    return _advanced(args, own, u, (rows, e, decay), products, tile, sums, count, False, K)


@gluon.jit
def end_pipeline(shared: gl.tuple, own: gl.tuple, state: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """Takes in the last weights. Returns (each row's numbers, the sums)."""
    peak, shift, totals, heaviest = state.rows
    sums = _drained(state, shared, K)
    peak, total, unit = softmax.finish((peak, shift, gl.sum(totals, 1)), own.factor, K)
    return (peak, total, gl.max(heaviest, 1), unit), sums
