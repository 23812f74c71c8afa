"""Helpers of the portable skeletons."""

import triton
import triton.language as tl


@triton.jit
def column(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (first + tl.arange(0, SIZE))[:, None]


@triton.jit
def row(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (first + tl.arange(0, SIZE))[None, :]


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """FP8 units keep few bits of a running sum, so each tile's sum is added to `acc` in fp32."""
    if left.dtype.is_fp8():
        return tl.dot(left, right, acc, max_num_imprecise_acc=left.shape[1])
    elif left.dtype.is_fp32():
        return tl.dot(left, right, acc, input_precision=K.fp32_precision)
    else:
        return tl.dot(left, right, acc)
