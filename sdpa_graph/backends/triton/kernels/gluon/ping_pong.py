"""Ping-pong: one consumer at a time passes a part of each step, so that their softmaxes alternate.

Named barriers do this without shared memory. Each joins a consumer and the one before it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Past those of Triton and of the votes.
_FIRST_BARRIER = gl.constexpr(12)


@gluon.constexpr_function
def _instruction(verb: str, barrier: int) -> str:
    return f"bar.{verb} {barrier}, 256; mov.b32 $0, 0;"


@gluon.jit
def wait(CONSUMER: gl.constexpr) -> None:
    PTX: gl.constexpr = _instruction("sync", _FIRST_BARRIER + CONSUMER)
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.jit
def signal_next(CONSUMER: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    PTX: gl.constexpr = _instruction("arrive", _FIRST_BARRIER + (CONSUMER + 1) % CONSUMERS)
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)
