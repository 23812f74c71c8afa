"""Turns a mask's bounds into loops over tiles."""

import triton
import triton.language as tl


@triton.jit
def tile_ranges(
    args: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    first: tl.tensor,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    """For the OWN rows from `first`: tiles start..stop are visited, and low..high need no mask."""
    start, low, high, stop = K.bounds(args, b, h, first, first + OWN - 1)
    first_tile = start // STEP
    stop_tile = tl.where(stop > start, (stop + STEP - 1) // STEP, first_tile)
    low_tile = tl.minimum(tl.maximum((low + STEP - 1) // STEP, first_tile), stop_tile)
    high_tile = tl.minimum(tl.maximum(high // STEP, low_tile), stop_tile)
    return first_tile, low_tile, high_tile, stop_tile


@triton.jit
def key_tile(sizes: tl.tuple) -> tl.tuple:
    """(batch, head group, key tile) of a backward program."""
    program = tl.program_id(0)
    owner = program // sizes.key_tiles
    return owner // sizes.groups, owner % sizes.groups, program % sizes.key_tiles
