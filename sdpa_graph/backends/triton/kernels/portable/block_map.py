"""Lists the tiles that a mask leaves something of."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.loops import own_tile
from sdpa_graph.backends.triton.kernels.portable.tiles import column, row


@triton.jit
def _any(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile.to(tl.int32), 1), 0)


@triton.jit
def classify_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    b, h, owner, tile = own_tile(sizes)
    first = owner * K.own
    if K.is_reached(args, b, h, first, tile):
        if K.owns_rows:
            i, j = column(first, K.own), row(tile * K.step, K.step)
        else:
            i, j = column(tile * K.step, K.step), row(first, K.own)
        shown, hidden = K.mask(args, b, h, i, j)
        K.record(args, b, h, first, tile, _any(shown), _any(hidden))


@triton.jit
def list_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    """Full tiles take the places from -1 down, and partial ones those from 0 up."""
    b, h, owner, _ = own_tile(sizes)
    first = owner * K.own
    start, low, high, stop = K.bounds(args, b, h, first)
    full, partial = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for lowest in range(start, stop, K.step):
        tile = lowest + tl.arange(0, K.step)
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
