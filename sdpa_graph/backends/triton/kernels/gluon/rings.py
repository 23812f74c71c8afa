"""A ring of slots in shared memory, which the producer fills and consumers read.

`count` is the number of slots that were filled before the one at hand.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from sdpa_graph.backends.triton.kernels.gluon.layouts import opaque
from sdpa_graph.backends.triton.kernels.gluon.memory import allocate, barriers, matrix
from sdpa_graph.backends.triton.kernels.state import Parts
from sdpa_graph.nodes.specs.feeds import Feed


class Ring(NamedTuple):
    """`fence` is empty if readers need none. Triton would make a tensor of a bool in a tuple."""

    blocks: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    fence: gl.tuple


class Slot(NamedTuple):
    """With the barrier that its copies complete."""

    blocks: Parts
    full: gl.shared_memory_descriptor


@gluon.jit
def ring_of(FEED: "Feed", READERS: gl.constexpr) -> Ring:
    """With cp.async, each thread of the producer arrives, and wgmma reads by another proxy."""
    DEPTH: gl.constexpr = FEED.memory.shape[0] // FEED.blocks
    IS_GATHERED: gl.constexpr = FEED.source.kind == "listed"
    blocks, full = allocate(FEED.memory), barriers(DEPTH, 128 if IS_GATHERED else 1)
    return Ring(blocks, full, barriers(DEPTH, READERS), (1,) if IS_GATHERED else ())


@gluon.jit
def slot_and_phase(count: gl.tensor, SIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    unsigned = gl.cast(count, gl.uint32)  # a signed division would delay every product
    slot = (unsigned % SIZE).to(gl.int32)
    if SIZE & (SIZE - 1):
        slot = opaque(slot)  # or LLVM works the division into every address
    return slot, (unsigned // SIZE & 1).to(gl.int32)


@gluon.jit
def blocks_of(memory: gl.shared_memory_descriptor, slot: gl.tensor, COUNT: gl.constexpr) -> Parts:
    blocks: Parts = ()
    for n in gl.static_range(COUNT):
        blocks = blocks + (memory.index(slot * COUNT + n),)
    return blocks


@gluon.jit
def _matrices(ring: Ring, slot: gl.tensor) -> Parts:
    COUNT: gl.constexpr = ring.blocks.shape[0] // ring.full.shape[0]
    return [matrix(block) for block in blocks_of(ring.blocks, slot, COUNT)]


@gluon.jit
def claim(ring: Ring, count: gl.tensor, FEED: "Feed", EXPECTS: gl.constexpr) -> Slot:
    """Waits until the slot's last tile has been read. One producer expects all of TMA's bytes."""
    slot, phase = slot_and_phase(count, ring.full.shape[0])
    blocks = blocks_of(ring.blocks, slot, FEED.blocks)
    mbarrier.wait(ring.free.index(slot), phase ^ 1)
    if EXPECTS:
        mbarrier.expect(ring.full.index(slot), FEED.slot_bytes)
    return Slot(blocks, ring.full.index(slot))


@gluon.jit
def acquire(ring: Ring, count: gl.tensor) -> Parts:
    """Waits for a slot's copy. Once the slot is released, asking for it again may hang."""
    slot, phase = slot_and_phase(count, ring.full.shape[0])
    mbarrier.wait(ring.full.index(slot), phase)
    if len(ring.fence):
        fence_async_shared()
    return _matrices(ring, slot)


@gluon.jit
def acquired(ring: Ring, count: gl.tensor, zero: gl.tensor) -> Parts:
    """What `acquire` gave, from inside a loop in which LLVM cannot tell that `zero` is 0.

    It would hoist the blocks' descriptors, which then spill.
    """
    return _matrices(ring, slot_and_phase(count, ring.full.shape[0])[0] + zero)


@gluon.jit
def release(ring: Ring, count: gl.tensor, is_held: gl.tensor = True) -> None:
    mbarrier.arrive(ring.free.index(slot_and_phase(count, ring.free.shape[0])[0]), pred=is_held)
