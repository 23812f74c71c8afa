"""dQ in the Hopper backward loop. Each warpgroup makes half of its features, from both ones' dS.

The warpgroups take turns to put their dS in shared memory, so one has the tensor cores while the
other has its exponentials. The first would have to wait for the second's dS, and so makes each dQ
a step late.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
)

from sdpa_graph.backends.triton.kernels.gluon.compat import reinterpret, tma_add
from sdpa_graph.backends.triton.kernels.gluon.layouts import WARPGROUP_ROWS
from sdpa_graph.backends.triton.kernels.gluon.memory import barriers, buffers
from sdpa_graph.backends.triton.kernels.gluon.products import zero_tile
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import QUERIES


class Exchange(NamedTuple):
    """`ds` has two sides, which steps use in turn. Each warpgroup has a barrier and an outbox."""

    ds: gl.shared_memory_descriptor
    written: gl.shared_memory_descriptor
    outboxes: gl.shared_memory_descriptor


@gluon.jit
def allocate_exchange(maps: gl.tuple, K: gl.constexpr) -> Exchange:
    if not K.has_dq:
        ALIGNED: gl.constexpr = gl.NVMMASharedLayout(128, 8)
        outboxes = gl.allocate_shared_memory(gl.int8, [2, WARPGROUP_ROWS, K.outbox_bytes], ALIGNED)
        return Exchange(outboxes, barriers(2, 1), outboxes)
    elif K.is_fp8:
        # [query, pair of keys] for each warpgroup.
        ds = gl.allocate_shared_memory(gl.int16, [4, QUERIES, 32], gl.NVMMASharedLayout(64, 16))
        return Exchange(ds, barriers(2, 1), buffers(maps.dq, 2))
    else:
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16)
        ds = gl.allocate_shared_memory(maps.q.dtype, [2, K.keys, QUERIES], LAYOUT)
        return Exchange(ds, barriers(2, 1), buffers(maps.dq, 2))


@gluon.jit
def await_turn(exchange: gl.tuple, count: gl.tensor, GROUP: gl.constexpr) -> None:
    """Then the side of step `count` is free, and the dS that is accumulated next is whole."""
    mbarrier.wait(exchange.written.index(1 - GROUP), (count & 1) ^ (1 - GROUP))


@gluon.jit
def share_ds(
    ds: gl.tensor, dtype: gl.constexpr, exchange: gl.tuple, count: gl.tensor, GROUP: gl.constexpr
) -> None:
    side = count & 1
    await_turn(exchange, count, GROUP)
    if dtype.is_fp8():
        # A thread holds keys r and r + 8 of a query. Packed into 16 bits, stmatrix transposes them.
        pairs = ds.reshape([4, 2, 8, QUERIES]).permute((3, 0, 2, 1)).reshape([QUERIES, 32, 2])
        low, high = gl.split(pairs)
        E4M3: gl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        E5M2: gl.constexpr = "cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;"
        PACK: gl.constexpr = E4M3 if dtype.is_fp8e4nv() else E5M2
        packed = gl.inline_asm_elementwise(PACK, "=h,r,r", [low, high], gl.int16, True, 1)
        exchange.ds.index(side * 2 + GROUP).store(packed)
    else:
        exchange.ds.index(side).slice(GROUP * WARPGROUP_ROWS, WARPGROUP_ROWS).store(ds.to(dtype))
    fence_async_shared()
    mbarrier.arrive(exchange.written.index(GROUP))


@gluon.jit
def begin_dq(
    operand: gl.tuple,
    dtype: gl.constexpr,
    exchange: gl.tuple,
    count: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.base_value:
    HALF: gl.constexpr = exchange.outboxes.shape[2]
    side, dq = count & 1, zero_tile(HALF, dtype)
    if dtype.is_fp8():
        for band in gl.static_range(2):
            packed = exchange.ds.index(side * 2 + band)
            ds = reinterpret(packed, dtype, [QUERIES, WARPGROUP_ROWS], gl.NVMMASharedLayout(64, 8))
            k = operand[band].slice(GROUP * HALF, HALF).permute((1, 0))
            dq = warpgroup_mma(ds, k, dq, use_acc=band == 1, is_async=True)
        return dq
    else:
        k = operand[0].slice(GROUP * HALF, HALF, dim=1)
        ds = exchange.ds.index(side).permute((1, 0))
        return warpgroup_mma(ds, k, dq, use_acc=False, is_async=True)


@gluon.jit
def add_dq(
    term: gl.tensor, maps: gl.tuple, exchange: gl.tuple, first_row: gl.tensor, GROUP: gl.constexpr
) -> None:
    """Nothing is added at a negative row. The outbox must be free."""
    HALF: gl.constexpr = term.shape[1]
    if term.dtype.is_fp32():
        # In this order of rows, the stores have no bank conflict. dQ's epilogue undoes it.
        term = term.reshape([8, 2, 4, HALF]).permute((0, 2, 1, 3)).reshape([QUERIES, HALF])
    exchange.outboxes.index(GROUP).store(term)
    fence_async_shared()
    if first_row >= 0:
        tma_add(maps.dq, [first_row, GROUP * HALF], exchange.outboxes.index(GROUP))
