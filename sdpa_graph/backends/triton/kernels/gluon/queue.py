"""Programs are persistent. The producer picks each piece of work, and tells the consumers."""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdpa_graph.backends.triton.kernels.gluon.layouts import lane_layout
from sdpa_graph.backends.triton.kernels.gluon.memory import barriers
from sdpa_graph.backends.triton.kernels.gluon.rings import Ring, release, slot_and_phase

_DEPTH = gl.constexpr(2)
# A few integers.
Message: TypeAlias = gl.tuple


@gluon.jit
def queue_of(NUMBERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    messages = gl.allocate_shared_memory(gl.int32, [_DEPTH * NUMBERS, 1], plain)
    return Ring(messages, barriers(_DEPTH, 1), barriers(_DEPTH, READERS), ())


@gluon.jit
def announce(queue: Ring, step: gl.tensor, message: Message) -> None:
    slot, phase = slot_and_phase(step, _DEPTH)
    zero = gl.zeros([1], gl.int32, lane_layout(gl.num_warps()))
    mbarrier.wait(queue.free.index(slot), phase ^ 1)
    for n in gl.static_range(len(message)):
        queue.blocks.index(slot * len(message) + n).store(zero + message[n])
    mbarrier.arrive(queue.full.index(slot))


@gluon.jit
def receive(queue: Ring, step: gl.tensor) -> Message:
    NUMBERS: gl.constexpr = queue.blocks.shape[0] // _DEPTH
    slot, phase = slot_and_phase(step, _DEPTH)
    mbarrier.wait(queue.full.index(slot), phase)
    message: Message = ()
    for n in gl.static_range(NUMBERS):
        number = queue.blocks.index(slot * NUMBERS + n).load(lane_layout(gl.num_warps()))
        message = message + (gl.max(number, 0),)
    release(queue, step)
    return message
