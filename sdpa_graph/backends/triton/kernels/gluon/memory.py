"""Shared memory, barriers and copies, as the Hopper skeletons use them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from sdpa_graph.backends.triton.kernels.gluon.compat import reinterpret, tma_load, tma_store

# The size of a tensor's row axis in its map. The scheduler's `Copies` explains the addressing.
WRAP = gl.constexpr(2**30)


@gluon.jit
def await_earlier_kernels() -> None:
    """A kernel may start early. Only after this can a warp touch global memory."""
    gl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    bars = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(bars.index(n), count=ARRIVALS)
    return bars


@gluon.jit
def buffers(tensor_map: gl.base_value, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [COUNT] + tensor_map.block_type.shape
    return gl.allocate_shared_memory(tensor_map.dtype, shape, tensor_map.layout)


@gluon.jit
def matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """A tensor map's block without its leading axes of size 1."""
    if len(block.shape) == 2:
        return block
    else:
        return block.reshape([block.shape[3], block.shape[4]])


@gluon.jit
def load_rows(
    tensor_map: gl.base_value,
    location: gl.tuple,
    row: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
    column: gl.tensor = 0,
) -> None:
    """Rows that are not live arrive as zeros, whatever memory holds."""
    head, live, slide = location[0], location[1], location[2]
    place = WRAP - live + row
    if len(location) > 3:
        is_early = row < location[3]
        wrap, place = gl.where(is_early, 0, WRAP), gl.where(is_early, row - location[3], place)
        slide = gl.where(is_early, slide - live + location[3], slide)
        tma_load(tensor_map, [wrap, slide, head, place, column], barrier, block)
    else:
        tma_load(tensor_map, [WRAP, slide, head, place, column], barrier, block)


@gluon.jit
def send(
    tensor_map: gl.base_value,
    location: gl.tuple,
    row: gl.tensor,
    COLUMN: gl.constexpr,
    tile: gl.tensor,
    outbox: gl.shared_memory_descriptor,
) -> None:
    """Stores a tile's live rows through any memory that holds a block, one block at a time."""
    HALF: gl.constexpr = tile.shape[1] // 2
    if tile.shape[1] > tensor_map.block_type.shape[4]:
        left, right = gl.split(tile.reshape([tile.shape[0], 2, HALF]).permute((0, 2, 1)))
        send(tensor_map, location, row, COLUMN, left, outbox)
        send(tensor_map, location, row, COLUMN + HALF, right, outbox)
    else:
        head, live, slide = location
        block = reinterpret(outbox, tile.dtype, tensor_map.block_type.shape, tensor_map.layout)
        tma.store_wait(0)
        matrix(block).store(tile)
        fence_async_shared()
        tma_store(tensor_map, [WRAP, slide, head, WRAP - live + row, COLUMN], block)
