"""Which work a program has, from its number."""

import triton
import triton.language as tl


@triton.jit
def own_tile(sizes: tl.tuple) -> tl.tuple:
    """(batch, head, row tile, column tile)."""
    program = tl.program_id(0)
    tile_row = program // sizes.column_tiles
    head = tile_row // sizes.row_tiles
    b, h = head // sizes.heads, head % sizes.heads
    return b, h, tile_row % sizes.row_tiles, program % sizes.column_tiles


@triton.jit
def key_tile(program: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """(batch, head group, key tile) of a backward program."""
    owner = program // sizes.key_tiles
    return owner // sizes.groups, owner % sizes.groups, program % sizes.key_tiles
