"""Pages that are large enough for TMA: a tile is a box for each page, under one barrier."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.compat import reinterpret
from sdpa_graph.backends.triton.kernels.gluon.layouts import lane_layout
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps
from sdpa_graph.backends.triton.kernels.gluon.rings import Slot
from sdpa_graph.backends.triton.kernels.gluon.windows import Window, load_rows
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.feeds import Paged


@gluon.jit
def page_heads(
    args: Args,
    maps: Maps,
    b: gl.tensor,
    h: gl.tensor,
    row: gl.tensor,
    ROWS: gl.constexpr,
    PAGED: "Paged",
) -> gl.tensor:
    """Each lane looks up the page of one box, so that all take one load and one register."""
    BOX_ROWS: gl.constexpr = maps[PAGED.map].block_type.shape[3]
    rows = row + gl.arange(0, 32, lane_layout(gl.num_warps())) * BOX_ROWS % ROWS
    return PAGED.page(args, b, h, rows) + gl.zeros_like(rows)


@gluon.jit
def load_pages(
    maps: Maps, window: Window, heads: gl.tensor, row: gl.tensor, slot: Slot, PAGED: "Paged"
) -> None:
    """In shared memory, a block is its columns of one swizzle's width, one after another."""
    tensor_map = maps[PAGED.map]
    BOX: gl.constexpr = tensor_map.block_type.shape
    DOWN: gl.constexpr = slot.blocks[0].shape[0] // BOX[3]
    ACROSS: gl.constexpr = slot.blocks[0].shape[1] // BOX[4]
    SHAPE: gl.constexpr = [ACROSS * DOWN] + tensor_map.block_type.shape
    lanes = gl.arange(0, 32, heads.type.layout)
    for n in gl.static_range(DOWN):
        first = row + n * BOX[3]
        page_start = first - (first.to(gl.uint32) % PAGED.page_size).to(gl.int32)
        head = window.head + gl.sum(gl.where(lanes == n, heads, 0), 0)
        page = Window(head, window.skipped - page_start, window.start, window.end)
        for part in gl.static_range(len(slot.blocks)):
            boxes = reinterpret(slot.blocks[part], tensor_map.dtype, SHAPE, tensor_map.layout)
            for m in gl.static_range(ACROSS):
                column = (part * ACROSS + m) * BOX[4]
                load_rows(maps, page, first, column, slot.full, boxes.index(m * DOWN + n), PAGED)
