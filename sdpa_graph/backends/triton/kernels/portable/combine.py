"""Joins the parts of a split softmax: each program takes one query, and its parts in order."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.loops import own_tile
from sdpa_graph.backends.triton.kernels.portable.tiles import column, row
from sdpa_graph.backends.triton.kernels.softmax import LOG2_E, or_zero


@triton.jit
def combine_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, query, _ = own_tile(sizes)
    i, d = column(query, 1), row(0, K.width)
    zeros = tl.zeros([K.parts, 1], tl.float32)
    peaks = zeros + float("-inf")
    for step in range(sizes.steps):
        peaks = tl.maximum(peaks, K.peaks(args, b, h, i, column(step * K.parts, K.parts)))
    peak = tl.max(peaks, 0)[:, None]

    sums, totals, weights = tl.zeros([K.parts, K.width], tl.float32), zeros, zeros
    for step in range(sizes.steps):
        parts = column(step * K.parts, K.parts)
        decay = tl.exp2((K.peaks(args, b, h, i, parts) - or_zero(peak)) * LOG2_E)
        acc, total, heaviest = K.sums(args, b, h, i, parts, d)
        sums += decay * acc
        totals += decay * total
        weights = tl.maximum(weights, decay * heaviest)
    acc, total = tl.sum(sums, 0)[None, :], tl.sum(totals, 0)[:, None]
    K.finish(args, b, h, i, d, acc, peak, total, tl.max(weights, 0)[:, None])
