"""A ring of blocks in shared memory, which the copy engine fills and warpgroups read.

`count` is the number of blocks that came before the one at hand.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdpa_graph.backends.triton.kernels.hopper.memory import barriers, buffers, matrix


class Ring(NamedTuple):
    blocks: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def ring_of(tensor_map: gl.base_value, SIZE: gl.constexpr, READERS: gl.constexpr) -> Ring:
    # A signed `%` would delay every product.
    gl.static_assert(SIZE & (SIZE - 1) == 0, "a ring's size must be a power of two")
    return Ring(buffers(tensor_map, SIZE), barriers(SIZE, 1), barriers(SIZE, READERS))


@gluon.jit
def _slot(slots: gl.shared_memory_descriptor, count: gl.tensor) -> gl.shared_memory_descriptor:
    return slots.index(count & (slots.shape[0] - 1))


@gluon.jit
def _wait(slots: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    mbarrier.wait(_slot(slots, count), gl.where((count & slots.shape[0]) == 0, 0, 1))


@gluon.jit
def claim(ring: gl.tuple, count: gl.tensor, tensor_map: gl.base_value) -> gl.tuple:
    """Waits for the readers of the turn before. Returns the barrier and the block for a copy."""
    _wait(ring.free, count + ring.free.shape[0])
    mbarrier.expect(_slot(ring.full, count), tensor_map.block_type.nbytes)
    return _slot(ring.full, count), _slot(ring.blocks, count)


@gluon.jit
def acquire(ring: gl.tuple, count: gl.tensor) -> gl.shared_memory_descriptor:
    """Waits for a block's copy. Once the block is released, asking for it again may hang."""
    _wait(ring.full, count)
    return matrix(_slot(ring.blocks, count))


@gluon.jit
def release(ring: gl.tuple, count: gl.tensor) -> None:
    mbarrier.arrive(_slot(ring.free, count))
