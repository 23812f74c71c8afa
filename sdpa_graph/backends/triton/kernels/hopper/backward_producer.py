"""The copying warp of a Hopper backward program, and the shared memory that it fills."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdpa_graph.backends.triton.kernels.gluon.compat import tma_load
from sdpa_graph.backends.triton.kernels.gluon.layouts import WARPGROUP_ROWS
from sdpa_graph.backends.triton.kernels.gluon.memory import barriers, buffers, load_rows, matrix
from sdpa_graph.backends.triton.kernels.gluon.queue import announce, queue_of
from sdpa_graph.backends.triton.kernels.gluon.rings import (
    Ring,
    claim,
    fill,
    ring_of,
    slot_and_phase,
)

QUERIES = gl.constexpr(64)


class Copied(NamedTuple):
    """In FP8, the operands of the sums are transposed copies. In 16 bits, they are K, dO and Q."""

    queue: Ring
    k: Ring
    v: Ring
    dq_operand: Ring
    # The rest make a ring, with a slot for each tile of queries.
    q: gl.shared_memory_descriptor
    do: gl.shared_memory_descriptor
    dv_operand: gl.shared_memory_descriptor
    dk_operand: gl.shared_memory_descriptor
    rows: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor
    q_full: gl.shared_memory_descriptor
    do_full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def allocate(maps: gl.tuple, K: gl.constexpr) -> Copied:
    k = ring_of(maps.k, K.k_depth, 2, 1)
    q, do = buffers(maps.q, K.depth), buffers(maps.do, K.depth)
    return Copied(
        queue_of(3, 2),
        k,
        ring_of(maps.v, K.v_depth, 2, 1),
        ring_of(maps.kt, K.v_depth, 2, 2) if K.is_fp8 and K.has_dq else k,
        q,
        do,
        buffers(maps.dot, K.depth) if K.is_fp8 else do,
        buffers(maps.qt, K.depth) if K.is_fp8 else q,
        buffers(maps.rows, K.depth * K.row_vectors),
        buffers(maps.bias, K.depth * K.keys // WARPGROUP_ROWS) if K.has_bias else q,
        barriers(K.depth, 1),
        barriers(K.depth, 1),
        barriers(K.depth, 2),
    )


@gluon.jit
def row_vectors(
    copied: gl.tuple, slot: gl.tensor, LAYOUT: gl.constexpr, K: gl.constexpr
) -> gl.tuple:
    """Loads that a hook does not use are dropped."""
    vectors = ()
    for n in gl.static_range(K.row_vectors):
        vector = copied.rows.index(slot * K.row_vectors + n).load(gl.SliceLayout(0, LAYOUT))
        vectors = vectors + (vector[None, :],)  # type: ignore[assignment]
    return vectors


@gluon.jit
def with_bias(
    u: gl.tuple,
    copied: gl.tuple,
    slot: gl.tensor,
    BAND: gl.constexpr,
    LAYOUT: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """The hooks' `u`, which ends with the tile that was copied for a band of 64 keys."""
    if K.has_bias:
        block = matrix(copied.bias.index(slot * (K.keys // WARPGROUP_ROWS) + BAND))
        return u + (block.permute((1, 0)).load(LAYOUT),)
    else:
        return u


@gluon.jit
def visited(
    args: gl.tuple,
    b: gl.tensor,
    h: gl.tensor,
    first_key: gl.tensor,
    visit: gl.tensor,
    K: gl.constexpr,
) -> gl.tuple:
    """(query tile, head after `h`). Each place has a visit for each of the interleaved heads.

    Visits go down. Under a causal mask, programs then read the same queries at about the same time.
    """
    place = (gl.cast(visit, gl.uint32) // K.interleaved).to(gl.int32)
    return K.tile(args, b, h, first_key, place), visit - place * K.interleaved


@gluon.jit
def visits(
    args: gl.tuple, b: gl.tensor, h: gl.tensor, first_key: gl.tensor, K: gl.constexpr
) -> gl.tuple:
    return [place * K.interleaved for place in K.bounds(args, b, h, first_key)]


@gluon.jit
def _copy_values(
    args: gl.tuple, maps: gl.tuple, copied: gl.tuple, work: gl.tuple, K: gl.constexpr
) -> None:
    """And K transposed. Neither is needed for the first product."""
    b, h, first_key, step = work
    fill(copied.v, step, maps.v, K.locate_v(args, b, h), first_key)
    if K.is_fp8 and K.has_dq:
        full, blocks = claim(copied.dq_operand, step, maps.kt)
        for band in gl.static_range(2):
            tile = first_key // WARPGROUP_ROWS + band
            at = K.locate_kt(args, b, h) + tile * maps.kt.block_type.shape[0]
            tma_load(maps.kt, [at, 0], full, blocks[band])


@gluon.jit
def _copy_queries(
    args: gl.tuple,
    sizes: gl.tuple,
    maps: gl.tuple,
    copied: gl.tuple,
    at: gl.tuple,
    is_interior: gl.tensor,
    count: gl.tensor,
    K: gl.constexpr,
) -> None:
    BANDS: gl.constexpr = K.keys // WARPGROUP_ROWS
    ROW_BYTES: gl.constexpr = K.row_vectors * maps.rows.block_type.nbytes
    BIAS_BYTES: gl.constexpr = BANDS * maps.bias.block_type.nbytes if K.has_bias else 0
    b, h, tile, first_key = at
    first, q_at, do_at = tile * QUERIES, K.locate_q(args, b, h), K.locate_do(args, b, h)
    # The interior's vectors follow those of the edges.
    rows_at = (
        K.locate_rows(args, b, h)
        + gl.where(is_interior, K.row_vectors * sizes.padded_rows, 0)
        + first
    )
    slot, phase = slot_and_phase(count, K.depth)
    q_full, do_full = copied.q_full.index(slot), copied.do_full.index(slot)

    mbarrier.wait(copied.free.index(slot), phase ^ 1)
    mbarrier.expect(q_full, maps.q.block_type.nbytes + ROW_BYTES + BIAS_BYTES)
    load_rows(maps.q, q_at, first, q_full, copied.q.index(slot))
    for n in gl.static_range(K.row_vectors):
        vector = copied.rows.index(slot * K.row_vectors + n)
        tma_load(maps.rows, [rows_at + n * sizes.padded_rows], q_full, vector)
    if K.has_bias:
        for band in gl.static_range(BANDS):
            block, key = copied.bias.index(slot * BANDS + band), first_key + band * WARPGROUP_ROWS
            load_rows(maps.bias, K.locate_bias(args, b, h), first, q_full, block, key)
    mbarrier.expect(do_full, (3 if K.is_fp8 else 1) * maps.do.block_type.nbytes)
    load_rows(maps.do, do_at, first, do_full, copied.do.index(slot))
    if K.is_fp8:
        # Transposed, Q and dO have one shape, and so one location.
        transposed = [K.locate_qt(args, b, h) + tile * maps.qt.block_type.shape[0], 0]
        tma_load(maps.dot, transposed, do_full, copied.dv_operand.index(slot))
        tma_load(maps.qt, transposed, do_full, copied.dk_operand.index(slot))


@gluon.jit
def _copy_group(
    args: gl.tuple,
    sizes: gl.tuple,
    maps: gl.tuple,
    copied: gl.tuple,
    work: gl.tuple,
    before: gl.tensor,
    K: gl.constexpr,
) -> gl.tensor:
    """V may have to wait until the keys before are done with, so it follows a query tile."""
    b, first_head, first_key, step = work
    fill(copied.k, step, maps.k, K.locate_k(args, b, first_head), first_key)
    count = before
    for h in range(first_head, first_head + K.group, K.interleaved):
        start, low, high, stop = visits(args, b, h, first_key, K)
        for visit in range(stop - 1, start - 1, -1):
            tile, member = visited(args, b, h, first_key, visit, K)
            at, is_interior = (b, h + member, tile, first_key), (visit >= low) & (visit < high)
            _copy_queries(args, sizes, maps, copied, at, is_interior, count, K)
            if count == before:
                _copy_values(args, maps, copied, work, K)
            count += 1
    if count == before:
        _copy_values(args, maps, copied, work, K)
    return count


@gluon.jit
def copy_role(
    args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, copied: gl.tuple, K: gl.constexpr
) -> None:
    number, step, count = gl.program_id(0), 0, 0
    while number < sizes.total:
        b, group, first_key = K.work(args, number)
        if K.is_needed(args, b, group, first_key):
            announce(copied.queue, step, (b, group, first_key))
            count = _copy_group(
                args, sizes, maps, copied, (b, group * K.group, first_key, step), count, K
            )
            step += 1
        number = K.following(args, number)
    announce(copied.queue, step, (-1, 0, 0))
