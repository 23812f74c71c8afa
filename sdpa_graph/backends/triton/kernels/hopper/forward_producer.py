"""The producers of a Hopper forward program, and the shared memory that they fill."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels.gluon.feeds import Head, locate, produce
from sdpa_graph.backends.triton.kernels.gluon.layouts import WARPGROUP_ROWS
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps, allocate
from sdpa_graph.backends.triton.kernels.gluon.queue import announce, queue_of, receive
from sdpa_graph.backends.triton.kernels.gluon.rings import Ring, ring_of
from sdpa_graph.backends.triton.kernels.gluon.transposing import transpose
from sdpa_graph.backends.triton.kernels.state import Args, Piece
from sdpa_graph.nodes.specs.hopper import ForwardFeeds, ForwardSpec, Roles


class Shared(NamedTuple):
    """A ring that the region has no use for stands for another."""

    queue: Ring
    s_rows: Ring
    s_columns: Ring
    dp_rows: Ring
    dp_columns: Ring
    bias: Ring
    operand: Ring
    untransposed: Ring
    store_buffers: gl.shared_memory_descriptor


@gluon.jit
def allocate_shared(FEEDS: "ForwardFeeds", ROLES: "Roles") -> Shared:
    CONSUMERS: gl.constexpr = ROLES.consumers
    s_rows, s_columns = ring_of(FEEDS.s.rows, 1), ring_of(FEEDS.s.columns, CONSUMERS)
    return Shared(
        queue_of(5, CONSUMERS + ROLES.producers - 1),
        s_rows,
        s_columns,
        s_rows if FEEDS.dp is None else ring_of(FEEDS.dp.rows, 1),
        s_columns if FEEDS.dp is None else ring_of(FEEDS.dp.columns, CONSUMERS),
        s_columns if FEEDS.bias is None else ring_of(FEEDS.bias, CONSUMERS),
        s_columns if FEEDS.operand is None else ring_of(FEEDS.operand, CONSUMERS),
        s_columns if FEEDS.untransposed is None else ring_of(FEEDS.untransposed, 1),
        s_rows.blocks if FEEDS.result is None else allocate(FEEDS.result.store_buffers),
    )


class Heads(NamedTuple):
    """Of what each step copies. One that the region has no use for stands for another."""

    s: Head
    dp: Head
    operand: Head


@gluon.jit
def _produce_rows(
    args: Args, maps: Maps, shared: Shared, piece: Piece, step: gl.tensor, K: "ForwardSpec"
) -> None:
    b, h, first = piece
    s_head = locate(args, b, h, K.feeds.s.rows)
    for consumer in gl.static_range(K.roles.consumers):
        count, row = step * K.roles.consumers + consumer, first + consumer * WARPGROUP_ROWS
        produce(args, maps, shared.s_rows, count, s_head, row, K.feeds.s.rows)
        if K.feeds.dp is not None:
            dp_head = locate(args, b, h, K.feeds.dp.rows)
            produce(args, maps, shared.dp_rows, count, dp_head, row, K.feeds.dp.rows)


@gluon.jit
def _produce_for_products(
    args: Args,
    maps: Maps,
    shared: Shared,
    piece: Piece,
    heads: Heads,
    place: gl.tensor,
    count: gl.tensor,
    PRODUCER: gl.constexpr,
    K: "ForwardSpec",
) -> None:
    b, h, first = piece
    key = K.loop.tile(args, b, h, first, place) * K.keys
    produce(args, maps, shared.s_columns, count, heads.s, key, K.feeds.s.columns, 0, PRODUCER)
    if K.feeds.dp is not None:
        produce(
            args, maps, shared.dp_columns, count, heads.dp, key, K.feeds.dp.columns, 0, PRODUCER
        )
    if K.feeds.untransposed is not None:
        produce(args, maps, shared.untransposed, count, heads.operand, key, K.feeds.untransposed)
    if K.feeds.bias is not None:
        head = locate(args, b, h, K.feeds.bias)
        produce(args, maps, shared.bias, count, head, first, K.feeds.bias, key, PRODUCER)


@gluon.jit
def _produce_piece(
    args: Args,
    maps: Maps,
    shared: Shared,
    piece: Piece,
    start: gl.tensor,
    top: gl.tensor,
    step: gl.tensor,
    count: gl.tensor,
    PRODUCER: gl.constexpr,
    K: "ForwardSpec",
) -> gl.tensor:
    b, h, first = piece
    s_head = locate(args, b, h, K.feeds.s.columns)
    OPERAND: gl.constexpr = (
        K.feeds.operand if K.feeds.untransposed is None else K.feeds.untransposed
    )
    heads = Heads(
        s_head,
        s_head if K.feeds.dp is None else locate(args, b, h, K.feeds.dp.columns),
        s_head if K.feeds.operand is None else locate(args, b, h, OPERAND),
    )
    if PRODUCER == 0:
        _produce_rows(args, maps, shared, piece, step, K)
    _produce_for_products(args, maps, shared, piece, heads, top, count, PRODUCER, K)
    for done in range(top + 1 - start):
        place = top - done
        key = K.loop.tile(args, b, h, first, place) * K.keys
        if place > start:  # the products run a tile ahead of the accumulation
            _produce_for_products(
                args, maps, shared, piece, heads, place - 1, count + 1, PRODUCER, K
            )
        if K.feeds.untransposed is not None:
            assert K.feeds.operand is not None
            transpose(shared.untransposed, shared.operand, count, K.feeds.operand)
        elif K.feeds.operand is not None:
            produce(
                args, maps, shared.operand, count, heads.operand, key, K.feeds.operand, 0, PRODUCER
            )
        count += 1
    return count


@gluon.jit
def producer(args: Args, maps: Maps, shared: Shared, K: "ForwardSpec") -> None:
    """The first one also picks the work."""
    number, step, count = gl.program_id(0), 0, 0
    while number < K.work.total(args):
        b, h, first = K.work.piece(args, number)
        if K.work.is_needed(args, b, h, first):
            start, _low, _high, stop = K.loop.bounds(args, b, h, first)
            # Places go from the top down. That one starts the pipeline, even for empty rows.
            top = gl.maximum(stop - 1, start)
            announce(shared.queue, step, (b, h, first, start, top))
            piece = Piece(b, h, first)
            count = _produce_piece(args, maps, shared, piece, start, top, step, count, 0, K)
            step += 1
        number = K.work.following(args, number)
    announce(shared.queue, step, (-1, 0, 0, 0, 0))


@gluon.jit
def other_producer(
    args: Args, maps: Maps, shared: Shared, PRODUCER: gl.constexpr, K: "ForwardSpec"
) -> None:
    step, count = 0, 0
    b, h, first, start, top = receive(shared.queue, step)
    while b >= 0:
        piece = Piece(b, h, first)
        count = _produce_piece(args, maps, shared, piece, start, top, step, count, PRODUCER, K)
        step += 1
        b, h, first, start, top = receive(shared.queue, step)
