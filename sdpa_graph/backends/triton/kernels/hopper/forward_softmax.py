"""What a Hopper forward loop does with a tile between its products and its accumulation.

`rows` is (row_max, shift, totals, weight_max weights). The last two are kept for each of a row's
four threads, so the loop needs no shuffle for them.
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

# How far a thread's sum over one tile may rise above a row's max, before that is moved.
SLACK = gl.constexpr(256.0)


class Own(NamedTuple):
    """A warpgroup's queries, which start at `first`. `rows_count` finds them in their rings."""

    u: gl.tuple
    b: gl.tensor
    h: gl.tensor
    first: gl.tensor
    rows_count: gl.tensor
    factor: gl.tensor
    s_rows: gl.tuple
    dp_rows: gl.tuple


@gluon.jit
def _thread_sums(tile: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(by_thread(tile), 3), 1)


@gluon.jit
def _thread_maxima(tile: gl.tensor) -> gl.tensor:
    """Neighbours first: they lie in different register banks, and the chains are then short."""
    return gl.max(gl.max(by_thread(tile), 3), 1)


@gluon.jit
def _row_maxima(tile: gl.tensor) -> gl.tensor:
    maxima = gl.max(_thread_maxima(tile), 1)
    return gl.convert_layout(maxima, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def _indices(own: gl.tuple, tile: gl.tensor, s: gl.tensor, EDGE: gl.constexpr) -> gl.tuple:
    SCORES: gl.constexpr = s.type.layout
    return column(own.first, SCORES), streamed(tile * s.shape[1], s.shape[1], SCORES, EDGE)


@gluon.jit
def first_rows(s: gl.tensor) -> gl.tuple:
    zeros = gl.zeros([WARPGROUP_ROWS], gl.float32, gl.SliceLayout(1, s.type.layout))
    row_max, shift, _ = softmax.start(zeros)
    nothing = _thread_sums(gl.zeros_like(s))
    return row_max, shift, nothing, nothing


@gluon.jit
def score(
    args: gl.tuple,
    own: gl.tuple,
    u: gl.tuple,
    s: gl.tensor,
    tile: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tensor:
    if K.has_softmax:
        i, j = _indices(own, tile, s, EDGE)
        return K.score(args, u, own.b, own.h, i, j, s, EDGE)
    else:
        return s


@gluon.jit
def rise(own: gl.tuple, rows: gl.tuple, scores: gl.tensor, K: gl.constexpr) -> gl.tuple:
    """Takes in a tile's maxima. Returns (rows, the old sums' decay)."""
    if K.has_softmax:
        row_max, shift, totals, weight_max = rows
        risen, decay = softmax.rise((row_max, shift, totals), _row_maxima(scores), own.factor, K)
        return (risen[0], risen[1], totals, weight_max), decay
    else:
        return rows, gl.zeros_like(rows[0]) + 1.0


@gluon.jit
def exponentiate(
    own: gl.tuple, rows: gl.tuple, scores: gl.tensor, decay: gl.tensor, K: gl.constexpr
) -> gl.tuple:
    """The rest of the softmax: (rows, exponentials)."""
    if K.has_softmax:
        row_max, shift, totals, weight_max = rows
        e = softmax.exponentials(row_max, scores, own.factor, K)
        return (
            row_max,
            shift,
            gl.fma(totals, beside(decay, totals), _thread_sums(e)),
            weight_max,
        ), e
    else:
        return rows, scores


@gluon.jit
def exponentiate_as_before(
    args: gl.tuple,
    own: gl.tuple,
    u: gl.tuple,
    rows: gl.tuple,
    s: gl.tensor,
    tile: gl.tensor,
    K: gl.constexpr,
) -> gl.tuple:
    """An interior tile's exponentials under the maxima so far, and each thread's sums of them."""
    i, j = _indices(own, tile, s, False)
    slope, offset = softmax.moderate_exponent(rows[0], own.factor, K)
    e = K.exponential(args, u, own.b, own.h, i, j, s, slope, offset[:, None])
    return e, _thread_sums(e)


@gluon.jit
def exponentiate_again(
    args: gl.tuple,
    own: gl.tuple,
    u: gl.tuple,
    rows: gl.tuple,
    s: gl.tensor,
    tile: gl.tensor,
    first_try: gl.tensor,
    K: gl.constexpr,
) -> gl.tuple:
    """Moves the maxima of the rows whose sums were too large. Returns (rows, exponentials, decay).

    The other rows get the very same numbers again, so that no row's bits depend on its neighbours.
    """
    excess = gl.max(gl.where(first_try <= SLACK, 0, 1), 1)
    moves = gl.convert_layout(excess, gl.SliceLayout(1, s.type.layout), assert_trivial=True) > 0
    scores = score(args, own, u, s, tile, False, K)
    risen, decay = rise(own, rows, scores, K)
    row_max, shift = gl.where(moves, risen[0], rows[0]), gl.where(moves, risen[1], rows[1])
    e, decay = softmax.exponentials(row_max, scores, own.factor, K), gl.where(moves, decay, 1.0)
    if not K.has_plain_scores:
        e = gl.where(moves[:, None], e, exponentiate_as_before(args, own, u, rows, s, tile, K)[0])
    totals = gl.fma(rows[2], beside(decay, rows[2]), _thread_sums(e))
    return (row_max, shift, totals, rows[3]), e, decay


@gluon.jit
def weigh(
    args: gl.tuple,
    own: gl.tuple,
    u: gl.tuple,
    exponentiated: gl.tuple,
    products: gl.tuple,
    tile: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """(rows, fp32 weights)."""
    rows, e, decay = exponentiated
    row_max, shift, totals, weight_max = rows
    i, j = _indices(own, tile, e, EDGE)
    s, dp = products[0], products[-1]
    if K.has_softmax or EDGE:
        weights = K.weight(args, u, own.b, own.h, i, j, s, dp, e, EDGE)
    else:
        weights = K.quick_weight(args, u, own.b, own.h, i, j, s, dp)
    if K.has_weight_max:
        weight_max = gl.maximum(weight_max * beside(decay, weight_max), _thread_maxima(weights))
    return (row_max, shift, totals, weight_max), weights


@gluon.jit
def rounded(weights: gl.tensor, K: gl.constexpr) -> gl.tensor:
    return packed(as_operand(weights, K.weight_type, accumulator_layout(K.width, K.weight_type)))


@gluon.jit
def last_rows(own: gl.tuple, rows: gl.tuple, K: gl.constexpr) -> gl.tuple:
    """What the epilogue is told of each row: (row_max, total, weight_max weight, unit)."""
    row_max, shift, totals, weight_max = rows
    row_max, total, unit = softmax.finish((row_max, shift, gl.sum(totals, 1)), own.factor, K)
    return row_max, total, gl.max(weight_max, 1), unit
