"""Skeletons for work outside regions: pointwise, reductions and matmul."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import column, dot, own_tile, row, tile_of
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.auxiliary import (
    MapSpec,
    MatmulSpec,
    ReductionSpec,
    SharedMapSpec,
    StridingMapSpec,
)


@triton.jit
def map_kernel(args: Args, K: "MapSpec") -> None:
    b, h, i, d = own_tile(args, K)
    K.body(args, b, h, i, d)


@triton.jit
def shared_map_kernel(args: Args, K: "SharedMapSpec") -> None:
    _shared_map(args, K, tl.program_id(0))


@triton.jit
def _shared_map(args: Args, K: "SharedMapSpec", number: tl.tensor) -> None:
    if number < K.count(args):
        b, h, i, d = tile_of(args, K.own, number)
        K.own.body(args, b, h, i, d)
    elif K.rest is not None:
        _shared_map(args, K.rest, number - K.count(args))


@triton.jit
def striding_map_kernel(args: Args, K: "StridingMapSpec") -> None:
    b, h, tile, _ = K.work(args, tl.program_id(0))
    stride, live_end, end = K.bounds(args, b, h)
    first, d = tile * K.block_i, row(0, K.block_j)
    while first < live_end:
        K.body(args, b, h, column(first, K.block_i), d)
        first += stride
    if K.vacant is not None:
        while first < end:
            K.vacant(args, b, h, column(first, K.block_i), d)
            first += stride


@triton.jit
def reduction_kernel(args: Args, K: "ReductionSpec") -> None:
    b, h, i, d = own_tile(args, K)
    partial = tl.zeros([K.block_i, K.block_j], tl.float32) + K.identity(args)
    for step in range(K.steps(args, b, h)):
        rows = column(step * K.block_i, K.block_i) if K.steps_down else i
        columns = d if K.fold is None or K.steps_down else row(step * K.block_j, K.block_j)
        partial = K.accumulate(args, b, h, rows, columns, step, partial)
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
