"""Joins the parts of a split softmax. Its tiles are [query, part, feature]."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import own_tile, row
from sdpa_graph.backends.triton.kernels.softmax import LOG2_E, or_zero
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.auxiliary import CombineSpec


@triton.jit
def combine_kernel(args: Args, K: "CombineSpec") -> None:
    """One pass, so that a step's loads are all in flight together. An empty part changes no bit."""
    b, h, i, d = own_tile(args, K)
    zeros = tl.zeros([K.block_i, 1], tl.float32)
    acc, row_max = tl.zeros([K.block_i, K.block_j], tl.float32), zeros - float("inf")
    total, weight_max = zeros, zeros
    for step in range(K.steps(args)):
        parts = row(step * K.parts, K.parts)[:, :, None]
        sums, maxima, totals, weights = K.part(args, b, h, i[:, None, :], parts, d[:, None, :])
        new_max = tl.maximum(row_max, tl.max(maxima, 1))
        decay = tl.exp2((row_max - or_zero(new_max)) * LOG2_E)
        shares = tl.exp2((maxima - or_zero(new_max)[:, None, :]) * LOG2_E)
        acc = acc * decay + tl.sum(shares * sums, 1)
        total = total * decay + tl.sum(shares * totals, 1)
        weight_max, row_max = tl.maximum(weight_max * decay, tl.max(shares * weights, 1)), new_max
    K.finish(args, b, h, i, d, acc, row_max, total, weight_max)
