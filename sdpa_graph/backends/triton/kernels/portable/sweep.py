"""A second pass over a region: each program recomputes a run of tiles, and combines their terms."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import Operands, column, product, row
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.portable import SweepSpec

_SCAN = tl.constexpr(128)


@triton.jit
def _needed_steps(args: Args, K: "SweepSpec") -> tuple[tl.tensor, tl.tensor]:
    """From the first tile that the mask leaves to the last. A test in the loop would stall it."""
    steps, batches = K.steps(args), K.batches(args)
    start, stop = steps, tl.cast(0, tl.int32)
    for lowest in range(0, steps, _SCAN):
        step = tl.minimum(lowest + tl.arange(0, _SCAN), steps - 1)
        b, h, row_tile, column_tile = K.visit(args, tl.program_id(0), step)
        leftmost, _, _, end = K.bounds(args, tl.minimum(b, batches - 1), h, row_tile * K.block_i)
        is_needed = (b < batches) & (column_tile >= leftmost) & (column_tile < end)
        start = tl.minimum(start, tl.min(tl.where(is_needed, step, steps), 0))
        stop = tl.maximum(stop, tl.max(tl.where(is_needed, step + 1, 0), 0))
    return start, stop


@triton.jit
def _diagonal_start(distance: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first (i, j) whose difference is `distance`."""
    return tl.maximum(distance, 0), tl.maximum(-distance, 0)


@triton.jit
def _finish_diagonals(
    args: Args, b: tl.tensor, h: tl.tensor, corner: tl.tensor, partial: tl.tensor, K: "SweepSpec"
) -> None:
    """Rotating each column by its index turns diagonals into rows, two to a row."""
    r = column(0, K.block_i)
    source = r + row(0, K.block_j)
    rotated = tl.gather(partial, source % K.block_i, 0)
    for turn in tl.static_range(2):
        sums = tl.sum(tl.where(source // K.block_i == turn, rotated, 0), 1)[:, None]
        i, j = _diagonal_start(corner + r - turn * K.block_i)
        K.finish(args, b, h, i, j, sums)


@triton.jit
def sweep_kernel(args: Args, K: "SweepSpec") -> None:
    own_b, own_h, _, _ = K.work(args, tl.program_id(0))
    _, _, first_row, first_column = K.visit(args, tl.program_id(0), 0)
    own_i = column(first_row * K.block_i, K.block_i)
    own_j = row(first_column * K.block_j, K.block_j)
    i0, j0 = _diagonal_start(own_i - own_j)
    partial = tl.zeros([K.block_i, K.block_j], K.sum_type) + K.identity(args)
    start, stop = _needed_steps(args, K)
    for step in range(start, stop):
        b, h, row_tile, column_tile = K.visit(args, tl.program_id(0), step)
        i, first_key = column(row_tile * K.block_i, K.block_i), column_tile * K.block_j
        at = Operands(b, h, i, column(first_key, K.block_j))
        s = product(args, at, None, K.s, False, True, K.fp32_precision)
        dp = s if K.dp is None else product(args, at, None, K.dp, False, True, K.fp32_precision)
        partial = K.accumulate(args, b, h, i, row(first_key, K.block_j), i0, j0, s, dp, partial)
    if K.sums_diagonals:
        corner = first_row * K.block_i - first_column * K.block_j
        _finish_diagonals(args, own_b, own_h, corner, partial, K)
    else:
        total = partial if K.fold is None else K.fold(args, partial)
        K.finish(args, own_b, own_h, own_i, own_j, total)
