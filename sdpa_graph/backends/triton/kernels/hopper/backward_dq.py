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
from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    as_operand,
    in_natural_order,
)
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
def _in_pairs_of_keys(ds: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """As [query, pair], from the very bytes that dK takes.

    A thread holds keys r and r + 8 of a query. Packed into 16 bits, stmatrix transposes them.
    """
    INTERLEAVE: gl.constexpr = "prmt.b32 $0, $2, $3, 0x5140; prmt.b32 $1, $2, $3, 0x7362;"
    rounded = as_operand(ds, dtype, accumulator_layout(QUERIES, dtype))
    low, high = gl.split(rounded.reshape([4, 2, 8, QUERIES]).permute((0, 2, 3, 1)))
    pairs = gl.inline_asm_elementwise(INTERLEAVE, "=&r,=r,r,r", [low, high], gl.float16, True, 4)
    return in_natural_order(pairs.reshape([32, QUERIES])).permute((1, 0))


@gluon.jit
def share_ds(
    ds: gl.tensor, dtype: gl.constexpr, exchange: Exchange, count: gl.tensor, CONSUMER: gl.constexpr
) -> None:
    side = count & 1
    await_other(exchange, count, CONSUMER)
    if dtype.is_fp8():
        exchange.ds.index(side * 2 + CONSUMER).store(_in_pairs_of_keys(ds, dtype))
    else:
        exchange.ds.index(side).slice(CONSUMER * WARPGROUP_ROWS, WARPGROUP_ROWS).store(ds.to(dtype))
    fence_async_shared()
    mbarrier.arrive(exchange.written.index(CONSUMER))


@gluon.jit
def begin_dq(
    operand: Parts,
    exchange: Exchange,
    count: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "BackwardSpec",
) -> gl.base_value:
    assert K.dq is not None
    HALF: gl.constexpr = exchange.store_buffers.shape[2]
    dtype: gl.constexpr = K.dk.weight_type
    side, dq = count & 1, zero_tile(HALF, dtype).to(K.dq.product_type)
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
    dq: gl.tensor,
    scale: gl.tensor,
    tensor_map: gl.base_value,
    exchange: Exchange,
    first_row: gl.tensor,
    CONSUMER: gl.constexpr,
) -> None:
    """Nothing is added at a negative row. The store buffer must be free."""
    HALF: gl.constexpr = dq.shape[1]
    if dq.dtype.is_fp16():  # LLVM would unpack the pairs while wgmma is still writing them
        TIMES: gl.constexpr = "mul.f16x2 $0, $1, $2;"
        term = gl.inline_asm_elementwise(TIMES, "=r,r,r", [dq, scale], gl.float16, False, 2)
    else:
        term = (dq * scale).to(exchange.store_buffers.dtype)
    if term.dtype.is_fp32():
        # In this order of rows, the stores have no bank conflict. dQ's epilogue undoes it.
        term = term.reshape([8, 2, 4, HALF]).permute((0, 2, 1, 3)).reshape([QUERIES, HALF])
    exchange.store_buffers.index(CONSUMER).store(term)
    fence_async_shared()
    if first_row >= 0:
        tma_add(tensor_map, [first_row, CONSUMER * HALF], exchange.store_buffers.index(CONSUMER))
