"""A backward region on Hopper.

A program takes 128 keys of one head group at a time. One warp streams the group's queries past
them, and two warpgroups keep dK and dV in registers while the copy engine adds dQ into workspace.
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
from sdpa_graph.backends.triton.kernels.gluon.memory import send
from sdpa_graph.backends.triton.kernels.gluon.products import zero_tile
from sdpa_graph.backends.triton.kernels.gluon.queue import receive
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, acquired, release
from sdpa_graph.backends.triton.kernels.hopper.backward_dq import (
    add_dq,
    allocate_exchange,
    await_turn,
    begin_dq,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import (
    QUERIES,
    allocate,
    copy_role,
    visits,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_step import Own, accumulate, band


@gluon.jit
def _take_heads(
    args: gl.tuple,
    sizes: gl.tuple,
    maps: gl.tuple,
    copied: gl.tuple,
    exchange: gl.tuple,
    state: gl.tuple,
    work: gl.tuple,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    OPERAND: gl.constexpr = operand_layout(accumulator_layout(QUERIES, maps.q.dtype), maps.q.dtype)
    b, h, origin, step = work
    start, low, high, stop = visits(args, b, h, origin, K)
    u, dq_row = K.uniforms(args, b, h), K.locate_dq(args, b, h) if K.has_dq else origin
    k, v = acquire(copied.k, step)[0], acquire(copied.v, step)[0]
    if K.is_fp8 and K.has_dq:
        acquire(copied.dq_operand, step)
    held_k = band(k, GROUP).load(OPERAND) if K.holds_keys else origin
    held_v = band(v, GROUP).load(OPERAND) if K.holds_keys else origin
    own = Own(u, b, h, origin, step, dq_row, sizes.padded_rows, held_k, held_v)
    # Written out, because a loop around these makes the interior spill registers.
    state = accumulate(args, maps, copied, exchange, own, state, high, stop, GROUP, True, K)
    state = accumulate(args, maps, copied, exchange, own, state, low, high, GROUP, False, K)
    if K.has_lower_edge:
        state = accumulate(args, maps, copied, exchange, own, state, start, low, GROUP, True, K)
    return state


@gluon.jit
def _finish(
    args: gl.tuple,
    maps: gl.tuple,
    work: gl.tuple,
    state: gl.tuple,
    outbox: gl.shared_memory_descriptor,
    K: gl.constexpr,
) -> None:
    b, group, first = work
    dv, dk, largest, _count, _owed_row = state
    DV: gl.constexpr = dv.type.layout
    DK: gl.constexpr = dk.type.layout
    j, d = column(first, DV), row(0, dv.shape[1], DV)
    dv_result = K.finish_dv(args, b, group, j, d, dv)
    if K.copies_dv:
        send(maps.dv, K.locate_dv(args, b, group), first, 0, dv_result, outbox)
    j, d = column(first, DK), row(0, dk.shape[1], DK)
    dk_result = K.finish_dk(args, b, group, j, d, dk)
    if K.has_amax:
        per_key = gl.convert_layout(row_amax(largest), gl.SliceLayout(1, DK))
        K.finish_amax(args, b, group, j, per_key[:, None])
    if K.copies_dk:
        send(maps.dk, K.locate_dk(args, b, group), first, 0, dk_result, outbox)


@gluon.jit
def _math_role(
    args: gl.tuple,
    sizes: gl.tuple,
    maps: gl.tuple,
    copied: gl.tuple,
    exchange: gl.tuple,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> None:
    dtype: gl.constexpr = maps.q.dtype
    step, count = 0, 0
    b, group, origin = receive(copied.queue, step)
    while b >= 0:
        dv = zero_tile(maps.v.block_type.shape[4], dtype)
        dk = zero_tile(maps.k.block_type.shape[4], dtype)
        state = (dv, dk, thread_amax(zero_tile(QUERIES, dtype)), count, gl.to_tensor(-1))
        for member in range(0, K.group, K.interleaved):
            work = (b, group * K.group + member, origin, step)
            state = _take_heads(args, sizes, maps, copied, exchange, state, work, GROUP, K)
        release(copied.v, step)

        count = state[3]
        if K.has_dq and GROUP == 0:
            u = K.uniforms(args, b, group * K.group)
            operand = acquired(copied.dq_operand, step, step >> 30)
            await_turn(exchange, count, GROUP)
            dq_token = begin_dq(operand, maps.do.dtype, exchange, count - 1, GROUP)
            tma.store_wait(0)
            dq = warpgroup_mma_wait(0, deps=[dq_token])
            add_dq(K.dq_term(args, u, dq), maps, exchange, state[4], GROUP)
        release(copied.k, step)
        if K.is_fp8 and K.has_dq:
            release(copied.dq_operand, step)
        first = origin + GROUP * WARPGROUP_ROWS
        _finish(args, maps, (b, group, first), state, exchange.outboxes.index(GROUP), K)
        step += 1
        b, group, origin = receive(copied.queue, step)
    tma.store_wait(0)


@gluon.jit
def backward_kernel(args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, K: gl.constexpr) -> None:
    copied, exchange = allocate(maps, K), allocate_exchange(maps, K)
    gl.warp_specialize(
        [
            (_math_role, (args, sizes, maps, copied, exchange, 0, K)),
            (_math_role, (args, sizes, maps, copied, exchange, 1, K)),
            (copy_role, (args, sizes, maps, copied, K)),
        ],
        [4, 1],
        [K.registers, K.copier_registers],
    )
