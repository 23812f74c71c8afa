"""A forward region: each program takes a tile of queries through the keys that it can see."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.portable import pairs
from sdpa_graph.backends.triton.kernels.portable.checks import begin_scan, conclude
from sdpa_graph.backends.triton.kernels.portable.order import ranked_tile, through
from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, held_product, row


@triton.jit
def _step(
    args: tl.tuple,
    own: tl.tuple,
    state: tl.tuple,
    place: tl.tensor,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    u, b, h, first, d, q, dp_rows, factor, sign = own
    rows, weight_max, acc = state
    i, first_key = column(first, K.block_i), K.tile(args, b, h, first, place) * K.block_j
    keys, j = column(first_key, K.block_j), row(first_key, K.block_j)
    at = (args, b, h, i, keys)
    s = held_product(q, at, K.s_rows, K.s_columns, K.s_steps, EDGE, K)
    if EDGE and K.has_plain_scores:
        s *= sign
    dp = s
    if K.dp_steps:
        dp = held_product(dp_rows, at, K.dp_rows, K.dp_columns, K.dp_steps, EDGE, K)
    rows, e, decay = softmax.advance(rows, K.score(args, u, b, h, i, j, s, EDGE), factor, K)
    if EDGE or K.has_softmax:
        weight = K.weight(args, u, b, h, i, j, s, dp, e, EDGE)
    else:
        weight = K.quick_weight(args, u, b, h, i, j, s, dp)
    if K.has_weight_max:
        weight_max = tl.maximum(weight_max * decay, tl.max(weight, 1))
    weight, v = weight.to(K.weight_type), K.v(args, b, h, keys, d, EDGE)
    if K.has_pairs:
        return rows, weight_max, pairs.accumulation(weight, v, acc, decay[:, None], K)
    else:
        return rows, weight_max, dot(weight, v, acc * decay[:, None], K)


@triton.jit
def forward_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, rank = ranked_tile(tl.program_id(0) // K.slices, sizes)
    # Last rows first: under a causal mask they have the most work.
    first = (sizes.tiles - 1 - rank) * K.block_i
    own_slice = tl.program_id(0) % K.slices
    i, d = column(first, K.block_i), row(own_slice * K.v_width, K.v_width)
    q = K.s_rows(args, b, h, i, row(0, K.s_width), True)
    scanned = begin_scan(args, b, h, K)
    dp_rows = K.dp_rows(args, b, h, i, row(0, K.dp_width), True) if K.dp_steps else q
    u, factor = K.uniforms(args, b, h), tl.cast(K.factor(args, b, h), tl.float32)
    sign = tl.where(factor < 0.0, -1.0, tl.where(factor == 0.0, 0.0, 1.0))
    factor = softmax.positive(factor)
    if K.has_pairs:
        v_d = row(own_slice * (K.v_width // 2), K.v_width // 2)
        acc = (tl.zeros([K.block_i, K.v_width // 2], tl.float32),) * 2
    else:
        v_d, acc = d, tl.zeros([K.block_i, K.v_width], tl.float32)
    own = (u, b, h, first, v_d, q, dp_rows, factor, sign)

    zeros = tl.zeros([K.block_i], tl.float32)
    state = (softmax.start(zeros), zeros, acc)
    start, low, high, stop = K.bounds(args, b, h, first)
    if K.has_interior:
        # Only edges give the scores their factor's sign, or take weights as they are written.
        if K.has_softmax:
            high = tl.where(sign > 0.0, high, low)
        else:
            doubt = tl.max(zeros[:, None] + K.doubt(args, u, b, h, i))
            high = tl.where(doubt == 0.0, high, low)
        state = through(_step, args, own, state, (start, low, high, stop), False, K)
    else:
        high = low
    rows, weight_max, acc = through(_step, args, own, state, (start, low, high, stop), True, K)
    if K.has_pairs:
        acc = tl.interleave(acc[0], acc[1])
    row_max, total, unit = softmax.finish(rows, factor, K)
    row_max, total, weight_max, unit = (
        row_max[:, None],
        total[:, None],
        weight_max[:, None],
        unit[:, None],
    )
    K.finish(
        args, b, h, i, d, acc, row_max, total, weight_max, unit, conclude(args, b, h, scanned, K)
    )
