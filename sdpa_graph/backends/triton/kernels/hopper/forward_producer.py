"""The copying warp of a Hopper forward program, and the shared memory that it fills."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.compat import tma_load
from sdpa_graph.backends.triton.kernels.gluon.layouts import WARPGROUP_ROWS
from sdpa_graph.backends.triton.kernels.gluon.memory import (
    await_earlier_kernels,
    buffers,
    load_rows,
)
from sdpa_graph.backends.triton.kernels.gluon.queue import announce, queue_of
from sdpa_graph.backends.triton.kernels.gluon.rings import Ring, claim, fill, ring_of


class Shared(NamedTuple):
    """In attention, S is Q's rows times K's, and the accumulation's operand is V.

    Each warpgroup has slots of `s_rows` and `dp_rows`, and an outbox, to itself. A ring that the
    region has no use for stands for another.
    """

    queue: Ring
    s_rows: Ring
    s_columns: Ring
    dp_rows: Ring
    dp_columns: Ring
    bias: Ring
    operand: Ring
    outboxes: gl.shared_memory_descriptor


@gluon.jit
def allocate(maps: gl.tuple, K: gl.constexpr) -> Shared:
    READERS: gl.constexpr = K.warpgroups
    s_rows = ring_of(maps.s_rows, K.rows_depth * READERS, 1, K.s_parts)
    s_columns = ring_of(maps.s_columns, K.depth + K.reuses_columns, READERS, K.s_parts)
    return Shared(
        queue_of(5, READERS),
        s_rows,
        s_columns,
        ring_of(maps.dp_rows, K.rows_depth * READERS, 1, K.dp_parts) if K.has_dp else s_rows,
        ring_of(maps.dp_columns, K.depth, READERS, K.dp_parts) if K.has_dp else s_columns,
        ring_of(maps.bias, K.depth, READERS, READERS) if K.has_bias else s_columns,
        s_columns if K.reuses_columns else ring_of(maps.operand, K.depth, READERS, K.parts),
        buffers(maps.result, READERS) if K.copies_result else s_rows.blocks,
    )


@gluon.jit
def _copy_for_products(
    args: gl.tuple,
    maps: gl.tuple,
    shared: gl.tuple,
    work: gl.tuple,
    place: gl.tensor,
    count: gl.tensor,
    K: gl.constexpr,
) -> None:
    b, h, first, locations = work
    first_key = K.tile(args, b, h, first, place) * K.keys
    fill(shared.s_columns, count, maps.s_columns, locations[0], first_key)
    if K.has_dp:
        fill(shared.dp_columns, count, maps.dp_columns, locations[1], first_key)
    if K.has_bias:
        location = K.locate_bias(args, b, h)
        full, blocks = claim(shared.bias, count, maps.bias)
        for group in gl.static_range(K.warpgroups):
            row = first + group * WARPGROUP_ROWS
            load_rows(maps.bias, location, row, full, blocks[group], first_key)


@gluon.jit
def _copy_tiles(
    args: gl.tuple,
    maps: gl.tuple,
    shared: gl.tuple,
    message: gl.tuple,
    step: gl.tensor,
    count: gl.tensor,
    K: gl.constexpr,
) -> gl.tensor:
    b, h, first, start, top = message
    s_at = K.locate_s_columns(args, b, h)
    work = (b, h, first, (s_at, K.locate_dp_columns(args, b, h) if K.has_dp else s_at))
    rows_at = K.locate_s_rows(args, b, h)
    operand_at = s_at if K.reuses_columns else K.locate_operand(args, b, h)
    for group in gl.static_range(K.warpgroups):
        rows_count, row = step * K.warpgroups + group, first + group * WARPGROUP_ROWS
        fill(shared.s_rows, rows_count, maps.s_rows, rows_at, row)
        if K.has_dp:
            fill(shared.dp_rows, rows_count, maps.dp_rows, K.locate_dp_rows(args, b, h), row)
    _copy_for_products(args, maps, shared, work, top, count, K)
    for done in range(top + 1 - start):
        place = top - done
        tile = K.tile(args, b, h, first, place)
        if place > start:  # the products run a tile ahead of the accumulation
            _copy_for_products(args, maps, shared, work, place - 1, count + 1, K)
        if K.weight_type.is_fp8():
            full, blocks = claim(shared.operand, count, maps.operand)
            for part in gl.static_range(K.parts):
                at = operand_at + (tile * K.parts + part) * K.width
                tma_load(maps.operand, [at, 0], full, blocks[part])
        elif not K.reuses_columns:
            fill(shared.operand, count, maps.operand, operand_at, tile * K.keys)
        count += 1
    return count


@gluon.jit
def copy_role(
    args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, shared: gl.tuple, K: gl.constexpr
) -> None:
    await_earlier_kernels()
    number, step, count = gl.program_id(0), 0, 0
    while number < sizes.total:
        b, h, first = K.work(args, number)
        if K.is_needed(args, b, h, first):
            start, _low, _high, stop = K.bounds(args, b, h, first)
            # Places go from the top down. That one starts the pipeline, even for empty rows.
            message = (b, h, first, start, gl.maximum(stop - 1, start))
            announce(shared.queue, step, message)
            count = _copy_tiles(args, maps, shared, message, step, count, K)
            step += 1
        number = K.following(args, number)
    announce(shared.queue, step, (-1, 0, 0, 0, 0))
