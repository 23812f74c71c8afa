"""Moves the bulk of dK and dV out of their accumulators every so many steps.

FP8 wgmma keeps about 14 bits of a running sum, so terms of one sign stop adding up after some
thousands of queries. What is carried has 16 bits, and what its rounding loses stays behind. A
thread reads back only what it wrote itself.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.layouts import WARPGROUP_ROWS, column, opaque, row
from sdpa_graph.backends.triton.kernels.gluon.memory import allocate
from sdpa_graph.backends.triton.kernels.state import Args, Parts
from sdpa_graph.nodes.specs.hopper import Carry


@gluon.jit
def allocate_carry(CARRY: "Carry | None") -> Parts:
    """Its shared memory, if it has any."""
    if CARRY is not None and CARRY.memory is not None:
        return (allocate(CARRY.memory),)
    else:
        return ()


@gluon.jit
def _place(
    like: gl.tensor, BAND: gl.constexpr, PART: gl.constexpr, CARRY: "Carry"
) -> tuple[gl.tensor, gl.tensor]:
    LAYOUT: gl.constexpr = like.type.layout
    first = opaque(gl.program_id(0) * CARRY.rows + BAND * WARPGROUP_ROWS)
    return column(first, LAYOUT), row(PART * like.shape[1], like.shape[1], LAYOUT)


@gluon.jit
def _read(
    args: Args, memory: Parts, sums: Parts, BAND: gl.constexpr, PART: gl.constexpr, CARRY: "Carry"
) -> gl.tensor:
    if CARRY.read is None:
        return memory[0].index(BAND * len(sums) + PART).load(sums[PART].type.layout)
    else:
        j, d = _place(sums[PART], BAND, PART, CARRY)
        return CARRY.read(args, j, d)


@gluon.jit
def _write(args: Args, memory: Parts, carried: Parts, BAND: gl.constexpr, CARRY: "Carry") -> None:
    for n in gl.static_range(len(carried)):
        if CARRY.write is None:
            memory[0].index(BAND * len(carried) + n).store(carried[n])
        else:
            j, d = _place(carried[n], BAND, n, CARRY)
            CARRY.write(args, j, d, carried[n])


@gluon.jit
def _moved(sums: gl.tensor, before: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """(what is left, what is carried). By pairs, this takes half of what LLVM makes of it."""
    PTX: gl.constexpr = (
        "{ .reg .b32 x, y; cvt.rn.bf16x2.f32 x, $4, $3; add.rn.bf16x2 $2, $5, x;"
        "sub.rn.bf16x2 x, $2, $5; shl.b32 y, x, 16; and.b32 x, x, 0xffff0000;"
        "sub.f32 $0, $3, y; sub.f32 $1, $4, x; }"
    )
    return gl.inline_asm_elementwise(
        PTX, "=&r,=&r,=&r,r,r,r", [sums, before], (sums.dtype, before.dtype), True, 2
    )


@gluon.jit
def carry(
    args: Args,
    memory: Parts,
    sums: Parts,
    steps: gl.tensor,
    BAND: gl.constexpr,
    CARRY: "Carry | None",
) -> Parts:
    """What is left of the sums, for the step that follows `steps` others of a piece."""
    if CARRY is not None and (steps & (CARRY.steps - 1) == 0) & (steps > 0):
        if steps == CARRY.steps:
            _write(args, memory, [gl.zeros_like(x).to(gl.bfloat16) for x in sums], BAND, CARRY)
        moved: Parts = ()
        for n in gl.static_range(len(sums)):
            moved = moved + (_moved(sums[n], _read(args, memory, sums, BAND, n, CARRY)),)
        _write(args, memory, [each[1] for each in moved], BAND, CARRY)
        sums = [each[0] for each in moved]
    return sums


@gluon.jit
def with_carried(
    args: Args,
    memory: Parts,
    sums: Parts,
    steps: gl.tensor,
    BAND: gl.constexpr,
    CARRY: "Carry | None",
) -> Parts:
    """The whole sums, after `steps` steps of a piece."""
    if CARRY is not None and steps > CARRY.steps:
        totals: Parts = ()
        for n in gl.static_range(len(sums)):
            totals = totals + (sums[n] + _read(args, memory, sums, BAND, n, CARRY).to(gl.float32),)
        sums = totals
    return sums
