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
def with_carried(
    args: Args, memory: Parts, sums: Parts, steps: gl.tensor, BAND: gl.constexpr, CARRY: "Carry | None"
) -> Parts:
    """The whole sums, after `steps` steps of a piece."""
    if CARRY is not None and steps >= CARRY.steps:
        totals: Parts = ()
        for n in gl.static_range(len(sums)):
            if CARRY.memory is not None:
                carried = memory[0].index(BAND * len(sums) + n).load(sums[n].type.layout)
            else:
                j, d = _place(sums[n], BAND, n, CARRY)
                carried = CARRY.read(args, j, d)
            totals = totals + (sums[n] + carried.to(gl.float32),)
        sums = totals
    return sums


@gluon.jit
def carry(
    args: Args, memory: Parts, sums: Parts, steps: gl.tensor, BAND: gl.constexpr, CARRY: "Carry | None"
) -> Parts:
    """What is left of the sums, after `steps` steps of a piece."""
    if CARRY is not None and steps & (CARRY.steps - 1) == 0:
        totals = with_carried(args, memory, sums, steps - 1, BAND, CARRY)
        left: Parts = ()
        for n in gl.static_range(len(sums)):
            # As a conversion whose result is used twice, each number would be converted alone.
            bits = (totals[n].to(gl.int32, bitcast=True) + 0x8000) & -0x10000
            carried = (bits >> 16).to(gl.int16).to(gl.bfloat16, bitcast=True)
            if CARRY.memory is not None:
                memory[0].index(BAND * len(sums) + n).store(carried)
            else:
                j, d = _place(sums[n], BAND, n, CARRY)
                CARRY.write(args, j, d, carried)
            left = left + (totals[n] - bits.to(gl.float32, bitcast=True),)
        sums = left
    return sums
