"""Shared memory and its barriers."""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdpa_graph.nodes.specs.feeds import SharedBlocks

# A kernel's tensor maps. Its spec says where each one is.
Maps: TypeAlias = gl.tuple


@gluon.jit
def await_earlier_kernels() -> None:
    """A kernel may start early. Only after this can a warp touch global memory."""
    gl.inline_asm_elementwise("griddepcontrol.wait; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def swizzled_layout(swizzle_bytes: int, dtype: gl.dtype, shape: list[int]) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_bytes, dtype.primitive_bitwidth, len(shape) - 1)


@gluon.jit
def allocate(BLOCKS: "SharedBlocks") -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = swizzled_layout(BLOCKS.swizzle_bytes, BLOCKS.dtype, BLOCKS.shape)
    return gl.allocate_shared_memory(BLOCKS.dtype, BLOCKS.shape, LAYOUT)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    bars = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(COUNT):
        mbarrier.init(bars.index(n), count=ARRIVALS)
    return bars


@gluon.jit
def matrix(block: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """Of a tensor map's box, whose leading axes have size 1, or of (band, strip, row, column)."""
    if len(block.shape) == 2:
        return block
    elif len(block.shape) == 4:
        sides: gl.constexpr = [block.shape[0] * block.shape[2], block.shape[1] * block.shape[3]]
        return block.permute((0, 2, 1, 3)).reshape(sides)
    else:
        return block.reshape([block.shape[3], block.shape[4]])
