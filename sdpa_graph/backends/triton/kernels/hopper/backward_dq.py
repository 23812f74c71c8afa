"""dQ in the Hopper backward loop. Each consumer makes half of its features, from both ones' dS.

The consumers put their dS in shared memory alternately, so one has the tensor cores while the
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
from sdpa_graph.backends.triton.kernels.gluon.memory import allocate, barriers
from sdpa_graph.backends.triton.kernels.gluon.products import zero_tile
from sdpa_graph.backends.triton.kernels.hopper.backward_carry import allocate_carry
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import QUERIES
from sdpa_graph.backends.triton.kernels.state import Parts
from sdpa_graph.nodes.specs.hopper import BackwardSpec


class Exchange(NamedTuple):
    """Steps alternate between the sides of `ds`. Each consumer has a barrier and a store buffer."""

    ds: gl.shared_memory_descriptor
    written: gl.shared_memory_descriptor
    store_buffers: gl.shared_memory_descriptor
    carried_dv: Parts
    carried_dk: Parts


@gluon.jit
def allocate_exchange(K: "BackwardSpec") -> Exchange:
    dv, dk = allocate_carry(K.dv.carry), allocate_carry(K.dk.carry)
    if K.dq is None:
        buffers = allocate(K.store_buffers)
        return Exchange(buffers, barriers(2, 1), buffers, dv, dk)
    else:
        return Exchange(allocate(K.dq.ds), barriers(2, 1), allocate(K.store_buffers), dv, dk)


@gluon.jit
def await_other(exchange: Exchange, count: gl.tensor, CONSUMER: gl.constexpr) -> None:
    """Then the side of step `count` is free, and the dS that is accumulated next is whole."""
    mbarrier.wait(exchange.written.index(1 - CONSUMER), (count & 1) ^ (1 - CONSUMER))


@gluon.jit
def share_ds(
    ds: gl.tensor, dtype: gl.constexpr, exchange: Exchange, count: gl.tensor, CONSUMER: gl.constexpr
) -> None:
    side = count & 1
    await_other(exchange, count, CONSUMER)
    if dtype.is_fp8():
        # A thread holds keys r and r + 8 of a query. Packed into 16 bits, stmatrix transposes them.
        pairs = ds.reshape([4, 2, 8, QUERIES]).permute((3, 0, 2, 1)).reshape([QUERIES, 32, 2])
        low, high = gl.split(pairs)
        E4M3: gl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;"
        E5M2: gl.constexpr = "cvt.rn.satfinite.e5m2x2.f32 $0, $2, $1;"
        PACK: gl.constexpr = E4M3 if dtype.is_fp8e4nv() else E5M2
        packed = gl.inline_asm_elementwise(PACK, "=h,r,r", [low, high], gl.float16, True, 1)
        exchange.ds.index(side * 2 + CONSUMER).store(packed)
    else:
        exchange.ds.index(side).slice(CONSUMER * WARPGROUP_ROWS, WARPGROUP_ROWS).store(ds.to(dtype))
    fence_async_shared()
    mbarrier.arrive(exchange.written.index(CONSUMER))


@gluon.jit
def begin_dq(
    operand: Parts,
    dtype: gl.constexpr,
    exchange: Exchange,
    count: gl.tensor,
    CONSUMER: gl.constexpr,
) -> gl.base_value:
    HALF: gl.constexpr = exchange.store_buffers.shape[2]
    side, dq = count & 1, zero_tile(HALF, dtype)
    if dtype.is_fp8():
        for band in gl.static_range(2):
            packed = exchange.ds.index(side * 2 + band)
            ds = reinterpret(packed, dtype, [QUERIES, WARPGROUP_ROWS], gl.NVMMASharedLayout(64, 8))
            k = operand[band].slice(CONSUMER * HALF, HALF).permute((1, 0))
            dq = warpgroup_mma(ds, k, dq, use_acc=band == 1, is_async=True)
        return dq
    else:
        k = operand[0].slice(CONSUMER * HALF, HALF, dim=1)
        ds = exchange.ds.index(side).permute((1, 0))
        return warpgroup_mma(ds, k, dq, use_acc=False, is_async=True)


@gluon.jit
def add_dq(
    term: gl.tensor,
    tensor_map: gl.base_value,
    exchange: Exchange,
    first_row: gl.tensor,
    CONSUMER: gl.constexpr,
) -> None:
    """Nothing is added at a negative row. The store buffer must be free."""
    HALF: gl.constexpr = term.shape[1]
    if term.dtype.is_fp32():
        # In this order of rows, the stores have no bank conflict. dQ's epilogue undoes it.
        term = term.reshape([8, 2, 4, HALF]).permute((0, 2, 1, 3)).reshape([QUERIES, HALF])
    exchange.store_buffers.index(CONSUMER).store(term)
    fence_async_shared()
    if first_row >= 0:
        tma_add(tensor_map, [first_row, CONSUMER * HALF], exchange.store_buffers.index(CONSUMER))
