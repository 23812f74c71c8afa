"""A warpgroup transposes 8-bit tiles, from one ring into another.

The hardware transposes no less than 16 bits as it loads, so features travel in pairs, and a byte
permutation parts them. That leaves the keys in the order in which an accumulator holds them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from sdpa_graph.backends.triton.kernels.gluon.compat import reinterpret
from sdpa_graph.backends.triton.kernels.gluon.rings import Ring, acquire, claim, release
from sdpa_graph.nodes.specs.feeds import Feed

# At a time. That is 8 registers a thread, of the 24 that a producer has.
_PAIRS = gl.constexpr(2048)


@gluon.constexpr_function
def pair_layout(pairs: int, keys: int) -> gl.DistributedLinearLayout:
    """As `ldmatrix` leaves a tile that it transposes."""
    registers = [[0, 1], [8, 0], [0, 8], [0, 16]]
    lanes = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    warps = [[16, 0], [32, 0] if pairs == 64 else [0, 32]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [pairs, keys])


@gluon.jit
def _in_pairs(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(block.shape[1], 128), 16)
    return reinterpret(block, gl.float16, [block.shape[0], block.shape[1] // 2], LAYOUT)


@gluon.jit
def _transpose_block(rows: gl.shared_memory_descriptor, into: gl.shared_memory_descriptor) -> None:
    END: gl.constexpr = rows.shape[0]
    WIDTH: gl.constexpr = rows.shape[1]
    KEYS: gl.constexpr = _PAIRS // WIDTH
    EVEN: gl.constexpr = "prmt.b32 $0, $1, $2, 0x6420;"
    ODD: gl.constexpr = "prmt.b32 $0, $1, $2, 0x7531;"
    for first in gl.static_range(0, END, KEYS):
        pairs = rows.slice(first, KEYS).permute((1, 0)).load(pair_layout(WIDTH, KEYS))
        low, high = gl.split(pairs.reshape([WIDTH, KEYS // 16, 2, 8]).permute((0, 1, 3, 2)))
        even = gl.inline_asm_elementwise(EVEN, "=r,r,r", [low, high], gl.float16, True, 2)
        odd = gl.inline_asm_elementwise(ODD, "=r,r,r", [low, high], gl.float16, True, 2)
        features = gl.join(even, odd).permute((0, 3, 1, 2)).reshape([2 * WIDTH, KEYS // 2])
        into.slice(first // 2, KEYS // 2, dim=1).store(features)


@gluon.jit
def transpose(source: Ring, ring: Ring, count: gl.tensor, FEED: "Feed") -> None:
    blocks, slot = acquire(source, count), claim(ring, count, FEED, False)
    for n in gl.static_range(FEED.blocks):
        _transpose_block(_in_pairs(blocks[n]), _in_pairs(slot.blocks[n]))
    fence_async_shared()
    mbarrier.arrive(slot.full)
    release(source, count)
