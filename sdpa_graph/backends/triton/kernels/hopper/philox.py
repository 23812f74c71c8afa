"""The random bits of `kernels.philox`, in the layout of a warpgroup's tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.philox import bits, head_key, rotated, tile_words

__all__ = ["bits", "head_key", "tile_bits"]


@gluon.jit
def tile_bits(key: gl.tensor, i: gl.tensor, j: gl.tensor) -> gl.tensor:
    words = gl.convert_layout(tile_words(key, i, j), i.type.layout, assert_trivial=True)
    return rotated(words, i, j)
