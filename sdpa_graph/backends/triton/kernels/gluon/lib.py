"""`kernels.lib` for Gluon kernels, whose weights have 16 bits at most."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.lib import (
    atomic_add,
    atomic_amax,
    coarse_exp,
    from_fraction,
    from_int8,
    pow2_ceil,
    power,
    row_max,
    row_product,
    shift_left,
    shift_right,
    to_int8,
)

__all__ = [
    "atomic_add",
    "atomic_amax",
    "coarse_exp",
    "from_binades",
    "from_int8",
    "pow2_ceil",
    "power",
    "row_max",
    "row_product",
    "shift_left",
    "shift_right",
    "tanh",
    "to_int8",
]


@gluon.jit
def from_binades(x: gl.tensor) -> gl.tensor:
    """The clamp becomes a flag of the FMA that made `x`."""
    PTX: gl.constexpr = "cvt.sat.f32.f32 $0, $1;"
    return from_fraction(gl.inline_asm_elementwise(PTX, "=r,r", [x], gl.float32, True, 1))


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], gl.float32, True, 1)
