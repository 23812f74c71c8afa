"""A row's largest float, by its bits: an instruction compares three integers, but only two floats.

Floats that are not negative are ordered as their bits are, and the others the other way round.
The tensor cores' NaN counts as the largest.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import by_thread
from sdpa_graph.backends.triton.kernels.state import Parts

# As one statement, or LLVM would regroup them.
_OF_THREE = "{{ .reg .s32 m; {0}.s32 m, $1, $2; {0}.s32 $0, m, $3; }}"
_MAX, _MIN = gl.constexpr(_OF_THREE.format("max")), gl.constexpr(_OF_THREE.format("min"))


@gluon.jit
def _highest(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> Parts:
    return gl.inline_asm_elementwise(_MAX, "=r,r,r,r", [a, c, d], gl.int32, True, 1), b


@gluon.jit
def _lowest(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> Parts:
    return gl.inline_asm_elementwise(_MIN, "=r,r,r,r", [a, c, d], gl.int32, True, 1), b


@gluon.jit
def _as_floats(bits: gl.tensor, tile: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.SliceLayout(1, tile.type.layout)
    return gl.convert_layout(bits, LAYOUT, assert_trivial=True).to(gl.float32, bitcast=True)


@gluon.jit
def row_max_unless_negative(tile: gl.tensor) -> gl.tensor:
    """A row that is all negative gives its smallest number."""
    first, second = gl.reduce(gl.split(by_thread(tile.to(gl.int32, bitcast=True))), 1, _highest)
    return _as_floats(gl.max(gl.maximum(first, second), 1), tile)


@gluon.jit
def row_max_if_negative(tile: gl.tensor) -> gl.tensor:
    """Any other row gives one of its numbers."""
    first, second = gl.reduce(gl.split(by_thread(tile.to(gl.int32, bitcast=True))), 1, _lowest)
    return _as_floats(gl.min(gl.minimum(first, second), 1), tile)
