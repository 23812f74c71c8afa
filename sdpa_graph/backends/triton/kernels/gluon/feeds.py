"""The producer's side of a feed: it brings a tile of an operand into a slot of shared memory.

Whatever the source, rows that are not live arrive as zeros, and the slot has the same layout.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.compat import tma_load
from sdpa_graph.backends.triton.kernels.gluon.listed import gather_rows, row_offsets
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps
from sdpa_graph.backends.triton.kernels.gluon.paged import box_heads, load_pages
from sdpa_graph.backends.triton.kernels.gluon.rings import Ring, Slot, claim
from sdpa_graph.backends.triton.kernels.gluon.windows import Window, load_rows, window_of
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.feeds import Feed


class Head(NamedTuple):
    """Of an operand. A source that has no window has zeros there."""

    b: gl.tensor
    h: gl.tensor
    window: Window


@gluon.jit
def locate(args: Args, b: gl.tensor, h: gl.tensor, FEED: "Feed") -> Head:
    if FEED.source.kind == "dense" or FEED.source.kind == "paged":
        return Head(b, h, window_of(args, b, h, FEED.source))
    else:
        zero = gl.to_tensor(0)
        return Head(b, h, Window(zero, zero, zero, zero))


@gluon.jit
def copy(
    args: Args, maps: Maps, head: Head, row: gl.tensor, column: gl.tensor, slot: Slot, FEED: "Feed"
) -> None:
    """Into a slot whose barrier expects the bytes. A staged `column` counts blocks."""
    for n in gl.static_range(FEED.blocks):
        block = slot.blocks[n]
        if FEED.source.kind == "staged":
            at = FEED.source.at(args, head.b, head.h, row, column + n)
            tma_load(maps[FEED.source.map], at, slot.full, block)
        elif FEED.source.kind == "dense":
            first_row = row + n * block.shape[3] if FEED.stacked else row
            first_column = column if FEED.stacked else column + n * block.shape[4]
            load_rows(maps, head.window, first_row, first_column, slot.full, block, FEED.source)


@gluon.jit
def produce(
    args: Args,
    maps: Maps,
    ring: Ring,
    count: gl.tensor,
    head: Head,
    row: gl.tensor,
    FEED: "Feed",
    column: gl.tensor = 0,
    PRODUCER: gl.constexpr = 0,
) -> None:
    """A producer's share of a ring's next slot. It looks rows up before it waits for that."""
    if FEED.source.kind == "paged":
        SHARE: gl.constexpr = PRODUCER - FEED.source.first_producer
        if SHARE >= 0 and FEED.source.producers > SHARE:
            heads = box_heads(args, head.b, head.h, head.window, row, FEED.source)
            slot = claim(ring, count, FEED, SHARE == 0)
            load_pages(maps, head.window, heads, row, slot, SHARE, FEED.source)
    elif FEED.source.kind == "listed":
        offsets = row_offsets(args, head.b, head.h, row, ring.blocks, FEED.source)
        gather_rows(args, offsets, claim(ring, count, FEED, False), FEED.source)
    elif PRODUCER == 0:
        copy(args, maps, head, row, column, claim(ring, count, FEED, True), FEED)
