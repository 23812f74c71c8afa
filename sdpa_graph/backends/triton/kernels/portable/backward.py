"""A backward region: each program takes a tile of keys through the queries of a head group.

Tiles are [key, query].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels import lib
from sdpa_graph.backends.triton.kernels.portable.tiles import (
    Operands,
    column,
    dot,
    product,
    row,
    through,
)
from sdpa_graph.backends.triton.kernels.state import Args, Places, Uniforms
from sdpa_graph.nodes.specs.portable import BackwardSpec, KeyGradient, QueryGradient


class Own(NamedTuple):
    """A program's keys, for one head, and the `slice` of the results' features that it takes."""

    u: Uniforms
    b: tl.tensor
    h: tl.tensor
    first: tl.tensor
    slice: tl.tensor
    s_columns: tl.tensor
    dp_columns: tl.tensor
    dq_operand: tl.tensor


class Sums(NamedTuple):
    dv: tl.tensor
    dk: tl.tensor
    largest: tl.tensor


@triton.jit
def _features(own_slice: tl.tensor, GRADIENT: "KeyGradient | QueryGradient") -> tl.tensor:
    return row(own_slice * GRADIENT.width, GRADIENT.width)


@triton.jit
def _zeros(GRADIENT: "KeyGradient | None", K: "BackwardSpec") -> tl.tensor:
    return tl.zeros([K.block_j, 1 if GRADIENT is None else GRADIENT.width], tl.float32)


@triton.jit
def _dq_term(
    weight: tl.tensor, operand: tl.tensor, DQ: "QueryGradient", K: "BackwardSpec"
) -> tl.tensor:
    zeros = tl.zeros([K.block_i, DQ.width], tl.float32)
    if operand.dtype.is_fp8():
        # ptxas 12.8 can move an FP8 conversion past one of two uses. Negated, this one is not dK's.
        return -dot(tl.trans((-weight).to(DQ.weight_type)), operand, zeros, K.fp32_precision)
    else:
        return dot(tl.trans(weight.to(DQ.weight_type)), operand, zeros, K.fp32_precision)


@triton.jit
def _step(
    args: Args, own: Own, sums: Sums, place: tl.tensor, EDGE: tl.constexpr, K: "BackwardSpec"
) -> Sums:
    u, b, h, j = own.u, own.b, own.h, column(own.first, K.block_j)
    dv, dk, largest = sums
    first_query = K.loop.tile(args, b, h, own.first, place) * K.block_i
    queries, i = column(first_query, K.block_i), row(first_query, K.block_i)
    at = Operands(b, h, j, queries)
    s = product(args, at, own.s_columns, K.s, True, EDGE, K.fp32_precision)
    dp = (
        s if K.dp is None else product(args, at, own.dp_columns, K.dp, True, EDGE, K.fp32_precision)
    )
    dv_weight, kept = K.loop.first(args, u, b, h, i, j, 0, s, EDGE)
    if K.dv is not None:
        dv_operand = K.dv.operand(args, b, h, queries, _features(own.slice, K.dv), EDGE)
        dv = dot(dv_weight.to(K.dv.weight_type), dv_operand, dv, K.fp32_precision)
    found = K.loop.second(args, u, b, h, i, j, 0, s, dp, kept, EDGE)
    dk_weight, dq_weight, watched, factor, summed = found

    # dQ's product comes first, so that its atomics go out while the last product runs.
    if K.dq is not None:
        dq = _dq_term(dq_weight, own.dq_operand, K.dq, K)
    if K.dk is not None:
        dk_operand = K.dk.operand(args, b, h, queries, _features(own.slice, K.dk), EDGE)
        dk = dot(dk_weight.to(K.dk.weight_type), dk_operand, dk, K.fp32_precision)
    if K.dq is not None:
        K.dq.add(args, b, h, queries, _features(own.slice, K.dq), dq)
    if K.loop.finish_amax is not None:
        tile_largest = lib.row_max(tl.abs(watched)) * factor
        largest = tl.maximum(largest, tile_largest, tl.PropagateNan.ALL)
    if K.loop.row_sum is not None:
        if K.loop.row_sum.is_needed(args, u, b, h) & (own.slice == 0):  # every slice has the tile
            K.loop.row_sum.add(args, b, h, i, tl.sum(summed[0], 0)[None, :] * summed[1])
    return Sums(dv, dk, largest)


@triton.jit
def backward_kernel(args: Args, K: "BackwardSpec") -> None:
    b, group, tile, own_slice = K.work(args, tl.program_id(0))
    first, first_head = tile * K.block_j, group * K.group(args)
    j = column(first, K.block_j)
    s_columns = K.s.columns(args, b, first_head, j, row(0, K.s.width), True)
    dp_columns, dq_operand = s_columns, s_columns
    if K.dp is not None:
        dp_columns = K.dp.columns(args, b, first_head, j, row(0, K.dp.width), True)
    if K.dq is not None:
        dq_operand = K.dq.operand(args, b, first_head, j, _features(own_slice, K.dq), True)

    sums = Sums(_zeros(K.dv, K), _zeros(K.dk, K), tl.zeros([K.block_j], tl.float32))
    for member in range(K.group(args)):
        h = first_head + member
        own = Own(K.uniforms(args, b, h), b, h, first, own_slice, s_columns, dp_columns, dq_operand)
        start, low, high, stop = K.loop.bounds(args, b, h, first)
        sums = through(_step, args, own, sums, Places(start, low, high, stop), False, K)
        sums = through(_step, args, own, sums, Places(start, low, high, stop), True, K)

    if K.dv is not None:
        K.dv.finish(args, b, group, j, _features(own_slice, K.dv), sums.dv)
    if K.dk is not None:
        K.dk.finish(args, b, group, j, _features(own_slice, K.dk), sums.dk)
    if K.loop.finish_amax is not None:
        K.loop.finish_amax(args, b, group, j, sums.largest[:, None])
