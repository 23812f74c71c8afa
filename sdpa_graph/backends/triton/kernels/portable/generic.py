"""Skeletons for work outside regions: pointwise, reductions and matmul."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, own_tile, row
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.auxiliary import MapSpec, MatmulSpec, ReductionSpec


@triton.jit
def map_kernel(args: Args, K: "MapSpec") -> None:
    b, h, i, d = own_tile(args, K)
    K.body(args, b, h, i, d)


@triton.jit
def reduction_kernel(args: Args, K: "ReductionSpec") -> None:
    b, h, i, d = own_tile(args, K)
    partial = tl.zeros([K.block_i, K.block_j], tl.float32) + K.identity(args)
    for step in range(K.steps(args)):
        columns = d if K.fold is None else row(step * K.block_j, K.block_j)
        partial = K.accumulate(args, b, h, i, columns, step, partial)
    K.finish(args, b, h, i, d, partial if K.fold is None else K.fold(args, partial))


@triton.jit
def matmul_kernel(args: Args, K: "MatmulSpec") -> None:
    b, h, i, d = own_tile(args, K)
    acc = tl.zeros([K.block_i, K.block_j], tl.float32)
    for step in range(K.steps(args)):
        left = K.left(args, b, h, i, row(step * K.block_k, K.block_k))
        right = K.right(args, b, h, column(step * K.block_k, K.block_k), d)
        acc = dot(left, right, acc, K.fp32_precision)
    K.finish(args, b, h, i, d, acc)
