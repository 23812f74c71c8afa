"""A forward region: each program takes a tile of queries through the keys that it can see."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.loops import own_tile
from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, held_product, row


@triton.jit
def _attend(
    args: tl.tuple,
    own: tl.tuple,
    state: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    u, b, h, first, d, q, dp_rows, factor = own
    rows, heaviest, acc = state
    i = column(first, K.block_i)
    for place in range(start, stop):
        first_key = K.tile(args, b, h, first, place) * K.block_j
        keys, j = column(first_key, K.block_j), row(first_key, K.block_j)
        at = (args, b, h, i, keys)
        s = held_product(q, at, K.s_rows, K.s_columns, K.s_steps, K)
        dp = s
        if K.dp_steps:
            dp = held_product(dp_rows, at, K.dp_rows, K.dp_columns, K.dp_steps, K)
        rows, e, decay = softmax.advance(rows, K.score(args, u, b, h, i, j, s, EDGE), factor, K)
        v = K.v(args, b, h, keys, d)
        weight = K.weight(args, u, b, h, i, j, s, dp, e, EDGE)
        if K.has_heaviest:
            heaviest = tl.maximum(heaviest * decay, tl.max(weight, 1))
        acc = dot(weight.to(K.weight_type), v, acc * decay[:, None], K)
    return rows, heaviest, acc


@triton.jit
def forward_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, row_tile, v_slice = own_tile(sizes)
    # Last rows first: under a causal mask they have the most work.
    first = (sizes.row_tiles - 1 - row_tile) * K.block_i
    i, d = column(first, K.block_i), row(v_slice * K.v_width, K.v_width)
    q, factor = (
        K.s_rows(args, b, h, i, row(0, K.s_width)),
        tl.cast(K.factor(args, b, h), tl.float32),
    )
    if factor <= 0.0:
        q = softmax.signed(q, factor)
    factor = softmax.positive(factor)
    dp_rows = K.dp_rows(args, b, h, i, row(0, K.dp_width)) if K.dp_steps else q
    own = (K.uniforms(args, b, h), b, h, first, d, q, dp_rows, factor)

    zeros = tl.zeros([K.block_i], tl.float32)
    state = (softmax.start(zeros), zeros, tl.zeros([K.block_i, K.v_width], tl.float32))
    start, low, high, stop = K.bounds(args, b, h, first)
    state = _attend(args, own, state, low, high, False, K)
    for side in range(2):
        edge_start, edge_stop = tl.where(side == 0, start, high), tl.where(side == 0, low, stop)
        state = _attend(args, own, state, edge_start, edge_stop, True, K)

    rows, heaviest, acc = state
    peak, total, unit = softmax.finish(rows, factor, K)
    K.finish(args, b, h, i, d, acc, peak[:, None], total[:, None], heaviest[:, None], unit[:, None])
