"""A second pass over a region: each program recomputes the tiles that make one of its results."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.loops import own_tile
from sdpa_graph.backends.triton.kernels.portable.tiles import column, product, row


@triton.jit
def sweep_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    batches, heads, row_tile, column_tile = own_tile(sizes)
    first = row_tile * K.block_i
    i = column(first, K.block_i)
    partial = tl.zeros([K.block_i, K.block_j], tl.float32) + K.identity(args)
    for member in range(sizes.steps):
        b, h = K.member(args, batches, heads, member)
        start, _, _, stop = K.bounds(args, b, h, first)
        if not K.folds:
            start, stop = tl.maximum(start, column_tile), tl.minimum(stop, column_tile + 1)
        for tile in range(start, stop):
            at = (args, b, h, i, column(tile * K.block_j, K.block_j))
            s = product(at, K.s_rows, K.s_columns, K.s_width, K.s_steps, K)
            dp = s
            if K.dp_steps:
                dp = product(at, K.dp_rows, K.dp_columns, K.dp_width, K.dp_steps, K)
            partial = K.accumulate(args, b, h, i, row(tile * K.block_j, K.block_j), s, dp, partial)
    result = K.fold(args, partial) if K.folds else partial
    K.finish(args, batches, heads, i, row(column_tile * K.block_j, K.block_j), result)
