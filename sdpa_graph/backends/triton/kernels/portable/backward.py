"""A backward region: each program takes a tile of keys through the queries of a head group.

Tiles are [key, query]. A matmul that the region lacks has no features.
"""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels import lib
from sdpa_graph.backends.triton.kernels.loops import key_tile, tile_ranges
from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, row


@triton.jit
def _accumulate(
    args: tl.tuple,
    own: tl.tuple,
    sums: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    u, b, h, j, s_columns, dp_columns, dq_operand = own
    dv, dk, largest = sums
    for tile in range(start, stop):
        queries, i = column(tile * K.block_i, K.block_i), row(tile * K.block_i, K.block_i)
        zeros = tl.zeros([K.block_j, K.block_i], tl.float32)
        s = dot(s_columns, tl.trans(K.s_rows(args, b, h, queries, row(0, K.s_features))), zeros, K)
        dp = zeros
        if K.dp_features:
            dp_rows = K.dp_rows(args, b, h, queries, row(0, K.dp_features))
            dp = dot(dp_columns, tl.trans(dp_rows), zeros, K)
        dv_weight, kept = K.first(args, u, b, h, i, j, 0, s, EDGE)
        dk_weight, dq_weight, watched, factor = K.second(args, u, b, h, i, j, 0, s, dp, kept, EDGE)

        if K.dv_features:
            dv_operand = K.dv_operand(args, b, h, queries, row(0, K.dv_features))
            dv = dot(dv_weight.to(dv_operand.dtype), dv_operand, dv, K)
        if K.dk_features:
            dk_operand = K.dk_operand(args, b, h, queries, row(0, K.dk_features))
            dk = dot(dk_weight.to(dk_operand.dtype), dk_operand, dk, K)
        if K.dq_features:
            dq = tl.zeros([K.block_i, K.dq_features], tl.float32)
            dq = dot(tl.trans(dq_weight.to(dq_operand.dtype)), dq_operand, dq, K)
            K.add_dq(args, b, h, queries, row(0, K.dq_features), dq)
        if K.has_amax:
            tile_largest = lib.row_max(tl.abs(watched)) * factor
            largest = tl.maximum(largest, tile_largest, tl.PropagateNan.ALL)
    return dv, dk, largest


@triton.jit
def backward_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, group, tile = key_tile(sizes)
    first, first_head = tile * K.block_j, group * sizes.group
    j = column(first, K.block_j)
    s_columns = K.s_columns(args, b, first_head, j, row(0, K.s_features))
    dp_columns, dq_operand = s_columns, s_columns
    if K.dp_features:
        dp_columns = K.dp_columns(args, b, first_head, j, row(0, K.dp_features))
    if K.dq_features:
        dq_operand = K.dq_operand(args, b, first_head, j, row(0, K.dq_features))

    sums = (
        tl.zeros([K.block_j, K.dv_features if K.dv_features else 1], tl.float32),
        tl.zeros([K.block_j, K.dk_features if K.dk_features else 1], tl.float32),
        tl.zeros([K.block_j], tl.float32),
    )
    for member in range(sizes.group):
        h = first_head + member
        own = (K.uniforms(args, b, h), b, h, j, s_columns, dp_columns, dq_operand)
        start, low, high, stop = tile_ranges(args, b, h, first, K.block_j, K.block_i, K)
        sums = _accumulate(args, own, sums, low, high, False, K)
        for side in range(2):
            edge_start, edge_stop = tl.where(side == 0, start, high), tl.where(side == 0, low, stop)
            sums = _accumulate(args, own, sums, edge_start, edge_stop, True, K)

    dv, dk, largest = sums
    if K.dv_features:
        K.finish_dv(args, b, group, j, row(0, K.dv_features), dv)
    if K.dk_features:
        K.finish_dk(args, b, group, j, row(0, K.dk_features), dk)
    if K.has_amax:
        K.finish_amax(args, j, largest[:, None])
