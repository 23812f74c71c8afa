"""A forward region: each program takes a tile of queries through the keys that it can see."""

from typing import NamedTuple

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels import coarse_softmax, lib, softmax
from sdpa_graph.backends.triton.kernels.portable import pairs
from sdpa_graph.backends.triton.kernels.portable.checks import begin_scan, conclude
from sdpa_graph.backends.triton.kernels.portable.tiles import (
    Operands,
    column,
    dot,
    product,
    row,
    through,
)
from sdpa_graph.backends.triton.kernels.state import Args, Parts, Places, RowStats, Uniforms
from sdpa_graph.nodes.specs.portable import ForwardSpec


class Own(NamedTuple):
    """A program's queries, and the features `d` of the operand that it takes."""

    u: Uniforms
    b: tl.tensor
    h: tl.tensor
    first: tl.tensor
    d: tl.tensor
    s_rows: tl.tensor
    dp_rows: tl.tensor
    factor: tl.tensor
    sign: tl.tensor


class State(NamedTuple):
    stats: RowStats
    acc: "tl.tensor | Parts"


@triton.jit
def _step(
    args: Args, own: Own, state: State, place: tl.tensor, EDGE: tl.constexpr, K: "ForwardSpec"
) -> State:
    first_key = K.loop.tile(args, own.b, own.h, own.first, place) * K.block_j
    at = Operands(own.b, own.h, column(own.first, K.block_i), column(first_key, K.block_j))
    s = product(args, at, own.s_rows, K.s, False, EDGE, K.fp32_precision)
    dp = s if K.dp is None else product(args, at, own.dp_rows, K.dp, False, EDGE, K.fp32_precision)
    if K.loop.softmax is not None and K.loop.softmax.coarse is not None:
        return _coarse_step(args, own, state, first_key, s, EDGE, K)
    else:
        return _exact_step(args, own, state, first_key, s, dp, EDGE, K)


@triton.jit
def _coarse_step(
    args: Args,
    own: Own,
    state: State,
    first_key: tl.tensor,
    s: tl.tensor,
    EDGE: tl.constexpr,
    K: "ForwardSpec",
) -> State:
    assert K.loop.softmax is not None
    assert K.loop.softmax.coarse is not None
    u, b, h, stats = own.u, own.b, own.h, state.stats
    i, j = column(own.first, K.block_i), row(first_key, K.block_j)
    scores = K.loop.softmax.score(args, u, b, h, i, j, first_key, s, EDGE)
    tile_max = tl.max(scores, 1)
    peak = coarse_softmax.peak_of(tile_max, K.loop.softmax.coarse)
    shift, decay = coarse_softmax.rise(stats.shift, peak)
    share = coarse_softmax.share_of(peak, shift)
    e = lib.coarse_exp(scores - softmax.or_zero(peak)[:, None]) * 2.0**K.loop.softmax.headroom_bits
    row_sum = tl.fma(stats.sum, decay, tl.sum(e, 1) * share)
    weight = K.loop.weight(args, u, b, h, i, j, first_key, s, s, e, EDGE).to(K.loop.weight_type)
    operand = K.operand(args, b, h, column(first_key, K.block_j), own.d, EDGE)
    sums = dot(weight, operand, tl.zeros_like(state.acc), K.fp32_precision)
    share *= K.loop.softmax.coarse.operand_factor(args, u, b, h, first_key)
    acc = tl.fma(sums, share[:, None], state.acc * decay[:, None])
    return State(RowStats(tl.maximum(stats.max, tile_max), shift, row_sum, stats.weight_max), acc)


@triton.jit
def _exact_step(
    args: Args,
    own: Own,
    state: State,
    first_key: tl.tensor,
    s: tl.tensor,
    dp: tl.tensor,
    EDGE: tl.constexpr,
    K: "ForwardSpec",
) -> State:
    u, b, h, stats = own.u, own.b, own.h, state.stats
    i, j = column(own.first, K.block_i), row(first_key, K.block_j)
    if K.loop.softmax is not None:
        if EDGE and K.loop.softmax.has_plain_scores:
            s *= own.sign
        scores = K.loop.softmax.score(args, u, b, h, i, j, first_key, s, EDGE)
        stats, decay = softmax.rise(stats, tl.max(scores, 1), own.factor, K.loop.softmax)
        e = softmax.exponentials(stats.max, scores, own.factor, K.loop.softmax)
        row_sum, weight_max = tl.fma(stats.sum, decay, tl.sum(e, 1)), stats.weight_max
        weight = K.loop.weight(args, u, b, h, i, j, first_key, s, dp, e, EDGE)
        if K.loop.softmax.has_weight_max:
            weight_max = tl.maximum(weight_max * decay, tl.max(weight, 1))
        stats = RowStats(stats.max, stats.shift, row_sum, weight_max)
    else:
        decay = stats.sum + 1.0
        if K.loop.quick is not None and not EDGE:
            weight = K.loop.quick.weight(args, u, b, h, i, j, first_key, s, dp)
        else:
            weight = K.loop.weight(args, u, b, h, i, j, first_key, s, dp, s, EDGE)
    keys = column(first_key, K.block_j)
    weight, operand = weight.to(K.loop.weight_type), K.operand(args, b, h, keys, own.d, EDGE)
    if K.pairs is not None:
        return State(stats, pairs.accumulate(weight, operand, state.acc, decay[:, None], K.pairs))
    else:
        return State(stats, dot(weight, operand, state.acc * decay[:, None], K.fp32_precision))


@triton.jit
def forward_kernel(args: Args, K: "ForwardSpec") -> None:
    b, h, tile, own_slice = K.work(args, tl.program_id(0))
    first = tile * K.block_i
    i, d = column(first, K.block_i), row(own_slice * K.width, K.width)
    s_rows = K.s.rows(args, b, h, i, row(0, K.s.width), True)
    scanned = begin_scan(args, b, h, K.checks)
    dp_rows = s_rows if K.dp is None else K.dp.rows(args, b, h, i, row(0, K.dp.width), True)
    u, factor = K.uniforms(args, b, h), softmax.factor_of(args, b, h, K.loop.softmax)
    sign = tl.where(factor < 0.0, -1.0, tl.where(factor == 0.0, 0.0, 1.0))
    factor = softmax.positive(factor)
    if K.pairs is not None:
        operand_d = row(own_slice * (K.width // 2), K.width // 2)
        acc = (tl.zeros([K.block_i, K.width // 2], tl.float32),) * 2
    else:
        operand_d, acc = d, tl.zeros([K.block_i, K.width], tl.float32)
    own = Own(u, b, h, first, operand_d, s_rows, dp_rows, factor, sign)

    zeros = tl.zeros([K.block_i], tl.float32)
    state = State(softmax.start(zeros, zeros), acc)
    start, low, high, stop = K.loop.bounds(args, b, h, first)
    if K.has_interior:
        # Only edges give the scores their factor's sign, or take weights as they are written.
        if K.loop.quick is not None:
            doubt = tl.max(zeros[:, None] + K.loop.quick.doubt(args, u, b, h, i))
            high = tl.where(doubt == 0.0, high, low)
        else:
            high = tl.where(sign > 0.0, high, low)
        state = through(_step, args, own, state, Places(start, low, high, stop), False, K)
    else:
        high = low
    stats, sums = through(_step, args, own, state, Places(start, low, high, stop), True, K)
    if K.pairs is not None:
        sums = tl.interleave(sums[0], sums[1])
    row_max, unit = softmax.finish(stats, factor, K.loop.softmax)
    row_max, unit = row_max[:, None], unit[:, None]
    total, weight_max = stats.sum[:, None], stats.weight_max[:, None]
    found = conclude(args, b, h, scanned, K.checks)
    K.finish(args, b, h, i, d, sums, row_max, total, weight_max, unit, found)
