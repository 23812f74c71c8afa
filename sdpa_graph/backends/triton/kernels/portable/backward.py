"""A backward region: each program takes a tile of keys through the queries of a head group.

Tiles are [key, query]. An accumulation that the region lacks has no width.
"""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels import lib
from sdpa_graph.backends.triton.kernels.portable.order import ranked_tile, through
from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, held_product, row


@triton.jit
def _features(WIDTH: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """The slice of an accumulation's features that this program takes."""
    return row(tl.program_id(0) % K.slices * WIDTH, WIDTH)


@triton.jit
def _dq_term(weight: tl.tensor, operand: tl.tensor, K: tl.constexpr) -> tl.tensor:
    zeros = tl.zeros([K.block_i, K.dq_width], tl.float32)
    if operand.dtype.is_fp8():
        # ptxas 12.8 can move an FP8 conversion past one of two uses. Negated, this one is not dK's.
        return -dot(tl.trans((-weight).to(K.dq_type)), operand, zeros, K)
    else:
        return dot(tl.trans(weight.to(K.dq_type)), operand, zeros, K)


@triton.jit
def _step(
    args: tl.tuple,
    own: tl.tuple,
    sums: tl.tuple,
    place: tl.tensor,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    u, b, h, first, s_columns, dp_columns, dq_operand = own
    dv, dk, largest = sums
    j = column(first, K.block_j)
    first_query = K.tile(args, b, h, first, place) * K.block_i
    queries, i = column(first_query, K.block_i), row(first_query, K.block_i)
    at = (args, b, h, j, queries)
    s = held_product(s_columns, at, K.s_columns, K.s_rows, K.s_steps, EDGE, K)
    dp = s
    if K.dp_steps:
        dp = held_product(dp_columns, at, K.dp_columns, K.dp_rows, K.dp_steps, EDGE, K)
    dv_weight, kept = K.first(args, u, b, h, i, j, 0, s, EDGE)
    if K.dv_width:
        dv_operand = K.dv_operand(args, b, h, queries, _features(K.dv_width, K), EDGE)
        dv = dot(dv_weight.to(K.dv_type), dv_operand, dv, K)
    dk_weight, dq_weight, watched, factor = K.second(args, u, b, h, i, j, 0, s, dp, kept, EDGE)

    # dQ's product comes first, so that its atomics go out while the last product runs.
    if K.dq_width:
        dq = _dq_term(dq_weight, dq_operand, K)
    if K.dk_width:
        dk_operand = K.dk_operand(args, b, h, queries, _features(K.dk_width, K), EDGE)
        dk = dot(dk_weight.to(K.dk_type), dk_operand, dk, K)
    if K.dq_width:
        K.add_dq(args, b, h, queries, _features(K.dq_width, K), dq)
    if K.has_amax:
        tile_largest = lib.row_max(tl.abs(watched)) * factor
        largest = tl.maximum(largest, tile_largest, tl.PropagateNan.ALL)
    return dv, dk, largest


@triton.jit
def backward_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, group, tile = ranked_tile(tl.program_id(0) // K.slices, sizes)
    first, first_head = tile * K.block_j, group * sizes.group
    j = column(first, K.block_j)
    s_columns = K.s_columns(args, b, first_head, j, row(0, K.s_width), True)
    dp_columns, dq_operand = s_columns, s_columns
    if K.dp_steps:
        dp_columns = K.dp_columns(args, b, first_head, j, row(0, K.dp_width), True)
    if K.dq_width:
        dq_operand = K.dq_operand(args, b, first_head, j, _features(K.dq_width, K), True)

    sums = (
        tl.zeros([K.block_j, K.dv_width if K.dv_width else 1], tl.float32),
        tl.zeros([K.block_j, K.dk_width if K.dk_width else 1], tl.float32),
        tl.zeros([K.block_j], tl.float32),
    )
    for member in range(sizes.group if K.has_groups else 1):
        h = first_head + member
        own = (K.uniforms(args, b, h), b, h, first, s_columns, dp_columns, dq_operand)
        places = K.bounds(args, b, h, first)
        sums = through(_step, args, own, sums, places, False, K)
        sums = through(_step, args, own, sums, places, True, K)

    dv, dk, largest = sums
    if K.dv_width:
        K.finish_dv(args, b, group, j, _features(K.dv_width, K), dv)
    if K.dk_width:
        K.finish_dk(args, b, group, j, _features(K.dk_width, K), dk)
    if K.has_amax:
        K.finish_amax(args, b, group, j, largest[:, None])
