"""Lists the tiles that a mask leaves something of."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import column, row
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.auxiliary import ClassifySpec, ListSpec

_BAND = tl.constexpr(16)


@triton.jit
def _examined(
    args: Args, b: tl.tensor, h: tl.tensor, first_row: tl.tensor, j: tl.tensor, K: "ClassifySpec"
) -> tuple[tl.tensor, tl.tensor]:
    """A band of rows at a time, which takes few registers, so that many programs run at once."""
    shown = tl.zeros([_BAND, K.block_j], tl.int1)
    hidden = shown
    for band in range(0, K.block_i, _BAND):
        shows, hides = K.mask(args, b, h, column(first_row + band, _BAND), j)
        shown, hidden = shown | shows, hidden | hides
    return tl.max(shown.to(tl.int32)), tl.max(hidden.to(tl.int32))


@triton.jit
def classify_kernel(args: Args, K: "ClassifySpec") -> None:
    b, h, owner, tile = K.work(args, tl.program_id(0))
    if K.owns_rows:
        first, first_row, first_column = owner * K.block_i, owner * K.block_i, tile * K.block_j
    else:
        first, first_row, first_column = owner * K.block_j, tile * K.block_i, owner * K.block_j
    if K.is_reached(args, b, h, first, tile):
        j = row(first_column, K.block_j)
        shows, hides = tl.cast(1, tl.int32), tl.cast(1, tl.int32)
        if K.ranges is not None:
            vectors = K.ranges.vectors(args, b, h, column(first_row, K.block_i), j)
            lows, highs = [tl.min(x) for x in vectors], [tl.max(x) for x in vectors]
            may_show, may_hide = K.ranges.verdict(args, b, h, lows, highs)
            shows, hides = tl.cast(may_show, tl.int32), tl.cast(may_hide, tl.int32)
        if shows + hides == 2:
            shows, hides = _examined(args, b, h, first_row, j, K)
        K.record(args, b, h, first, tile, shows, hides)


@triton.jit
def list_kernel(args: Args, K: "ListSpec") -> None:
    """Full tiles take the places from -1 down, and partial ones those from 0 up."""
    b, h, owner, _ = K.work(args, tl.program_id(0))
    first = owner * K.block_i
    start, low, high, stop = K.bounds(args, b, h, first)
    full, partial = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for lowest in range(start, stop, K.block_j):
        tile = lowest + tl.arange(0, K.block_j)
        shows, hides = K.kind(args, b, h, first, tile)
        is_listed = (tile < stop) & shows
        is_full = is_listed & (hides == 0) & (tile >= low) & (tile < high)
        fulls = is_full.to(tl.int32)
        partials = is_listed.to(tl.int32) - fulls
        place = tl.where(is_full, -full - tl.cumsum(fulls, 0), partial + tl.cumsum(partials, 0) - 1)
        K.put(args, b, h, first, tile, place, is_listed)
        full += tl.sum(fulls, 0)
        partial += tl.sum(partials, 0)
    K.finish(args, b, h, first, full, partial)
