"""One step of the Hopper backward loop: 64 queries against a consumer's 64 keys.

Tiles are [key, query], so P and dS are already the operands that dV and dK need.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma_wait

from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    as_operand,
    column,
    finish_here,
    streamed,
)
from sdpa_graph.backends.triton.kernels.gluon.magnitudes import larger, thread_amax
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps, matrix
from sdpa_graph.backends.triton.kernels.gluon.products import begin_accumulation, begin_product
from sdpa_graph.backends.triton.kernels.gluon.rings import acquired, slot_and_phase
from sdpa_graph.backends.triton.kernels.hopper.backward_carry import carry
from sdpa_graph.backends.triton.kernels.hopper.backward_dq import (
    Exchange,
    add_dq,
    begin_dq,
    share_ds,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import (
    QUERIES,
    Shared,
    row_vectors,
    visited,
    with_bias,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_row_sum import add_row_sum
from sdpa_graph.backends.triton.kernels.state import Args, Piece, Uniforms
from sdpa_graph.nodes.specs.hopper import BackwardSpec


class Own(NamedTuple):
    """A head, and the keys of a program. `k` and `v` count only if `holds_keys` is set."""

    u: Uniforms
    b: gl.tensor
    h: gl.tensor
    origin: gl.tensor
    step: gl.tensor
    first_count: gl.tensor
    dq_row: gl.tensor
    dq_scale: gl.tensor
    k: gl.tensor
    v: gl.tensor


class Sums(NamedTuple):
    """After `count` tiles. The first consumer has yet to add the last one's dQ, at `owed_row`."""

    dv: gl.tensor
    dk: gl.tensor
    largest: gl.tensor
    count: gl.tensor
    owed_row: gl.tensor


@gluon.jit
def band(block: gl.shared_memory_descriptor, CONSUMER: gl.constexpr) -> gl.shared_memory_descriptor:
    return block.slice(CONSUMER * WARPGROUP_ROWS, WARPGROUP_ROWS)


@gluon.jit
def _begin_accumulation(
    weights: gl.tensor, dtype: gl.constexpr, operand: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.base_value:
    RESULT: gl.constexpr = acc.type.layout
    return begin_accumulation(as_operand(weights, dtype, RESULT), (matrix(operand),), (acc,))[0]


@gluon.jit
def _steps(
    args: Args,
    maps: Maps,
    shared: Shared,
    exchange: Exchange,
    own: Own,
    state: Sums,
    start: gl.tensor,
    stop: gl.tensor,
    CONSUMER: gl.constexpr,
    EDGE: gl.constexpr,
    K: "BackwardSpec",
) -> Sums:
    """The query tiles of visits `stop - 1` down to `start`."""
    SCORES: gl.constexpr = accumulator_layout(QUERIES, shared.q.dtype)
    IS_FP8: gl.constexpr = K.feeds.transposed is not None
    SUMS_ROWS: gl.constexpr = K.loop.row_sum is not None
    b = own.b
    dv, dk, largest, count, owed_row = state
    for visit in range(stop - 1, start - 1, -1):
        tile, member = visited(args, Piece(b, own.h, own.origin), visit, K)
        h, zero = own.h + member, visit >> 30
        slot, phase = slot_and_phase(count, shared.q.shape[0])
        k = own.k if K.holds_keys else band(acquired(shared.k, own.step, zero)[0], CONSUMER)
        v = own.v if K.holds_keys else band(acquired(shared.v, own.step, zero)[0], CONSUMER)
        i = streamed(tile * QUERIES, QUERIES, SCORES, EDGE)
        j = column(own.origin + CONSUMER * WARPGROUP_ROWS, SCORES)
        mbarrier.wait(shared.q_full.index(slot), phase)
        # Rows are loaded ahead of the products, which leave shared memory no time for a load.
        rows = row_vectors(shared, slot, SCORES, K)
        u = with_bias(own.u, shared, slot, CONSUMER, SCORES, K)
        s_token = begin_product((k,), (matrix(shared.q.index(slot)),))
        mbarrier.wait(shared.do_full.index(slot), phase)
        dp_token = begin_product((v,), (matrix(shared.do.index(slot)),))
        if K.has_heavy_hooks:  # they have no room to keep their results from one to the other
            s, dp = warpgroup_mma_wait(0, deps=[s_token, dp_token])
        else:
            s = warpgroup_mma_wait(1, deps=[s_token])
        s = s.to(gl.float32)
        if EDGE and K.feeds.row_vectors.blocks > 2:  # registers have no room to hold these ahead
            rows = row_vectors(shared, slot, SCORES, K)
        p, kept = K.loop.first(args, u, b, h, i, j, rows, s, EDGE)
        if not K.has_heavy_hooks:
            finish_here(p)
        rows = row_vectors(shared, slot, SCORES, K)
        if K.starts_dv_early:
            dv_token = _begin_accumulation(p, K.dv.weight_type, shared.dv_operand.index(slot), dv)
            dp = warpgroup_mma_wait(1, deps=[dp_token])
        elif not K.has_heavy_hooks:
            # Already passed. It ends the basic block, which keeps the exp2 ahead of the next wait.
            mbarrier.wait(shared.do_full.index(slot), phase)
            dp = warpgroup_mma_wait(0, deps=[dp_token])
        if EDGE:  # only now have the first hook's vectors left room for the second's
            rows = row_vectors(shared, slot, SCORES, K)
        dp = dp.to(gl.float32)
        found = K.loop.second(args, u, b, h, i, j, rows, s, dp, kept, EDGE)
        ds, _same, watched, factor, summed = found
        if EDGE:
            finish_here(ds)
        if SUMS_ROWS and not K.starts_dv_early:  # dS stays in registers longer, so P leaves sooner
            dv_token = _begin_accumulation(p, K.dv.weight_type, shared.dv_operand.index(slot), dv)
        dk_operand = shared.dk_operand.index(slot)
        if K.starts_dv_early:  # dK then runs while dS is fenced
            dk_token = _begin_accumulation(ds, K.dk.weight_type, dk_operand, dk)
        if K.dq is not None:
            share_ds(ds, K.dk.weight_type, exchange, count, CONSUMER)

        if not (SUMS_ROWS or K.starts_dv_early):
            dv_token = _begin_accumulation(p, K.dv.weight_type, shared.dv_operand.index(slot), dv)
        if not K.starts_dv_early and (IS_FP8 or K.dq is None):
            dk_token = _begin_accumulation(ds, K.dk.weight_type, dk_operand, dk)
        if K.loop.finish_amax is not None:
            largest = larger(largest, thread_amax(watched) * factor)
        add_row_sum(args, u, Piece(b, h, tile * QUERIES), summed, zero, EDGE, K.loop.row_sum)
        if K.dq is not None:
            row_at_hand = own.dq_row + member * K.dq.head_rows(args) + tile * QUERIES
            dq_row, owed_row = owed_row if CONSUMER == 0 else row_at_hand, row_at_hand
            dq_operand = acquired(shared.dq_operand, own.step, zero)
            dq_token = begin_dq(dq_operand, exchange, count - 1 + CONSUMER, CONSUMER, K)
            if IS_FP8:
                tma.store_wait(0)
                dq, dk, dv = warpgroup_mma_wait(0, deps=[dq_token, dk_token, dv_token])
                mbarrier.arrive(shared.free.index(slot))
                add_dq(dq, own.dq_scale, maps[K.dq.map], exchange, dq_row, CONSUMER)
            else:
                # dK goes last, and runs while dQ is sent off.
                dk_token = _begin_accumulation(ds, K.dk.weight_type, dk_operand, dk)
                tma.store_wait(0)
                dq, dv = warpgroup_mma_wait(1, deps=[dq_token, dv_token])
                add_dq(dq, own.dq_scale, maps[K.dq.map], exchange, dq_row, CONSUMER)
                dk = warpgroup_mma_wait(0, deps=[dk_token])
                mbarrier.arrive(shared.free.index(slot))
        else:
            dk, dv = warpgroup_mma_wait(0, deps=[dk_token, dv_token])
            mbarrier.arrive(shared.free.index(slot))
        count += 1
    return Sums(dv, dk, largest, count, owed_row)


@gluon.jit
def accumulate(
    args: Args,
    maps: Maps,
    shared: Shared,
    exchange: Exchange,
    own: Own,
    state: Sums,
    start: gl.tensor,
    stop: gl.tensor,
    CONSUMER: gl.constexpr,
    EDGE: gl.constexpr,
    K: "BackwardSpec",
) -> Sums:
    """In runs that begin where the sums are carried, so that no step has to jump over that code."""
    if K.dv.carry is None:
        return _steps(args, maps, shared, exchange, own, state, start, stop, CONSUMER, EDGE, K)
    else:
        while stop > start:
            steps = state.count - own.first_count
            dv = carry(args, exchange.carried_dv, (state.dv,), steps, CONSUMER, K.dv.carry)[0]
            dk = carry(args, exchange.carried_dk, (state.dk,), steps, CONSUMER, K.dk.carry)[0]
            state = Sums(dv, dk, state.largest, state.count, state.owed_row)
            end = gl.maximum(start, stop - K.dv.carry.steps + (steps & (K.dv.carry.steps - 1)))
            state = _steps(args, maps, shared, exchange, own, state, end, stop, CONSUMER, EDGE, K)
            stop = end
        return state
