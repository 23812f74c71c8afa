"""A sum along the keys in the Hopper backward loops, whose tiles are [key, query].

Each warp adds up its own 16 keys, and adds that to workspace by itself, so none waits for another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import row
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import QUERIES
from sdpa_graph.backends.triton.kernels.state import Args, Parts, Piece, Uniforms
from sdpa_graph.nodes.specs.loops import RowSumSpec


@gluon.constexpr_function
def _swap(rows_apart: int) -> str:
    """Four lanes share a row."""
    return f"shfl.sync.bfly.b32 $0, $1, {4 * rows_apart}, 31, -1;"


@gluon.jit
def _halved(sums: gl.tensor, zero: gl.tensor, APART: gl.constexpr) -> gl.tensor:
    """Of two rows so far apart, the first takes both ones' left half, and the second the right.

    Three of these take 14 shuffles, where a reduction would take 48 and give eight lanes each sum.
    """
    left, right = gl.split(sums.reshape([32, 2, sums.shape[1] // 2]).permute((0, 2, 1)))
    rows = gl.arange(0, 32, gl.SliceLayout(1, left.type.layout)) + zero
    is_second = (rows & APART)[:, None] != 0
    given = gl.where(is_second, left, right)
    taken = gl.inline_asm_elementwise(_swap(APART), "=r,r", [given], gl.float32, False, 1)
    return gl.where(is_second, right, left) + taken


@gluon.jit
def _sums_of_warps(tile: gl.tensor, zero: gl.tensor) -> gl.tensor:
    """As [warp, query]. A thread holds keys r and r + 8, and is left with two queries."""
    upper, lower = gl.split(tile.reshape([4, 2, 8, QUERIES]).permute((0, 2, 3, 1)))
    sums = (upper + lower).reshape([32, QUERIES])
    return _halved(_halved(_halved(sums, zero, 4), zero, 2), zero, 1).reshape([4, QUERIES])


@gluon.jit
def _add(args: Args, queries: Piece, sums: gl.tensor, SUM: "RowSumSpec") -> None:
    LAYOUT: gl.constexpr = sums.type.layout
    warp = gl.arange(0, 4, gl.SliceLayout(1, LAYOUT))[:, None]
    i = row(queries.first, QUERIES, LAYOUT) + warp * 0  # an address for each term
    SUM.add(args, queries.b, queries.h, i, sums)


@gluon.jit
def add_row_sum(
    args: Args,
    u: Uniforms,
    queries: Piece,
    summed: Parts,
    zero: gl.tensor,
    EDGE: gl.constexpr,
    SUM: "RowSumSpec | None",
) -> None:
    """`summed` is a tile and its factor.

    LLVM cannot tell that `zero` is 0. It would hoist the lanes' tests, which then spill.
    """
    if SUM is not None:
        is_needed = SUM.is_needed(args, u, queries.b, queries.h)
        if EDGE:  # beside a branch, LLVM would pack its comparisons into words, and spill
            sums = _sums_of_warps(summed[0], zero) * summed[1]
            _add(args, queries, gl.where(is_needed, sums, 0.0), SUM)
        elif is_needed:
            _add(args, queries, _sums_of_warps(summed[0], zero) * summed[1], SUM)
