"""Helpers of the portable skeletons."""

from typing import NamedTuple, TypeVar

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.state import Args, Places
from sdpa_graph.nodes.specs.auxiliary import TiledSpec
from sdpa_graph.nodes.specs.portable import BackwardSpec, ForwardSpec, ProductSpec

State = TypeVar("State")


class Operands(NamedTuple):
    """The rows of a head that a product takes from its left and its right operand."""

    b: tl.tensor
    h: tl.tensor
    left: tl.tensor
    right: tl.tensor


@triton.jit
def column(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, SIZE) + first)[:, None]


@triton.jit
def row(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, SIZE) + first)[None, :]


@triton.jit
def own_tile(args: Args, K: "TiledSpec") -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return tile_of(args, K, tl.program_id(0))


@triton.jit
def tile_of(
    args: Args, K: "TiledSpec", number: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """(batch, head, rows, columns)."""
    b, h, row_tile, column_tile = K.work(args, number)
    return b, h, column(row_tile * K.block_i, K.block_i), row(column_tile * K.block_j, K.block_j)


@triton.jit
def dot(
    left: tl.tensor, right: tl.tensor, acc: tl.tensor, FP32_PRECISION: tl.constexpr
) -> tl.tensor:
    """FP8 units keep few bits of a running sum, so each tile's sum is added to `acc` in fp32."""
    if left.dtype.is_fp8():
        return tl.dot(left, right, acc, max_num_imprecise_acc=left.shape[1])
    elif left.dtype.is_int8():
        return acc + tl.dot(left, right, out_dtype=tl.int32).to(tl.float32)
    elif left.dtype.is_fp32():
        return tl.dot(left, right, acc, input_precision=FP32_PRECISION)
    else:
        return tl.dot(left, right, acc)


@triton.jit
def product(
    args: Args,
    at: Operands,
    held: "tl.tensor | None",
    PRODUCT: "ProductSpec",
    TRANSPOSED: tl.constexpr,
    EDGE: tl.constexpr,
    FP32_PRECISION: tl.constexpr,
) -> tl.tensor:
    """`held` is the left operand's first slice, which is of use if it is the only one."""
    LEFT: tl.constexpr = PRODUCT.columns if TRANSPOSED else PRODUCT.rows
    RIGHT: tl.constexpr = PRODUCT.rows if TRANSPOSED else PRODUCT.columns
    total = tl.zeros([at.left.shape[0], at.right.shape[0]], tl.float32)
    if held is not None and PRODUCT.steps == 1:
        right = RIGHT(args, at.b, at.h, at.right, row(0, PRODUCT.width), EDGE)
        total = dot(held, tl.trans(right), total, FP32_PRECISION)
    else:
        for step in range(PRODUCT.steps):
            d = row(step * PRODUCT.width, PRODUCT.width)
            left = LEFT(args, at.b, at.h, at.left, d, EDGE)
            right = RIGHT(args, at.b, at.h, at.right, d, EDGE)
            total = dot(left, tl.trans(right), total, FP32_PRECISION)
    return total


@triton.jit
def through(
    STEP: tl.constexpr,
    args: Args,
    own: "NamedTuple",
    state: "State",
    places: Places,
    EDGE: tl.constexpr,
    K: "ForwardSpec | BackwardSpec",
) -> "State":
    """Through the interior, or through the edges on both sides of it in one pipelined loop."""
    start, low, high, stop = places
    steps = low - start + stop - high if EDGE else high - low
    # Where a loop may take no step, ptxas can make each wgmma wait for the one before it.
    if steps > 0 if K.guards_loops else True:
        for step in range(steps):
            place = low + step
            if EDGE:
                place = start + step + tl.where(start + step < low, 0, high - low)
            state = STEP(args, own, state, place, EDGE, K)
    return state
