"""Skeletons for work outside regions: pointwise, reductions and matmul."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.order import own_tile
from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, row


@triton.jit
def _own_tile(sizes: tl.tuple, K: tl.constexpr) -> tl.tuple:
    b, h, row_tile, column_tile = own_tile(sizes)
    return b, h, column(row_tile * K.block_i, K.block_i), row(column_tile * K.block_j, K.block_j)


@triton.jit
def map_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, i, d = _own_tile(sizes, K)
    K.body(args, b, h, i, d)


@triton.jit
def reduce_rows_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, i, d = _own_tile(sizes, K)
    partial = tl.zeros([K.block_i, K.block_j], tl.float32) + K.identity(args)
    for step in range(sizes.steps):
        partial = K.accumulate(args, b, h, i, row(step * K.block_j, K.block_j), step, partial)
    K.finish(args, b, h, i, d, K.fold(args, partial))


@triton.jit
def reduce_tiles_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, i, d = _own_tile(sizes, K)
    partial = tl.zeros([K.block_i, K.block_j], tl.float32) + K.identity(args)
    for step in range(sizes.steps):
        partial = K.accumulate(args, b, h, i, d, step, partial)
    K.finish(args, b, h, i, d, partial)


@triton.jit
def matmul_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, i, d = _own_tile(sizes, K)
    acc = tl.zeros([K.block_i, K.block_j], tl.float32)
    for step in range(sizes.steps):
        left = K.left(args, b, h, i, row(step * K.block_k, K.block_k))
        right = K.right(args, b, h, column(step * K.block_k, K.block_k), d)
        acc = dot(left, right, acc, K)
    K.finish(args, b, h, i, d, acc)
