"""`kernels.lib` for Gluon kernels, whose weights have 16 bits at most."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.lib import (
    atomic_add,
    atomic_amax,
    power,
    row_max,
    row_product,
    shift_left,
    shift_right,
)

__all__ = [
    "atomic_add",
    "atomic_amax",
    "power",
    "row_max",
    "row_product",
    "shift_left",
    "shift_right",
    "tanh",
]


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1)
