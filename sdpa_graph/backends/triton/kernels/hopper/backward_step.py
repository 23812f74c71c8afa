"""One step of the Hopper backward loop: 64 queries against a warpgroup's 64 keys.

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
from sdpa_graph.backends.triton.kernels.gluon.memory import matrix
from sdpa_graph.backends.triton.kernels.gluon.products import begin_accumulation, begin_product
from sdpa_graph.backends.triton.kernels.gluon.rings import acquired, slot_and_phase
from sdpa_graph.backends.triton.kernels.hopper.backward_dq import add_dq, begin_dq, share_ds
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import (
    QUERIES,
    row_vectors,
    visited,
    with_bias,
)


class Own(NamedTuple):
    """A head, and the keys of a program. `k` and `v` count only if `holds_keys` is set."""

    u: gl.tuple
    b: gl.tensor
    h: gl.tensor
    origin: gl.tensor
    step: gl.tensor
    dq_row: gl.tensor
    dq_stride: gl.tensor
    k: gl.tensor
    v: gl.tensor


@gluon.jit
def band(block: gl.shared_memory_descriptor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    return block.slice(GROUP * WARPGROUP_ROWS, WARPGROUP_ROWS)


@gluon.jit
def _begin_accumulation(
    weights: gl.tensor, dtype: gl.constexpr, operand: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.base_value:
    RESULT: gl.constexpr = acc.type.layout
    return begin_accumulation(as_operand(weights, dtype, RESULT), (matrix(operand),), (acc,))[0]


@gluon.jit
def accumulate(
    args: gl.tuple,
    maps: gl.tuple,
    copied: gl.tuple,
    exchange: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    GROUP: gl.constexpr,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """The query tiles of visits `stop - 1` down to `start`. `count` tiles came before.

    P is rounded to the type of Q, and dS to that of dO.
    """
    SCORES: gl.constexpr = accumulator_layout(QUERIES, maps.q.dtype)
    b = own.b
    dv, dk, largest, count, owed_row = state
    for visit in range(stop - 1, start - 1, -1):
        tile, member = visited(args, b, own.h, own.origin, visit, K)
        h, zero = own.h + member, visit >> 30
        slot, phase = slot_and_phase(count, K.depth)
        k = own.k if K.holds_keys else band(acquired(copied.k, own.step, zero)[0], GROUP)
        v = own.v if K.holds_keys else band(acquired(copied.v, own.step, zero)[0], GROUP)
        i = streamed(tile * QUERIES, QUERIES, SCORES, EDGE)
        j = column(own.origin + GROUP * WARPGROUP_ROWS, SCORES)
        mbarrier.wait(copied.q_full.index(slot), phase)
        # Rows are loaded ahead of the products, which leave shared memory no time for a load.
        rows = row_vectors(copied, slot, SCORES, K)
        u = with_bias(own.u, copied, slot, GROUP, SCORES, K)
        s_token = begin_product((k,), (matrix(copied.q.index(slot)),))
        mbarrier.wait(copied.do_full.index(slot), phase)
        dp_token = begin_product((v,), (matrix(copied.do.index(slot)),))
        if K.has_heavy_hooks:  # they have no room to keep their results from one to the other
            s, dp = warpgroup_mma_wait(0, deps=[s_token, dp_token])
        else:
            s = warpgroup_mma_wait(1, deps=[s_token])
        if EDGE and K.row_vectors > 2:  # registers have no room to hold these ahead
            rows = row_vectors(copied, slot, SCORES, K)
        p, kept = K.first(args, u, b, h, i, j, rows, s, EDGE)
        if not K.has_heavy_hooks:
            finish_here(p)
        rows = row_vectors(copied, slot, SCORES, K)
        if K.early_dv:
            dv_token = _begin_accumulation(p, maps.q.dtype, copied.dv_operand.index(slot), dv)
            dp = warpgroup_mma_wait(1, deps=[dp_token])
        elif not K.has_heavy_hooks:
            # Already passed. It ends the basic block, which keeps the exp2 ahead of the next wait.
            mbarrier.wait(copied.do_full.index(slot), phase)
            dp = warpgroup_mma_wait(0, deps=[dp_token])
        if EDGE:  # only now have the first hook's vectors left room for the second's
            rows = row_vectors(copied, slot, SCORES, K)
        ds, _same, watched, factor = K.second(args, u, b, h, i, j, rows, s, dp, kept, EDGE)
        if EDGE:
            finish_here(ds)
        if K.has_dq:
            share_ds(ds, maps.do.dtype, exchange, count, GROUP)

        dk_operand = copied.dk_operand.index(slot)
        if not K.early_dv:
            dv_token = _begin_accumulation(p, maps.q.dtype, copied.dv_operand.index(slot), dv)
        if K.is_fp8 or not K.has_dq:
            dk_token = _begin_accumulation(ds, maps.do.dtype, dk_operand, dk)
        if K.has_amax:
            largest = larger(largest, thread_amax(watched) * factor)
        if K.has_dq:
            row_at_hand = own.dq_row + member * own.dq_stride + tile * QUERIES
            dq_row, owed_row = owed_row if GROUP == 0 else row_at_hand, row_at_hand
            dq_operand = acquired(copied.dq_operand, own.step, zero)
            dq_token = begin_dq(dq_operand, maps.do.dtype, exchange, count - 1 + GROUP, GROUP)
            if K.is_fp8:
                tma.store_wait(0)
                dq, dk, dv = warpgroup_mma_wait(0, deps=[dq_token, dk_token, dv_token])
                mbarrier.arrive(copied.free.index(slot))
                add_dq(K.dq_term(args, u, dq), maps, exchange, dq_row, GROUP)
            else:
                # dK goes last, and runs while dQ is sent off.
                dk_token = _begin_accumulation(ds, maps.do.dtype, dk_operand, dk)
                tma.store_wait(0)
                dq, dv = warpgroup_mma_wait(1, deps=[dq_token, dv_token])
                add_dq(K.dq_term(args, u, dq), maps, exchange, dq_row, GROUP)
                dk = warpgroup_mma_wait(0, deps=[dk_token])
                mbarrier.arrive(copied.free.index(slot))
        else:
            dk, dv = warpgroup_mma_wait(0, deps=[dk_token, dv_token])
            mbarrier.arrive(copied.free.index(slot))
        count += 1
    return dv, dk, largest, count, owed_row
