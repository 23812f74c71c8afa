"""Helpers of the portable skeletons."""

import triton
import triton.language as tl


@triton.jit
def column(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, SIZE) + first)[:, None]


@triton.jit
def row(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, SIZE) + first)[None, :]


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """FP8 units keep few bits of a running sum, so each tile's sum is added to `acc` in fp32."""
    if left.dtype.is_fp8():
        return tl.dot(left, right, acc, max_num_imprecise_acc=left.shape[1])
    elif left.dtype.is_fp32():
        return tl.dot(left, right, acc, input_precision=K.fp32_precision)
    else:
        return tl.dot(left, right, acc)


@triton.jit
def product(
    at: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """Of the rows that two hooks load, WIDTH features at a time."""
    args, b, h, left_rows, right_rows = at
    total = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    for step in range(STEPS):
        d = row(step * WIDTH, WIDTH)
        left, right = LEFT(args, b, h, left_rows, d, EDGE), RIGHT(args, b, h, right_rows, d, EDGE)
        total = dot(left, tl.trans(right), total, K)
    return total


@triton.jit
def held_product(
    held: tl.tensor,
    at: tl.tuple,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    STEPS: tl.constexpr,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """`held` is the left operand's first slice, which is of use if it is the only one."""
    if STEPS == 1:
        args, b, h, _, right_rows = at
        right = RIGHT(args, b, h, right_rows, row(0, held.shape[1]), EDGE)
        return dot(held, tl.trans(right), tl.zeros([held.shape[0], right.shape[0]], tl.float32), K)
    else:
        return product(at, LEFT, RIGHT, held.shape[1], STEPS, EDGE, K)
