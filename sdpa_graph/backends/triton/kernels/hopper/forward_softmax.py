"""What a Hopper forward loop does with a tile between its products and its accumulation.

The sums and the largest weights among `RowStats` are kept for each of a row's four threads, so the
loop needs no shuffle for them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    as_operand,
    beside,
    by_thread,
    column,
    packed,
    streamed,
)
from sdpa_graph.backends.triton.kernels.state import Args, Parts, RowStats, Uniforms
from sdpa_graph.nodes.specs.hopper import ForwardSpec

# How far a thread's sum over one tile may rise above a row's max, before that is moved.
SLACK = gl.constexpr(256.0)


class Own(NamedTuple):
    """A consumer's queries, which start at `first`. `rows_count` finds them in their rings."""

    u: Uniforms
    b: gl.tensor
    h: gl.tensor
    first: gl.tensor
    rows_count: gl.tensor
    factor: gl.tensor
    s_rows: Parts
    dp_rows: Parts


class Descent(NamedTuple):
    """A consumer's places, from `top` down to `start`. Even empty rows take `top`, as an edge."""

    start: gl.tensor
    low: gl.tensor
    high: gl.tensor
    top: gl.tensor


@gluon.jit
def _thread_sums(tile: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(by_thread(tile), 3), 1)


@gluon.jit
def thread_maxima(tile: gl.tensor) -> gl.tensor:
    """Neighbours lie in different register banks, and the chains are then short."""
    return gl.max(gl.max(by_thread(tile), 3), 1)


@gluon.jit
def across_threads(maxima: gl.tensor, tile: gl.tensor) -> gl.tensor:
    """The maxima of the tile's rows."""
    return gl.convert_layout(
        gl.max(maxima, 1), gl.SliceLayout(1, tile.type.layout), assert_trivial=True
    )


@gluon.jit
def tile_indices(
    own: Own, tile: gl.tensor, s: gl.tensor, EDGE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    SCORES: gl.constexpr = s.type.layout
    return column(own.first, SCORES), streamed(tile * s.shape[1], s.shape[1], SCORES, EDGE)


@gluon.jit
def first_stats(s: gl.tensor) -> RowStats:
    zeros = gl.zeros([WARPGROUP_ROWS], gl.float32, gl.SliceLayout(1, s.type.layout))
    return softmax.start(zeros, _thread_sums(gl.zeros_like(s)))


@gluon.jit
def score(
    args: Args,
    own: Own,
    u: Uniforms,
    s: gl.tensor,
    tile: gl.tensor,
    EDGE: gl.constexpr,
    K: "ForwardSpec",
) -> gl.tensor:
    if K.loop.softmax is not None:
        i, j = tile_indices(own, tile, s, EDGE)
        return K.loop.softmax.score(args, u, own.b, own.h, i, j, tile * K.slice, s, EDGE)
    else:
        return s


@gluon.jit
def rise(
    own: Own, stats: RowStats, scores: gl.tensor, K: "ForwardSpec"
) -> tuple[RowStats, gl.tensor]:
    """Takes in a tile's maxima, and gives the old sums' decay."""
    if K.loop.softmax is not None:
        return softmax.rise(
            stats, across_threads(thread_maxima(scores), scores), own.factor, K.loop.softmax
        )
    else:
        return stats, gl.zeros_like(stats.max) + 1.0


@gluon.jit
def with_sums(stats: RowStats, sums: gl.tensor) -> RowStats:
    return RowStats(stats.max, stats.shift, sums, stats.weight_max)


@gluon.jit
def exponentiate(
    own: Own, stats: RowStats, scores: gl.tensor, decay: gl.tensor, K: "ForwardSpec"
) -> tuple[RowStats, gl.tensor]:
    """The rest of the softmax."""
    if K.loop.softmax is not None:
        e = softmax.exponentials(stats.max, scores, own.factor, K.loop.softmax)
        return with_sums(stats, gl.fma(stats.sum, beside(decay, stats.sum), _thread_sums(e))), e
    else:
        return stats, scores


@gluon.jit
def exponentiate_lazily(
    args: Args,
    own: Own,
    u: Uniforms,
    stats: RowStats,
    s: gl.tensor,
    tile: gl.tensor,
    K: "ForwardSpec",
) -> tuple[gl.tensor, gl.tensor]:
    """An interior tile's exponentials under the maxima so far, and each thread's sums of them."""
    assert K.loop.softmax is not None
    assert K.lazy_exponentials is not None
    i, j = tile_indices(own, tile, s, False)
    slope, offset = softmax.moderate_exponent(stats.max, own.factor, K.loop.softmax)
    e = K.lazy_exponentials(args, u, own.b, own.h, i, j, s, slope, offset[:, None])
    return e, _thread_sums(e)


@gluon.jit
def exponentiate_again(
    args: Args,
    own: Own,
    u: Uniforms,
    stats: RowStats,
    s: gl.tensor,
    tile: gl.tensor,
    first_try: gl.tensor,
    K: "ForwardSpec",
) -> tuple[RowStats, gl.tensor, gl.tensor]:
    """Moves the maxima of the rows whose sums were too large. Gives exponentials and a decay too.

    The other rows get the very same numbers again, so that no row's bits depend on its neighbours.
    """
    assert K.loop.softmax is not None
    excess = gl.max(gl.where(first_try <= SLACK, 0, 1), 1)
    moves = gl.convert_layout(excess, gl.SliceLayout(1, s.type.layout), assert_trivial=True) > 0
    scores = score(args, own, u, s, tile, False, K)
    risen, decay = rise(own, stats, scores, K)
    row_max, shift = (
        gl.where(moves, risen.max, stats.max),
        gl.where(moves, risen.shift, stats.shift),
    )
    e = softmax.exponentials(row_max, scores, own.factor, K.loop.softmax)
    decay = gl.where(moves, decay, 1.0)
    if not K.loop.softmax.has_plain_scores:
        e = gl.where(moves[:, None], e, exponentiate_lazily(args, own, u, stats, s, tile, K)[0])
    sums = gl.fma(stats.sum, beside(decay, stats.sum), _thread_sums(e))
    return RowStats(row_max, shift, sums, stats.weight_max), e, decay


@gluon.jit
def weigh(
    args: Args,
    own: Own,
    u: Uniforms,
    products: Parts,
    e: gl.tensor,
    tile: gl.tensor,
    EDGE: gl.constexpr,
    K: "ForwardSpec",
) -> gl.tensor:
    i, j = tile_indices(own, tile, e, EDGE)
    s, dp = products[0], products[-1]
    if K.loop.quick is not None and not EDGE:
        return K.loop.quick.weight(args, u, own.b, own.h, i, j, tile * K.slice, s, dp)
    else:
        return K.loop.weight(args, u, own.b, own.h, i, j, tile * K.slice, s, dp, e, EDGE)


@gluon.jit
def with_weights(
    stats: RowStats, weights: gl.tensor, decay: gl.tensor, K: "ForwardSpec"
) -> RowStats:
    if K.loop.softmax is not None and K.loop.softmax.has_weight_max:
        decayed = stats.weight_max * beside(decay, stats.weight_max)
        return RowStats(
            stats.max, stats.shift, stats.sum, gl.maximum(decayed, thread_maxima(weights))
        )
    else:
        return stats


@gluon.jit
def rounded(weights: gl.tensor, K: "ForwardSpec") -> gl.tensor:
    TYPE: gl.constexpr = K.loop.weight_type
    return packed(as_operand(weights, TYPE, accumulator_layout(K.width, TYPE)))
