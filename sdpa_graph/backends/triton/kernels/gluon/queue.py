"""Programs are persistent. The copying warp picks each piece of work, and tells the warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdpa_graph.backends.triton.kernels.gluon.memory import barriers
from sdpa_graph.backends.triton.kernels.gluon.rings import Ring, release, slot_and_phase

_DEPTH = gl.constexpr(2)


@gluon.jit
def queue_of(NUMBERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    messages = gl.allocate_shared_memory(gl.int32, [_DEPTH * NUMBERS, 1], plain)
    return Ring(messages, barriers(_DEPTH, 1), barriers(_DEPTH, READERS))


@gluon.jit
def announce(queue: gl.tuple, step: gl.tensor, message: gl.tuple) -> None:
    slot, phase = slot_and_phase(step, _DEPTH)
    zero = gl.zeros([1], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    mbarrier.wait(queue.free.index(slot), phase ^ 1)
    for n in gl.static_range(len(message)):
        queue.blocks.index(slot * len(message) + n).store(zero + message[n])
    mbarrier.arrive(queue.full.index(slot))


@gluon.jit
def receive(queue: gl.tuple, step: gl.tensor) -> gl.tuple:
    NUMBERS: gl.constexpr = queue.blocks.shape[0] // _DEPTH
    slot, phase = slot_and_phase(step, _DEPTH)
    mbarrier.wait(queue.full.index(slot), phase)
    message = ()
    for n in gl.static_range(NUMBERS):
        number = queue.blocks.index(slot * NUMBERS + n).load(gl.BlockedLayout([1], [32], [4], [0]))
        message = message + (gl.max(number, 0),)  # type: ignore[assignment]
    release(queue, step)
    return message
