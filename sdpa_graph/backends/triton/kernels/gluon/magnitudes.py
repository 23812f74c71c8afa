"""Maxima and largest magnitudes in a warpgroup's tile. They keep a NaN."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import by_thread
from sdpa_graph.backends.triton.kernels.state import Parts


@gluon.jit
def larger(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """The larger magnitude, or NaN. Written this way, it is one instruction."""
    PTX: gl.constexpr = "{ .reg .f32 x, y; abs.f32 x, $1; abs.f32 y, $2; max.NaN.f32 $0, x, y; }"
    return gl.inline_asm_elementwise(PTX, "=r,r,r", [x, y], gl.float32, True, 1)


@gluon.jit
def thread_amax(tile: gl.tensor) -> gl.tensor:
    """The largest magnitude among each thread's part of a row, which takes no shuffle."""
    return gl.reduce(gl.reduce(by_thread(tile), 3, larger), 1, larger)


@gluon.jit
def row_amax(per_thread: gl.tensor) -> gl.tensor:
    return gl.reduce(per_thread, 1, larger)


@gluon.jit
def higher(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.maximum(x, y, tl.PropagateNan.ALL)


@gluon.jit
def row_max_or_nan(slices: Parts) -> gl.tensor:
    tile = slices[0] if len(slices) == 1 else higher(slices[0], slices[1])
    per_thread = gl.reduce(gl.reduce(by_thread(tile), 3, higher), 1, higher)
    LAYOUT: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    return gl.convert_layout(gl.reduce(per_thread, 1, higher), LAYOUT, assert_trivial=True)
