"""A second pass over a region: each program recomputes a run of tiles, and combines their terms."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.order import own_tile
from sdpa_graph.backends.triton.kernels.portable.tiles import column, product, row

_SCAN = tl.constexpr(128)


@triton.jit
def _needed_steps(args: tl.tuple, own: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> tl.tuple:
    """From the first tile that the mask leaves to the last. A test in the loop would stall it."""
    steps = sizes.steps
    start, stop = steps, tl.cast(0, tl.int32)
    for lowest in range(0, steps, _SCAN):
        step = tl.minimum(lowest + tl.arange(0, _SCAN), steps - 1)
        b, h, row_tile, column_tile = K.visit(args, own, step)
        leftmost, _, _, end = K.bounds(
            args, tl.minimum(b, sizes.batches - 1), h, row_tile * K.block_i
        )
        is_needed = (b < sizes.batches) & (column_tile >= leftmost) & (column_tile < end)
        start = tl.minimum(start, tl.min(tl.where(is_needed, step, steps), 0))
        stop = tl.maximum(stop, tl.max(tl.where(is_needed, step + 1, 0), 0))
    return start, stop


@triton.jit
def _diagonal_start(distance: tl.tensor) -> tl.tuple:
    """The first (i, j) whose difference is `distance`."""
    return tl.maximum(distance, 0), tl.maximum(-distance, 0)


@triton.jit
def _finish_diagonals(
    args: tl.tuple, own: tl.tuple, corner: tl.tensor, partial: tl.tensor, K: tl.constexpr
) -> None:
    """Rotating each column by its index turns diagonals into rows, two to a row."""
    r = column(0, K.block_i)
    source = r + row(0, K.block_j)
    rotated = tl.gather(partial, source % K.block_i, 0)
    for turn in tl.static_range(2):
        sums = tl.sum(tl.where(source // K.block_i == turn, rotated, 0), 1)[:, None]
        i, j = _diagonal_start(corner + r - turn * K.block_i)
        K.finish(args, own[0], own[1], i, j, sums)


@triton.jit
def sweep_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    own = own_tile(sizes)
    _, _, first_row, first_column = K.visit(args, own, 0)
    own_i = column(first_row * K.block_i, K.block_i)
    own_j = row(first_column * K.block_j, K.block_j)
    i0, j0 = _diagonal_start(own_i - own_j)
    partial = tl.zeros([K.block_i, K.block_j], K.sum_type) + K.identity(args)
    start, stop = _needed_steps(args, own, sizes, K)
    for step in range(start, stop):
        b, h, row_tile, column_tile = K.visit(args, own, step)
        i, first_key = column(row_tile * K.block_i, K.block_i), column_tile * K.block_j
        at = (args, b, h, i, column(first_key, K.block_j))
        s = product(at, K.s_rows, K.s_columns, K.s_width, K.s_steps, True, K)
        dp = s
        if K.dp_steps:
            dp = product(at, K.dp_rows, K.dp_columns, K.dp_width, K.dp_steps, True, K)
        partial = K.accumulate(args, b, h, i, row(first_key, K.block_j), i0, j0, s, dp, partial)
    if K.sums_diagonals:
        corner = first_row * K.block_i - first_column * K.block_j
        _finish_diagonals(args, own, corner, partial, K)
    else:
        K.finish(args, own[0], own[1], own_i, own_j, K.fold(args, partial) if K.folds else partial)
