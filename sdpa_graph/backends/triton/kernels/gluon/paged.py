"""Pages that are large enough for TMA: a tile comes as boxes that each lie in one page."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.compat import reinterpret, tma_load
from sdpa_graph.backends.triton.kernels.gluon.layouts import lane_layout
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps
from sdpa_graph.backends.triton.kernels.gluon.rings import Slot
from sdpa_graph.backends.triton.kernels.gluon.windows import Window, load_rows
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.feeds import Paged


@gluon.jit
def box_heads(
    args: Args,
    maps: Maps,
    b: gl.tensor,
    h: gl.tensor,
    window: Window,
    row: gl.tensor,
    ROWS: gl.constexpr,
    PAGED: "Paged",
) -> gl.tensor:
    """Each lane looks up the page of one box, so that all take one load and one register."""
    BOX_ROWS: gl.constexpr = maps[PAGED.map].block_type.shape[3]
    rows = row + gl.arange(0, 32, lane_layout(gl.num_warps())) * BOX_ROWS % ROWS
    return gl.zeros_like(rows) + window.head + PAGED.box(args, b, h, rows)


@gluon.jit
def _load_boxes(
    maps: Maps,
    window: Window,
    heads: gl.tensor,
    row: gl.tensor,
    slot: Slot,
    SHARE: gl.constexpr,
    IS_WHOLE: gl.constexpr,
    PAGED: "Paged",
) -> None:
    """In shared memory, a block is its columns of one swizzle's width, one after another."""
    tensor_map = maps[PAGED.whole_map if IS_WHOLE else PAGED.map]
    BOX: gl.constexpr = tensor_map.block_type.shape
    DOWN: gl.constexpr = slot.blocks[0].shape[0] // BOX[-2]
    ACROSS: gl.constexpr = slot.blocks[0].shape[1] // BOX[-1]
    SHAPE: gl.constexpr = [ACROSS * DOWN] + tensor_map.block_type.shape
    # A zero that ptxas cannot see. It would unroll a long loop, and spill its uniform registers.
    zero = row >> 30 if 2 * PAGED.producers < DOWN or not IS_WHOLE else 0
    n = gl.to_tensor(SHARE)
    while n < DOWN + zero:
        first = row + n * BOX[-2]
        head = gl.sum(gl.where(gl.arange(0, 32, heads.type.layout) == n, heads, 0), 0)
        for part in gl.static_range(len(slot.blocks)):
            boxes = reinterpret(slot.blocks[part], tensor_map.dtype, SHAPE, tensor_map.layout)
            for m in gl.static_range(ACROSS):
                column, box = (part * ACROSS + m) * BOX[-1], boxes.index(m * DOWN + n)
                if IS_WHOLE:
                    tma_load(tensor_map, [head, 0, column], slot.full, box)
                else:
                    own = Window(head, -first, window.start, window.end)
                    load_rows(maps, own, first, column, slot.full, box, PAGED)
        n += PAGED.producers


@gluon.jit
def load_pages(
    maps: Maps,
    window: Window,
    heads: gl.tensor,
    row: gl.tensor,
    slot: Slot,
    SHARE: gl.constexpr,
    PAGED: "Paged",
) -> None:
    """A producer's share of the boxes. Where all rows are live, they take fewer instructions."""
    if (row >= window.start) & (row + slot.blocks[0].shape[0] <= window.end):
        _load_boxes(maps, window, heads, row, slot, SHARE, True, PAGED)
    else:
        _load_boxes(maps, window, heads, row, slot, SHARE, False, PAGED)
