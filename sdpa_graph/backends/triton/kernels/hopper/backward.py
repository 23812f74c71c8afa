"""A backward region on Hopper.

A program owns 128 keys of one head group. One warp streams the group's queries past them, and two
warpgroups keep dK and dV in registers while the copy engine adds their dQ into workspace.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sdpa_graph.backends.triton.kernels.hopper.backward_step import KEYS, QUERIES, accumulate
from sdpa_graph.backends.triton.kernels.hopper.compat import tma_load
from sdpa_graph.backends.triton.kernels.hopper.layouts import (
    LOAD_REGISTERS,
    MATH_REGISTERS,
    WARPGROUP_ROWS,
    accumulator_layout,
    column,
    row,
)
from sdpa_graph.backends.triton.kernels.hopper.magnitudes import row_amax, thread_amax
from sdpa_graph.backends.triton.kernels.hopper.memory import (
    barriers,
    buffers,
    load_rows,
    store_rows,
)
from sdpa_graph.backends.triton.kernels.loops import key_tile


class Shared(NamedTuple):
    """In FP8, the drains' operands are transposed copies. In 16 bits, they are dO, Q and K."""

    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    kt: gl.shared_memory_descriptor
    q: gl.shared_memory_descriptor
    do: gl.shared_memory_descriptor
    dv_operand: gl.shared_memory_descriptor
    dk_operand: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor
    ds: gl.shared_memory_descriptor
    dq: gl.shared_memory_descriptor
    keys_full: gl.shared_memory_descriptor
    q_full: gl.shared_memory_descriptor
    do_full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    ds_full: gl.shared_memory_descriptor
    loops_done: gl.shared_memory_descriptor


@gluon.jit
def _load_role(
    args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, shared: gl.tuple, K: gl.constexpr
) -> None:
    D: gl.constexpr = maps.q.block_type.shape[4]
    TILE_BYTES: gl.constexpr = maps.q.block_type.nbytes
    b, group, own_tile = key_tile(gl.program_id(0), sizes)
    first_key, first_head = own_tile * KEYS, group * sizes.group
    keys_full = shared.keys_full.index(0)
    mbarrier.expect(keys_full, (3 if K.is_fp8 and K.has_dq else 2) * maps.k.block_type.nbytes)
    load_rows(maps.k, K.locate_k(args, b, first_head), first_key, keys_full, shared.k.index(0))
    load_rows(maps.v, K.locate_v(args, b, first_head), first_key, keys_full, shared.v.index(0))
    if K.is_fp8 and K.has_dq:
        for half in gl.static_range(2):
            kt_row = K.locate_kt(args, b, first_head) + (2 * own_tile + half) * D
            tma_load(maps.kt, [kt_row, 0], keys_full, shared.kt.index(half))

    count = 0
    for h in range(first_head, first_head + sizes.group):
        start, _low, _high, stop = K.bounds(args, b, h, first_key)
        q_at, do_at = K.locate_q(args, b, h), K.locate_do(args, b, h)
        for place in range(start, stop):
            tile = K.tile(args, b, h, first_key, place)
            slot, first = count % K.ring, tile * QUERIES
            q_full, do_full = shared.q_full.index(slot), shared.do_full.index(slot)
            mbarrier.wait(shared.free.index(slot), (count // K.ring & 1) ^ 1)
            mbarrier.expect(q_full, TILE_BYTES + K.row_vectors * maps.rows.block_type.nbytes)
            load_rows(maps.q, q_at, first, q_full, shared.q.index(slot))
            for n in gl.static_range(K.row_vectors):
                at = K.locate_rows(args, b, h) + n * sizes.padded_rows + first
                tma_load(maps.rows, [at], q_full, shared.rows.index(slot * K.row_vectors + n))
            mbarrier.expect(do_full, (3 if K.is_fp8 else 1) * TILE_BYTES)
            load_rows(maps.do, do_at, first, do_full, shared.do.index(slot))
            if K.is_fp8:
                transposed = [K.locate_qt(args, b, h) + tile * D, 0]
                tma_load(maps.dot, transposed, do_full, shared.dv_operand.index(slot))
                tma_load(maps.qt, transposed, do_full, shared.dk_operand.index(slot))
            count += 1


@gluon.jit
def _take_head(
    args: gl.tuple,
    maps: gl.tuple,
    shared: gl.tuple,
    state: gl.tuple,
    b: gl.tensor,
    h: gl.tensor,
    own_tile: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    start, low, high, stop = K.bounds(args, b, h, own_tile * KEYS)
    dq_row = K.locate_dq(args, b, h) if K.has_dq else own_tile
    own = (K.uniforms(args, b, h), b, h, own_tile * KEYS, dq_row)
    mbarrier.wait(shared.keys_full.index(0), 0)
    # Written out, because a loop around these makes the interior spill registers.
    state = accumulate(args, maps, shared, own, state, start, low, GROUP, True, K)
    state = accumulate(args, maps, shared, own, state, low, high, GROUP, False, K)
    return accumulate(args, maps, shared, own, state, high, stop, GROUP, True, K)


@gluon.jit
def _math_role(
    args: gl.tuple,
    sizes: gl.tuple,
    maps: gl.tuple,
    shared: gl.tuple,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> None:
    D: gl.constexpr = maps.q.block_type.shape[4]
    SCORES: gl.constexpr = accumulator_layout(QUERIES, maps.q.dtype)
    RESULT: gl.constexpr = accumulator_layout(D, maps.q.dtype)
    b, group, own_tile = key_tile(gl.program_id(0), sizes)
    first_key, first_head = own_tile * KEYS + GROUP * WARPGROUP_ROWS, group * sizes.group
    zeros = gl.zeros([WARPGROUP_ROWS, D], gl.float32, RESULT)
    no_amax = thread_amax(gl.zeros([WARPGROUP_ROWS, QUERIES], gl.float32, SCORES))
    state = (zeros, zeros, no_amax, gl.to_tensor(0))
    if K.has_groups:
        for h in range(first_head, first_head + sizes.group):
            state = _take_head(args, maps, shared, state, b, h, own_tile, GROUP, K)
    else:
        state = _take_head(args, maps, shared, state, b, group, own_tile, GROUP, K)

    dv, dk, largest, _count = state
    mbarrier.arrive(shared.loops_done.index(0))
    j, d = column(first_key, RESULT), row(0, D, RESULT)
    dv_result = K.finish_dv(args, b, group, j, d, dv)
    dk_result = K.finish_dk(args, b, group, j, d, dk)
    # The results leave through the rings of dO and Q, once neither warpgroup reads those.
    mbarrier.wait(shared.loops_done.index(0), 0)
    if K.copies_dv:
        store_rows(
            maps.dv, K.locate_dv(args, b, group), first_key, dv_result, shared.do.index(GROUP)
        )
    if K.copies_dk:
        store_rows(
            maps.dk, K.locate_dk(args, b, group), first_key, dk_result, shared.q.index(GROUP)
        )
    if K.has_amax:
        per_key = gl.convert_layout(row_amax(largest), gl.SliceLayout(1, RESULT))
        K.finish_amax(args, b, group, j, per_key[:, None])
    tma.store_wait(0)


@gluon.jit
def backward_kernel(args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, K: gl.constexpr) -> None:
    k, q, do = buffers(maps.k, 1), buffers(maps.q, K.ring), buffers(maps.do, K.ring)
    if K.is_fp8:
        kt = buffers(maps.kt, 2) if K.has_dq else k
        dv_operand, dk_operand = buffers(maps.dot, K.ring), buffers(maps.qt, K.ring)
        # [query, pair of keys] for each warpgroup, twice over.
        ds = gl.allocate_shared_memory(gl.int16, [4, QUERIES, 32], gl.NVMMASharedLayout(64, 16))
    else:
        kt, dv_operand, dk_operand = k, do, q
        ds = gl.allocate_shared_memory(q.dtype, [2, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    shared = Shared(
        k,
        buffers(maps.v, 1),
        kt,
        q,
        do,
        dv_operand,
        dk_operand,
        buffers(maps.rows, K.ring * K.row_vectors),
        ds,
        buffers(maps.dq, 2) if K.has_dq else ds,
        barriers(1, 1),
        barriers(K.ring, 1),
        barriers(K.ring, 1),
        barriers(K.ring, 2),
        barriers(2, 2),
        barriers(1, 2),
    )
    gl.warp_specialize(
        [
            (_math_role, (args, sizes, maps, shared, 0, K)),
            (_math_role, (args, sizes, maps, shared, 1, K)),
            (_load_role, (args, sizes, maps, shared, K)),
        ],
        [4, 1],
        [MATH_REGISTERS, LOAD_REGISTERS],
    )
