"""Warpgroups take turns at a part of each step, so that their softmaxes fall at different times.

Named barriers do this without shared memory. Each joins a warpgroup and the one before it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Past those of Triton and of the votes.
_FIRST_BARRIER = gl.constexpr(12)


@gluon.constexpr_function
def _instruction(verb: str, barrier: int) -> str:
    return f"bar.{verb} {barrier}, 256; mov.b32 $0, 0;"


@gluon.jit
def await_turn(GROUP: gl.constexpr) -> None:
    PTX: gl.constexpr = _instruction("sync", _FIRST_BARRIER + GROUP)
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.jit
def pass_turn(GROUP: gl.constexpr, K: gl.constexpr) -> None:
    PTX: gl.constexpr = _instruction("arrive", _FIRST_BARRIER + (GROUP + 1) % K.warpgroups)
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)
