"""Which tile a program takes, and the order in which it goes through its places."""

import triton
import triton.language as tl


@triton.jit
def ranked_tile(program: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """(batch, head, rank of the tile). A section of heads goes through its tiles rank by rank."""
    section_size = sizes.section * sizes.tiles
    first_head, place = program // section_size * sizes.section, program % section_size
    heads = tl.minimum(sizes.section, sizes.all_heads - first_head)
    head = first_head + place % heads
    return head // sizes.heads, head % sizes.heads, place // heads


@triton.jit
def through(
    STEP: tl.constexpr,
    args: tl.tuple,
    own: tl.tuple,
    state: tl.tuple,
    places: tl.tuple,
    EDGE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """Through the interior, or through the edges on both sides of it in one pipelined loop."""
    start, low, high, stop = places
    steps = low - start + stop - high if EDGE else high - low
    # Where a loop may take no step, ptxas can make each wgmma wait for the one before it.
    if steps > 0 if K.guards_loops else True:
        for step in range(steps):
            place = low + step
            if EDGE:
                place = start + step + tl.where(start + step < low, 0, high - low)
            state = STEP(args, own, state, place, EDGE, K)
    return state


@triton.jit
def own_tile(sizes: tl.tuple) -> tl.tuple:
    """(batch, head, row tile, column tile)."""
    program = tl.program_id(0)
    tile_row = program // sizes.column_tiles
    head = tile_row // sizes.row_tiles
    b, h = head // sizes.heads, head % sizes.heads
    return b, h, tile_row % sizes.row_tiles, program % sizes.column_tiles
