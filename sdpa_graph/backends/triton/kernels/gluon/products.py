"""Asynchronous matmuls over heads that are held in parts, since a side must be a power of two."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from sdpa_graph.backends.triton.kernels.gluon.layouts import WARPGROUP_ROWS, accumulator_layout
from sdpa_graph.backends.triton.kernels.state import Parts


@gluon.jit
def zero_tile(COLUMNS: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """An accumulator for operands of this type."""
    SUMS: gl.constexpr = gl.int32 if dtype.is_int8() else gl.float32
    return gl.zeros([WARPGROUP_ROWS, COLUMNS], SUMS, accumulator_layout(COLUMNS, dtype))


@gluon.jit
def zero_sums(PARTS: gl.constexpr, WIDTH: gl.constexpr, dtype: gl.constexpr) -> Parts:
    sums: Parts = ()
    for _ in gl.static_range(PARTS):
        sums = sums + (zero_tile(WIDTH, dtype),)
    return sums


@gluon.jit
def begin_product(left: Parts, right: Parts, START: gl.constexpr = 0) -> gl.base_value:
    """Of two sets of rows, plus a number."""
    total = zero_tile(right[0].shape[0], left[0].dtype)
    if START:  # anew each time, or LLVM would keep a tile of it in registers
        MOVE: gl.constexpr = "mov.b32 $0, $1;"
        total = gl.inline_asm_elementwise(MOVE, "=r,r", [total + START], total.dtype, False, 1)
    for part in gl.static_range(len(left)):
        turned = right[part].permute((1, 0))
        total = warpgroup_mma(
            left[part], turned, total, use_acc=part > 0 or START != 0, is_async=True
        )
    return total


@gluon.jit
def begin_accumulation(
    weights: gl.tensor, operand: Parts, sums: Parts, ADDS: gl.constexpr = True
) -> Parts:
    """An FP8 operand has been transposed, because wgmma cannot do that as it reads."""
    tokens: Parts = ()
    for part in gl.static_range(len(sums)):
        right = operand[part].permute((1, 0)) if weights.dtype.is_fp8() else operand[part]
        start = sums[part] if ADDS else gl.zeros_like(sums[part])
        token = warpgroup_mma(weights, right, start, use_acc=ADDS, is_async=True)
        tokens = tokens + (token,)
    return tokens


@gluon.jit
def finished(tokens: Parts, LATER: gl.constexpr = 0) -> Parts:
    """Their results. `LATER` matmuls were begun after them, and may go on."""
    if len(tokens) == 1:
        return (warpgroup_mma_wait(LATER, deps=tokens),)
    else:
        return warpgroup_mma_wait(LATER, deps=tokens)
