"""Coarse weights on Hopper: an e4m3 weight's bits are its exponent, in eighths of a binade."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import WARPGROUP_ROWS, in_operand_order
from sdpa_graph.backends.triton.kernels.lib import ROUND_FOUR
from sdpa_graph.backends.triton.kernels.state import Parts

_FOUR_BYTES = gl.constexpr(ROUND_FOUR.format("u8"))
# The sums of a word's two pairs, in fp16.
_WIDEN_FOUR = gl.constexpr(
    "{ .reg .b16 a, b; .reg .b32 x, y; mov.b32 {a, b}, $4;"
    "cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b; add.f16x2 $0, x, y;"
    "mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; }"
)
_ADD_OWN_HALVES = gl.constexpr(
    "{ .reg .f16 a, b; mov.b32 {a, b}, $1; add.f16 a, a, b; cvt.f32.f16 $0, a; }"
)


@gluon.jit
def from_eighths(slices: Parts, ACCUMULATOR: gl.constexpr) -> gl.tensor:
    """The operand of the next product. None may be over 126, and below 1 a weight is zero."""
    eighths = slices[0]
    if len(slices) > 1:
        both = gl.join(slices[0], slices[1]).permute((0, 2, 1))
        eighths = both.reshape([WARPGROUP_ROWS, 2 * eighths.shape[1]])
    ordered = in_operand_order(eighths, ACCUMULATOR)
    bits = gl.inline_asm_elementwise(_FOUR_BYTES, "=r,r,r,r,r", [ordered], gl.int8, True, 4)
    return bits.to(gl.float8e4nv, bitcast=True)


@gluon.jit
def _add_halves(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("add.f16x2 $0, $1, $2;", "=r,r,r", [x, y], gl.int32, True, 1)


@gluon.jit
def thread_sums(weights: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Of each thread's part of a row, which is at most 64 weights of 256, and so fits fp16."""
    pairs = gl.inline_asm_elementwise(_WIDEN_FOUR, "=r,=r,=r,=r,r", [weights], gl.int32, True, 4)
    words = gl.sum(pairs.reshape([WARPGROUP_ROWS, weights.shape[1] // 16, 4, 4]), 3)
    halves = gl.reduce(words, 1, _add_halves)
    sums = gl.inline_asm_elementwise(_ADD_OWN_HALVES, "=r,r", [halves], gl.float32, True, 1)
    return gl.convert_layout(sums, like.type.layout, assert_trivial=True)
