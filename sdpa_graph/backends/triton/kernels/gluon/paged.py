"""Pages that are large enough for TMA: a tile comes as boxes that each lie in one page.

This code shares the instruction cache with the consumers' loops, so none of it is unrolled.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.compat import reinterpret, tma_load
from sdpa_graph.backends.triton.kernels.gluon.layouts import lane_layout
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps
from sdpa_graph.backends.triton.kernels.gluon.rings import Slot
from sdpa_graph.backends.triton.kernels.gluon.windows import Window, load_rows
from sdpa_graph.backends.triton.kernels.state import Args, Parts
from sdpa_graph.nodes.specs.feeds import Paged


@gluon.jit
def box_heads(
    args: Args, b: gl.tensor, h: gl.tensor, window: Window, row: gl.tensor, PAGED: "Paged"
) -> gl.tensor:
    """Each lane looks up the page of one box, so that all take one load and one register."""
    rows = row + gl.arange(0, 32, lane_layout(gl.num_warps())) % PAGED.boxes * PAGED.box_rows
    return gl.zeros_like(rows) + window.head + PAGED.box(args, b, h, rows)


@gluon.jit
def _opaque_count(COUNT: gl.constexpr, row: gl.tensor) -> gl.tensor:
    """ptxas cannot tell that it adds a zero, and so cannot unroll a loop of this many rounds."""
    return COUNT + (row >> 30 if COUNT > 1 else 0)


@gluon.jit
def _places(slot: Slot, tensor_map: gl.base_value) -> Parts:
    """Each block as an array of what one copy fills, in the order of their addresses."""
    COUNT: gl.constexpr = slot.blocks[0].numel // tensor_map.block_type.numel
    SHAPE: gl.constexpr = [COUNT] + tensor_map.block_type.shape
    return [reinterpret(x, tensor_map.dtype, SHAPE, tensor_map.layout) for x in slot.blocks]


@gluon.jit
def _load_whole(maps: Maps, head: gl.tensor, n: gl.tensor, slot: Slot, PAGED: "Paged") -> None:
    tensor_map = maps[PAGED.whole_map]
    places = _places(slot, tensor_map)
    for part in gl.static_range(len(places)):
        if PAGED.is_banded:
            at = [head, 0, part * PAGED.strips, 0, 0]
            tma_load(tensor_map, at, slot.full, places[part].index(n))
        else:
            for strip in gl.static_range(PAGED.strips):
                at = [head, 0, (part * PAGED.strips + strip) * tensor_map.block_type.shape[2]]
                tma_load(tensor_map, at, slot.full, places[part].index(strip * PAGED.boxes + n))


@gluon.jit
def _load_live_rows(
    maps: Maps, window: Window, first: gl.tensor, n: gl.tensor, slot: Slot, PAGED: "Paged"
) -> None:
    """A strip at a time, and of a banded box a band at a time too."""
    ROWS: gl.constexpr = maps[PAGED.map].block_type.shape[3]
    WIDTH: gl.constexpr = maps[PAGED.map].block_type.shape[4]
    BANDS: gl.constexpr = PAGED.box_rows // ROWS
    places = _places(slot, maps[PAGED.map])
    for band in range(_opaque_count(BANDS, first)):
        for part in gl.static_range(len(places)):
            for strip in gl.static_range(PAGED.strips):
                if PAGED.is_banded:
                    place = places[part].index((n * BANDS + band) * PAGED.strips + strip)
                else:
                    place = places[part].index(strip * PAGED.boxes + n)
                column = (part * PAGED.strips + strip) * WIDTH
                load_rows(maps, window, first + band * ROWS, column, slot.full, place, PAGED)


@gluon.jit
def _load_at_edge(
    maps: Maps,
    window: Window,
    head: gl.tensor,
    first: gl.tensor,
    n: gl.tensor,
    slot: Slot,
    PAGED: "Paged",
) -> None:
    """Bands take many copies, so only a box with both live and dead rows comes by them."""
    live = gl.minimum(first + PAGED.box_rows, window.end) - gl.maximum(first, window.start)
    if PAGED.is_banded and (live <= 0) | (live == PAGED.box_rows):
        _load_whole(maps, gl.where(live > 0, head, -1), n, slot, PAGED)  # out of bounds is zeros
    else:
        _load_live_rows(maps, Window(head, -first, window.start, window.end), first, n, slot, PAGED)


@gluon.jit
def _load_boxes(
    maps: Maps,
    window: Window,
    heads: gl.tensor,
    row: gl.tensor,
    slot: Slot,
    SHARE: gl.constexpr,
    IS_LIVE: gl.constexpr,
    PAGED: "Paged",
) -> None:
    EACH: gl.constexpr = PAGED.boxes // PAGED.producers
    n = gl.to_tensor(SHARE * EACH)
    while n < SHARE * EACH + _opaque_count(EACH, row):
        head = gl.sum(gl.where(gl.arange(0, 32, heads.type.layout) == n, heads, 0), 0)
        if IS_LIVE:
            _load_whole(maps, head, n, slot, PAGED)
        else:
            _load_at_edge(maps, window, head, row + n * PAGED.box_rows, n, slot, PAGED)
        n += 1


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
    if (row >= window.start) & (row + PAGED.boxes * PAGED.box_rows <= window.end):
        _load_boxes(maps, window, heads, row, slot, SHARE, True, PAGED)
    else:
        _load_boxes(maps, window, heads, row, slot, SHARE, False, PAGED)
