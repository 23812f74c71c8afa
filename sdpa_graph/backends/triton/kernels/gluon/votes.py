"""Votes among threads, in one instruction. A reduction would go through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Triton numbers its own barriers from 0, one for each role.
_FIRST_BARRIER = gl.constexpr(8)


@gluon.jit
def prepare_votes() -> None:
    """Gluon has no way from a tensor to a scalar, so a vote's outcome gets a register by name."""
    gl.inline_asm_elementwise(".reg .pred outcome; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _vote(barrier: int, limit: float) -> str:
    return (
        f"{{ .reg .pred upper, either; setp.gtu.f32 upper, $2, {limit:f};"
        f"setp.gtu.or.f32 either, $3, {limit:f}, upper;"
        f"bar.red.or.pred outcome, {barrier}, 128, either; }}"
    )


@gluon.jit
def any_above(per_thread: gl.tensor, LIMIT: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    """Of a number for each thread's part of a row. NaN counts as above."""
    gl.inline_asm_elementwise(
        _vote(_FIRST_BARRIER + CONSUMER, LIMIT), "=r,=r,r,r", [per_thread], gl.int32, False, 2
    )
    # It changes nothing, but a warp's own vote shows ptxas that its threads agree.
    return _warp_outcome()


@gluon.jit
def any_in_warp(per_row: gl.tensor) -> gl.tensor:
    """For a branch that each warp takes by itself, and which so must hold no barrier."""
    EITHER: gl.constexpr = (
        "{ .reg .pred upper; setp.ne.s32 upper, $2, 0; setp.ne.or.s32 outcome, $3, 0, upper; }"
    )
    gl.inline_asm_elementwise(EITHER, "=r,=r,r,r", [per_row.to(gl.int32)], gl.int32, False, 2)
    return _warp_outcome()


@gluon.jit
def _warp_outcome() -> gl.tensor:
    READ: gl.constexpr = (
        "{ .reg .pred p; vote.sync.any.pred p, outcome, -1; selp.b32 $0, 1, 0, p; }"
    )
    return gl.inline_asm_elementwise(READ, "=r", [], gl.int32, False, 1) != 0
