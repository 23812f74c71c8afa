"""A forward region: each program takes a tile of queries through the keys that it can see."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.loops import tile_ranges
from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, row


@triton.jit
def _attend(
    args: tl.tuple,
    own: tl.tuple,
    rows: tl.tuple,
    acc: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    u, b, h, i, q, factor = own
    for tile in range(start, stop):
        keys, j = column(tile * K.block_j, K.block_j), row(tile * K.block_j, K.block_j)
        k = K.k(args, b, h, keys, row(0, K.d_qk))
        s = dot(q, tl.trans(k), tl.zeros([K.block_i, K.block_j], tl.float32), K)
        rows, e, decay = softmax.advance(rows, K.score(args, u, b, h, i, j, s, EDGE), factor, K)
        v = K.v(args, b, h, keys, row(0, K.d_v))
        weight = K.weight(args, u, b, h, i, j, s, e, EDGE)
        acc = dot(weight.to(v.dtype), v, acc * decay[:, None], K)
    return rows, acc


@triton.jit
def forward_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    program = tl.program_id(0)
    head = program // sizes.row_tiles
    b, h = head // sizes.heads, head % sizes.heads
    # Last rows first: under a causal mask they have the most work.
    first = (sizes.row_tiles - 1 - program % sizes.row_tiles) * K.block_i
    i = column(first, K.block_i)
    q, factor = K.q(args, b, h, i, row(0, K.d_qk)), tl.cast(K.factor(args, b, h), tl.float32)
    if factor <= 0.0:
        q = softmax.signed(q, factor)
    factor = softmax.positive(factor)
    own = (K.uniforms(args, b, h), b, h, i, q, factor)

    rows = softmax.start(tl.zeros([K.block_i], tl.float32))
    acc = tl.zeros([K.block_i, K.d_v], tl.float32)
    start, low, high, stop = tile_ranges(args, b, h, first, K.block_i, K.block_j, K)
    rows, acc = _attend(args, own, rows, acc, low, high, False, K)
    for side in range(2):
        edge_start, edge_stop = tl.where(side == 0, start, high), tl.where(side == 0, low, stop)
        rows, acc = _attend(args, own, rows, acc, edge_start, edge_stop, True, K)

    peak, total, unit = softmax.finish(rows, factor, K)
    K.finish(args, b, h, i, row(0, K.d_v), acc, peak[:, None], total[:, None], unit[:, None])
