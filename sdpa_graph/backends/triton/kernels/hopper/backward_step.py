"""One step of the Hopper backward loop: 64 queries against a warpgroup's 64 keys.

Tiles are [key, query], so P and dS are already the operands that dV and dK need. For dQ, both
warpgroups put their dS in shared memory, and each makes half of the features from all of it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sdpa_graph.backends.triton.kernels.hopper.compat import reinterpret, tma_add
from sdpa_graph.backends.triton.kernels.hopper.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    as_operand,
    column,
    row,
)
from sdpa_graph.backends.triton.kernels.hopper.magnitudes import larger, thread_amax
from sdpa_graph.backends.triton.kernels.hopper.memory import matrix

QUERIES, KEYS = gl.constexpr(64), gl.constexpr(128)


@gluon.jit
def _row_vectors(
    shared: gl.tuple, slot: gl.tensor, LAYOUT: gl.constexpr, K: gl.constexpr
) -> gl.tuple:
    """Loads that a hook does not use are dropped."""
    vectors = ()
    for n in gl.static_range(K.row_vectors):
        vector = shared.rows.index(slot * K.row_vectors + n).load(gl.SliceLayout(0, LAYOUT))
        vectors = vectors + (vector[None, :],)  # type: ignore[assignment]
    return vectors


@gluon.jit
def _begin_product(
    columns: gl.shared_memory_descriptor, rows: gl.shared_memory_descriptor, GROUP: gl.constexpr
) -> gl.base_value:
    own_keys = matrix(columns).slice(GROUP * WARPGROUP_ROWS, WARPGROUP_ROWS)
    unused = gl.zeros(
        [WARPGROUP_ROWS, QUERIES], gl.float32, accumulator_layout(QUERIES, rows.dtype)
    )
    return warpgroup_mma(
        own_keys, matrix(rows).permute((1, 0)), unused, use_acc=False, is_async=True
    )


@gluon.jit
def _begin_drain(
    weights: gl.tensor, dtype: gl.constexpr, operand: gl.shared_memory_descriptor, acc: gl.tensor
) -> gl.base_value:
    RESULT: gl.constexpr = acc.type.layout
    left = as_operand(weights, dtype, RESULT)
    if operand.dtype.is_fp8():
        return warpgroup_mma(left, operand.permute((1, 0)), acc, is_async=True)
    else:
        return warpgroup_mma(left, matrix(operand), acc, is_async=True)


@gluon.jit
def _share_ds(ds: gl.tensor, shared: gl.tuple, side: gl.tensor, GROUP: gl.constexpr) -> None:
    dtype: gl.constexpr = shared.do.dtype
    if dtype.is_fp8():
        # A thread holds keys r and r + 8 of a query. Packed into 16 bits, stmatrix transposes them.
        pairs = ds.reshape([4, 2, 8, QUERIES]).permute((3, 0, 2, 1)).reshape([QUERIES, 32, 2])
        low, high = gl.split(pairs)
        E4M3: gl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        E5M2: gl.constexpr = "cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;"
        PACK: gl.constexpr = E4M3 if dtype.is_fp8e4nv() else E5M2
        packed = gl.inline_asm_elementwise(PACK, "=h,r,r", [low, high], gl.int16, True, 1)
        shared.ds.index(side * 2 + GROUP).store(packed)
    else:
        shared.ds.index(side).slice(GROUP * WARPGROUP_ROWS, WARPGROUP_ROWS).store(ds.to(dtype))
    fence_async_shared()
    mbarrier.arrive(shared.ds_full.index(side))


@gluon.jit
def _begin_dq(
    shared: gl.tuple, count: gl.tensor, zero: gl.tensor, GROUP: gl.constexpr
) -> gl.base_value:
    dtype: gl.constexpr = shared.do.dtype
    HALF: gl.constexpr = shared.dq.shape[2]
    side = count & 1
    dq = gl.zeros([QUERIES, HALF], gl.float32, accumulator_layout(HALF, dtype))
    mbarrier.wait(shared.ds_full.index(side), count >> 1 & 1)
    if dtype.is_fp8():
        for keys in gl.static_range(2):
            packed = shared.ds.index(side * 2 + keys)
            ds = reinterpret(packed, dtype, [QUERIES, WARPGROUP_ROWS], gl.NVMMASharedLayout(64, 8))
            k = shared.kt.index(keys + zero).slice(GROUP * HALF, HALF).permute((1, 0))
            dq = warpgroup_mma(ds, k, dq, use_acc=keys == 1, is_async=True)
        return dq
    else:
        k = matrix(shared.k.index(zero)).slice(GROUP * HALF, HALF, dim=1)
        return warpgroup_mma(
            shared.ds.index(side).permute((1, 0)), k, dq, use_acc=False, is_async=True
        )


@gluon.jit
def _add_dq(
    term: gl.tensor, maps: gl.tuple, shared: gl.tuple, first_row: gl.tensor, GROUP: gl.constexpr
) -> None:
    shared.dq.index(GROUP).store(term)
    fence_async_shared()
    tma_add(maps.dq, [first_row, GROUP * term.shape[1]], shared.dq.index(GROUP))


@gluon.jit
def accumulate(
    args: gl.tuple,
    maps: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    GROUP: gl.constexpr,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """The query tiles at places `start` to `stop`. `count` tiles came before.

    P is rounded to the type of Q, and dS to that of dO.
    """
    SCORES: gl.constexpr = accumulator_layout(QUERIES, maps.q.dtype)
    u, b, h, origin, dq_row = own
    first_key = origin + GROUP * WARPGROUP_ROWS
    dv, dk, largest, count = state
    for place in range(start, stop):
        tile = K.tile(args, b, h, origin, place)
        turn = (count.to(gl.uint32) // K.ring).to(gl.int32)  # unsigned, which is quicker
        slot, phase = count - turn * K.ring, turn & 1
        # LLVM cannot tell that this is 0. It would hoist K's and V's descriptors, which then spill.
        zero = place >> 30
        i, j = row(tile * QUERIES, QUERIES, SCORES), column(first_key, SCORES)
        mbarrier.wait(shared.q_full.index(slot), phase)
        # Rows are loaded ahead of the products, which leave shared memory no time for a load.
        rows = _row_vectors(shared, slot, SCORES, K)
        s_token = _begin_product(shared.k.index(zero), shared.q.index(slot), GROUP)
        mbarrier.wait(shared.do_full.index(slot), phase)
        dp_token = _begin_product(shared.v.index(zero), shared.do.index(slot), GROUP)
        s = warpgroup_mma_wait(1, deps=[s_token])
        p, kept = K.first(args, u, b, h, i, j, rows, s, EDGE)
        rows = _row_vectors(shared, slot, SCORES, K)
        if K.is_fp8:
            dv_token = _begin_drain(p, maps.q.dtype, shared.dv_operand.index(slot), dv)
            dp = warpgroup_mma_wait(1, deps=[dp_token])
        else:
            # Already passed. It ends the basic block, which keeps the exp2 ahead of the next wait.
            mbarrier.wait(shared.do_full.index(slot), phase)
            dp = warpgroup_mma_wait(0, deps=[dp_token])
        ds, _same, watched, factor = K.second(args, u, b, h, i, j, rows, s, dp, kept, EDGE)
        if K.has_dq:
            _share_ds(ds, shared, count & 1, GROUP)

        dk_operand = shared.dk_operand.index(slot)
        if K.is_fp8:
            # dK goes first, and the amax fills the wait for the other warpgroup's dS.
            dk_token = _begin_drain(ds, maps.do.dtype, dk_operand, dk)
        else:
            dv_token = _begin_drain(p, maps.q.dtype, shared.dv_operand.index(slot), dv)
        if K.has_amax:
            largest = larger(largest, thread_amax(watched) * factor)
        if not K.has_dq:
            if not K.is_fp8:
                dk_token = _begin_drain(ds, maps.do.dtype, dk_operand, dk)
            dk, dv = warpgroup_mma_wait(0, deps=[dk_token, dv_token])
        elif K.is_fp8:
            dq_token = _begin_dq(shared, count, zero, GROUP)
            tma.store_wait(0)
            dq, dk, dv = warpgroup_mma_wait(0, deps=[dq_token, dk_token, dv_token])
            _add_dq(K.dq_term(args, u, dq), maps, shared, dq_row + tile * QUERIES, GROUP)
        else:
            # dK goes last, and runs while dQ is sent off.
            dq_token = _begin_dq(shared, count, zero, GROUP)
            dk_token = _begin_drain(ds, maps.do.dtype, dk_operand, dk)
            tma.store_wait(0)
            dq, dv = warpgroup_mma_wait(1, deps=[dq_token, dv_token])
            _add_dq(K.dq_term(args, u, dq), maps, shared, dq_row + tile * QUERIES, GROUP)
            dk = warpgroup_mma_wait(0, deps=[dk_token])
        mbarrier.arrive(shared.free.index(slot))
        count += 1
    return dv, dk, largest, count
