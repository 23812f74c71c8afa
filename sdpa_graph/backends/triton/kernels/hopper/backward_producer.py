"""The producer of a Hopper backward program, and the shared memory that it fills."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from sdpa_graph.backends.triton.kernels.gluon.feeds import copy, locate, produce
from sdpa_graph.backends.triton.kernels.gluon.layouts import in_natural_order, operand_layout
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps, allocate, barriers, matrix
from sdpa_graph.backends.triton.kernels.gluon.queue import announce, queue_of
from sdpa_graph.backends.triton.kernels.gluon.rings import (
    Ring,
    Slot,
    blocks_of,
    ring_of,
    slot_and_phase,
)
from sdpa_graph.backends.triton.kernels.state import Args, Parts, Piece, Places, Uniforms
from sdpa_graph.nodes.specs.feeds import Feed
from sdpa_graph.nodes.specs.hopper import BackwardFeeds, KeyTileSpec

QUERIES = gl.constexpr(64)


class Shared(NamedTuple):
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
    row_vectors: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor
    q_full: gl.shared_memory_descriptor
    do_full: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def allocate_shared(FEEDS: "BackwardFeeds") -> Shared:
    k, q, do = ring_of(FEEDS.k, 2), allocate(FEEDS.q.memory), allocate(FEEDS.do.memory)
    return Shared(
        queue_of(3, 2),
        k,
        ring_of(FEEDS.v, 2),
        k if FEEDS.dq_operand is None else ring_of(FEEDS.dq_operand, 2),
        q,
        do,
        do if FEEDS.transposed is None else allocate(FEEDS.transposed.do.memory),
        q if FEEDS.transposed is None else allocate(FEEDS.transposed.q.memory),
        allocate(FEEDS.row_vectors.memory),
        q if FEEDS.bias is None else allocate(FEEDS.bias.memory),
        barriers(q.shape[0], 1),
        barriers(q.shape[0], 1),
        barriers(q.shape[0], 2),
    )


@gluon.jit
def row_vectors(shared: Shared, slot: gl.tensor, LAYOUT: gl.constexpr, K: "KeyTileSpec") -> Parts:
    """Loads that a hook does not use are dropped."""
    blocks = blocks_of(shared.row_vectors, slot, K.feeds.row_vectors.blocks)
    vectors: Parts = ()
    for n in gl.static_range(len(blocks)):
        if n < K.tile_numbers:
            vector = blocks[n].slice(0, 1).load(gl.SliceLayout(0, LAYOUT))[None, :]
        elif K.feeds.transposed is None:
            vector = blocks[n].load(gl.SliceLayout(0, LAYOUT))[None, :]
        else:  # in the order of the transposed copies, a thread's numbers lie in fours
            fours = blocks[n].load(gl.SliceLayout(0, operand_layout(LAYOUT, gl.float8e4nv)))
            natural = in_natural_order(fours.reshape([1, QUERIES])).reshape([QUERIES])
            vector = gl.convert_layout(natural, gl.SliceLayout(0, LAYOUT))[None, :]
        vectors = vectors + (vector,)
    return vectors


@gluon.jit
def with_bias(
    u: Uniforms,
    shared: Shared,
    slot: gl.tensor,
    BAND: gl.constexpr,
    LAYOUT: gl.constexpr,
    K: "KeyTileSpec",
) -> Uniforms:
    """The hooks' uniforms, which end with the tile that was copied for a band of 64 keys."""
    if K.feeds.bias is not None:
        block = matrix(shared.bias.index(slot * K.feeds.bias.blocks + BAND))
        return u + (block.permute((1, 0)).load(LAYOUT),)
    else:
        return u


@gluon.jit
def visited(
    args: Args, piece: Piece, visit: gl.tensor, K: "KeyTileSpec"
) -> tuple[gl.tensor, gl.tensor]:
    """(query tile, head after the piece's). Each place has a visit for each interleaved head.

    Visits go down. Under a causal mask, programs then read the same queries at about the same time.
    """
    place = (gl.cast(visit, gl.uint32) // K.interleaved).to(gl.int32)
    return K.loop.tile(args, piece.b, piece.h, piece.first, place), visit - place * K.interleaved


@gluon.jit
def visits(args: Args, piece: Piece, K: "KeyTileSpec") -> Places:
    start, low, high, stop = K.loop.bounds(args, piece.b, piece.h, piece.first)
    EACH: gl.constexpr = K.interleaved
    return Places(start * EACH, low * EACH, high * EACH, stop * EACH)


@gluon.jit
def _produce_keys(
    args: Args, maps: Maps, ring: Ring, piece: Piece, step: gl.tensor, FEED: "Feed"
) -> None:
    produce(args, maps, ring, step, locate(args, piece.b, piece.h, FEED), piece.first, FEED)


@gluon.jit
def _produce_values(
    args: Args, maps: Maps, shared: Shared, piece: Piece, step: gl.tensor, FEEDS: "BackwardFeeds"
) -> None:
    """And K transposed. Neither is needed for the first product."""
    _produce_keys(args, maps, shared.v, piece, step, FEEDS.v)
    if FEEDS.dq_operand is not None:
        _produce_keys(args, maps, shared.dq_operand, piece, step, FEEDS.dq_operand)


@gluon.jit
def _copy_queries(
    args: Args,
    maps: Maps,
    queries: Piece,
    column: gl.tensor,
    memory: gl.shared_memory_descriptor,
    slot: gl.tensor,
    full: gl.shared_memory_descriptor,
    FEED: "Feed",
) -> None:
    head, blocks = locate(args, queries.b, queries.h, FEED), blocks_of(memory, slot, FEED.blocks)
    copy(args, maps, head, queries.first, column, Slot(blocks, full), FEED)


@gluon.jit
def _produce_queries(
    args: Args,
    maps: Maps,
    shared: Shared,
    queries: Piece,
    first_key: gl.tensor,
    is_interior: gl.tensor,
    count: gl.tensor,
    FEEDS: "BackwardFeeds",
) -> None:
    slot, phase = slot_and_phase(count, shared.q.shape[0])
    q_full, do_full = shared.q_full.index(slot), shared.do_full.index(slot)
    # The interior's vectors follow those of the edges.
    vector = gl.where(is_interior, FEEDS.row_vectors.blocks, 0)
    BIAS_BYTES: gl.constexpr = 0 if FEEDS.bias is None else FEEDS.bias.slot_bytes

    mbarrier.wait(shared.free.index(slot), phase ^ 1)
    mbarrier.expect(q_full, FEEDS.q.slot_bytes + FEEDS.row_vectors.slot_bytes + BIAS_BYTES)
    _copy_queries(args, maps, queries, 0, shared.q, slot, q_full, FEEDS.q)
    _copy_queries(args, maps, queries, vector, shared.row_vectors, slot, q_full, FEEDS.row_vectors)
    if FEEDS.bias is not None:
        _copy_queries(args, maps, queries, first_key, shared.bias, slot, q_full, FEEDS.bias)
    if FEEDS.transposed is None:
        mbarrier.expect(do_full, FEEDS.do.slot_bytes)
        _copy_queries(args, maps, queries, 0, shared.do, slot, do_full, FEEDS.do)
    else:
        TURNED_BYTES: gl.constexpr = FEEDS.transposed.do.slot_bytes + FEEDS.transposed.q.slot_bytes
        mbarrier.expect(do_full, FEEDS.do.slot_bytes + TURNED_BYTES)
        _copy_queries(args, maps, queries, 0, shared.do, slot, do_full, FEEDS.do)
        _copy_queries(args, maps, queries, 0, shared.dv_operand, slot, do_full, FEEDS.transposed.do)
        _copy_queries(args, maps, queries, 0, shared.dk_operand, slot, do_full, FEEDS.transposed.q)


@gluon.jit
def _produce_piece(
    args: Args,
    maps: Maps,
    shared: Shared,
    keys: Piece,
    step: gl.tensor,
    before: gl.tensor,
    K: "KeyTileSpec",
) -> gl.tensor:
    """V may have to wait until the keys before are done with, so it follows a query tile."""
    _produce_keys(args, maps, shared.k, keys, step, K.feeds.k)
    count = before
    for h in range(keys.h, keys.h + K.group, K.interleaved):
        piece = Piece(keys.b, h, keys.first)
        start, low, high, stop = visits(args, piece, K)
        for visit in range(stop - 1, start - 1, -1):
            tile, member = visited(args, piece, visit, K)
            queries, is_interior = (
                Piece(keys.b, h + member, tile * QUERIES),
                (visit >= low) & (visit < high),
            )
            _produce_queries(args, maps, shared, queries, keys.first, is_interior, count, K.feeds)
            if count == before:
                _produce_values(args, maps, shared, keys, step, K.feeds)
            count += 1
    if count == before:
        _produce_values(args, maps, shared, keys, step, K.feeds)
    return count


@gluon.jit
def producer(args: Args, maps: Maps, shared: Shared, K: "KeyTileSpec") -> None:
    number, step, count = gl.program_id(0), 0, 0
    while number < K.work.total(args):
        b, group, first_key = K.work.piece(args, number)
        if K.work.is_needed(args, b, group, first_key):
            announce(shared.queue, step, (b, group, first_key))
            keys = Piece(b, group * K.group, first_key)
            count = _produce_piece(args, maps, shared, keys, step, count, K)
            step += 1
        number = K.work.following(args, number)
    announce(shared.queue, step, (-1, 0, 0))
