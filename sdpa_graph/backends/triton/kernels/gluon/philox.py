"""The random bits of `kernels.philox`, in the layout of a warpgroup's tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.philox import bits, head_key, rotation, tile_words

__all__ = ["bits", "head_key", "tile_bits"]


@gluon.jit
def tile_bits(key: gl.tensor, i: gl.tensor, j: gl.tensor) -> gl.tensor:
    words = gl.convert_layout(tile_words(key, i, j), i.type.layout, assert_trivial=True)
    ROTATE: gl.constexpr = "shf.r.wrap.b32 $0, $1, $1, $2;"  # LLVM takes three instructions
    return gl.inline_asm_elementwise(ROTATE, "=r,r,r", [words, rotation(i, j)], gl.int32, True, 1)
