"""A backward region on Hopper.

A program takes 128 keys of one head group at a time. The producer streams the group's queries past
them, and two consumers keep dK and dV in registers while TMA adds dQ into workspace.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    column,
    operand_layout,
    row,
)
from sdpa_graph.backends.triton.kernels.gluon.magnitudes import row_amax, thread_amax
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps
from sdpa_graph.backends.triton.kernels.gluon.products import zero_tile
from sdpa_graph.backends.triton.kernels.gluon.queue import receive
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, acquired, release
from sdpa_graph.backends.triton.kernels.gluon.windows import store
from sdpa_graph.backends.triton.kernels.hopper.backward_carry import with_carried
from sdpa_graph.backends.triton.kernels.hopper.backward_dq import (
    Exchange,
    add_dq,
    allocate_exchange,
    await_other,
    begin_dq,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import (
    QUERIES,
    Shared,
    allocate_shared,
    producer,
    visits,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_step import Own, Sums, accumulate, band
from sdpa_graph.backends.triton.kernels.state import Args, Piece
from sdpa_graph.nodes.specs.hopper import BackwardSpec


@gluon.jit
def _take_heads(
    args: Args,
    maps: Maps,
    shared: Shared,
    exchange: Exchange,
    state: Sums,
    piece: Piece,
    step: gl.tensor,
    first_count: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "BackwardSpec",
) -> Sums:
    dtype: gl.constexpr = shared.q.dtype
    SCORES: gl.constexpr = accumulator_layout(QUERIES, K.dk.weight_type)
    OPERAND: gl.constexpr = operand_layout(accumulator_layout(QUERIES, dtype), dtype)
    b, h, origin = piece
    start, low, high, stop = visits(args, piece, K)
    u = K.uniforms(args, b, h, column(origin + CONSUMER * WARPGROUP_ROWS, SCORES))
    dq_row = origin if K.dq is None else K.dq.first_row(args, b, h)
    dq_scale = (
        origin if K.dq is None else gl.cast(K.dq.scale(args, b, h, origin), K.dq.product_type)
    )
    k, v = acquire(shared.k, step)[0], acquire(shared.v, step)[0]
    if K.feeds.dq_operand is not None:
        acquire(shared.dq_operand, step)
    held_k = band(k, CONSUMER).load(OPERAND) if K.holds_keys else origin
    held_v = band(v, CONSUMER).load(OPERAND) if K.holds_keys else origin
    own = Own(u, b, h, origin, step, first_count, dq_row, dq_scale, held_k, held_v)
    # Written out, because a loop around these makes the interior spill registers.
    state = accumulate(args, maps, shared, exchange, own, state, high, stop, CONSUMER, True, K)
    state = accumulate(args, maps, shared, exchange, own, state, low, high, CONSUMER, False, K)
    if K.has_lower_edge:
        state = accumulate(args, maps, shared, exchange, own, state, start, low, CONSUMER, True, K)
    return state


@gluon.jit
def _finish(
    args: Args,
    maps: Maps,
    piece: Piece,
    state: Sums,
    steps: gl.tensor,
    exchange: Exchange,
    CONSUMER: gl.constexpr,
    K: "BackwardSpec",
) -> None:
    b, group, first = piece
    buffer = exchange.store_buffers.index(CONSUMER)
    dv, dk, largest, _count, _owed_row = state
    dv = with_carried(args, exchange.carried_dv, (dv,), steps, CONSUMER, K.dv.carry)[0]
    dk = with_carried(args, exchange.carried_dk, (dk,), steps, CONSUMER, K.dk.carry)[0]
    DV: gl.constexpr = dv.type.layout
    DK: gl.constexpr = dk.type.layout
    j, d = column(first, DV), row(0, dv.shape[1], DV)
    dv_result = K.dv.finish(args, b, group, j, d, dv)
    if K.dv.destination is not None:
        store(args, maps, piece, 0, dv_result, buffer, K.dv.destination)
    j, d = column(first, DK), row(0, dk.shape[1], DK)
    dk_result = K.dk.finish(args, b, group, j, d, dk)
    if K.loop.finish_amax is not None:
        per_key = gl.convert_layout(row_amax(largest), gl.SliceLayout(1, DK))
        K.loop.finish_amax(args, b, group, j, per_key[:, None])
    if K.dk.destination is not None:
        store(args, maps, piece, 0, dk_result, buffer, K.dk.destination)


@gluon.jit
def _consumer(
    args: Args,
    maps: Maps,
    shared: Shared,
    exchange: Exchange,
    CONSUMER: gl.constexpr,
    K: "BackwardSpec",
) -> None:
    dtype: gl.constexpr = K.dk.weight_type
    step, count = 0, 0
    b, group, origin = receive(shared.queue, step)
    while b >= 0:
        dv = zero_tile(shared.v.blocks.shape[5], dtype)
        dk = zero_tile(shared.k.blocks.shape[5], dtype)
        state = Sums(dv, dk, thread_amax(zero_tile(QUERIES, dtype)), count, gl.to_tensor(-1))
        for member in range(0, K.group, K.interleaved):
            piece = Piece(b, group * K.group + member, origin)
            state = _take_heads(
                args, maps, shared, exchange, state, piece, step, count, CONSUMER, K
            )
        release(shared.v, step)

        steps, count = state.count - count, state.count
        if K.dq is not None and CONSUMER == 0:
            scale = gl.cast(K.dq.scale(args, b, group * K.group, origin), K.dq.product_type)
            operand = acquired(shared.dq_operand, step, step >> 30)
            await_other(exchange, count, CONSUMER)
            dq_token = begin_dq(operand, exchange, count - 1, CONSUMER, K)
            tma.store_wait(0)
            dq = warpgroup_mma_wait(0, deps=[dq_token])
            add_dq(dq, scale, maps[K.dq.map], exchange, state.owed_row, CONSUMER)
        release(shared.k, step)
        if K.feeds.dq_operand is not None:
            release(shared.dq_operand, step)
        keys = Piece(b, group, origin + CONSUMER * WARPGROUP_ROWS)
        _finish(args, maps, keys, state, steps, exchange, CONSUMER, K)
        step += 1
        b, group, origin = receive(shared.queue, step)
    tma.store_wait(0)


@gluon.jit
def backward_kernel(args: Args, maps: Maps, K: "BackwardSpec") -> None:
    shared, exchange = allocate_shared(K.feeds), allocate_exchange(K)
    gl.warp_specialize(
        [
            (_consumer, (args, maps, shared, exchange, 0, K)),
            (_consumer, (args, maps, shared, exchange, 1, K)),
            (producer, (args, maps, shared, K)),
        ],
        K.roles.warps,
        K.roles.registers,
    )
