"""A ring of blocks in shared memory, which the copy engine fills and warpgroups read.

`count` is the number of blocks that came before the one at hand.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdpa_graph.backends.triton.kernels.gluon.layouts import opaque
from sdpa_graph.backends.triton.kernels.gluon.memory import barriers, buffers, load_rows, matrix


class Ring(NamedTuple):
    """A tensor's sides must be powers of two, so a slot may hold its features in several blocks."""

    blocks: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def ring_of(
    tensor_map: gl.base_value, SIZE: gl.constexpr, READERS: gl.constexpr, PARTS: gl.constexpr
) -> Ring:
    return Ring(buffers(tensor_map, SIZE * PARTS), barriers(SIZE, 1), barriers(SIZE, READERS))


@gluon.jit
def slot_and_phase(count: gl.tensor, SIZE: gl.constexpr) -> gl.tuple:
    unsigned = gl.cast(count, gl.uint32)  # a signed division would delay every product
    slot = (unsigned % SIZE).to(gl.int32)
    if SIZE & (SIZE - 1):
        slot = opaque(slot)  # or LLVM works the division into every address
    return slot, (unsigned // SIZE & 1).to(gl.int32)


@gluon.jit
def _blocks(ring: gl.tuple, slot: gl.tensor) -> gl.tuple:
    PARTS: gl.constexpr = ring.blocks.shape[0] // ring.full.shape[0]
    blocks = ()
    for part in gl.static_range(PARTS):
        blocks = blocks + (ring.blocks.index(slot * PARTS + part),)  # type: ignore[assignment]
    return blocks


@gluon.jit
def claim(ring: gl.tuple, count: gl.tensor, tensor_map: gl.base_value) -> gl.tuple:
    """Waits for the readers of the turn before. Returns the barrier and the blocks for a copy."""
    slot, phase = slot_and_phase(count, ring.full.shape[0])
    blocks = _blocks(ring, slot)
    mbarrier.wait(ring.free.index(slot), phase ^ 1)
    mbarrier.expect(ring.full.index(slot), len(blocks) * tensor_map.block_type.nbytes)
    return ring.full.index(slot), blocks


@gluon.jit
def fill(
    ring: gl.tuple, count: gl.tensor, tensor_map: gl.base_value, location: gl.tuple, row: gl.tensor
) -> None:
    full, blocks = claim(ring, count, tensor_map)
    for part in gl.static_range(len(blocks)):
        load_rows(tensor_map, location, row, full, blocks[part], part * blocks[0].shape[4])


@gluon.jit
def acquire(ring: gl.tuple, count: gl.tensor) -> gl.tuple:
    """Waits for a slot's copy. Once the slot is released, asking for it again may hang."""
    slot, phase = slot_and_phase(count, ring.full.shape[0])
    mbarrier.wait(ring.full.index(slot), phase)
    return [matrix(block) for block in _blocks(ring, slot)]


@gluon.jit
def acquired(ring: gl.tuple, count: gl.tensor, zero: gl.tensor) -> gl.tuple:
    """What `acquire` gave, from inside a loop in which LLVM cannot tell that `zero` is 0.

    It would hoist the blocks' descriptors, which then spill.
    """
    slot = slot_and_phase(count, ring.full.shape[0])[0]
    return [matrix(block) for block in _blocks(ring, slot + zero)]


@gluon.jit
def release(ring: gl.tuple, count: gl.tensor, is_held: gl.tensor = True) -> None:
    mbarrier.arrive(ring.free.index(slot_and_phase(count, ring.free.shape[0])[0]), pred=is_held)
