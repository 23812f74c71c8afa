"""A forward region on Hopper: producers copy, and each consumer takes 64 queries at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.gluon import ping_pong
from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    beside,
    column,
    operand_layout,
    row,
)
from sdpa_graph.backends.triton.kernels.gluon.magnitudes import row_amax, thread_amax
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps, await_earlier_kernels
from sdpa_graph.backends.triton.kernels.gluon.queue import receive
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire
from sdpa_graph.backends.triton.kernels.gluon.votes import any_above, prepare_votes
from sdpa_graph.backends.triton.kernels.gluon.windows import store
from sdpa_graph.backends.triton.kernels.hopper import forward_16_bit, forward_coarse, forward_fp8
from sdpa_graph.backends.triton.kernels.hopper.forward_producer import (
    Shared,
    allocate_shared,
    other_producer,
    producer,
)
from sdpa_graph.backends.triton.kernels.hopper.forward_products import release_rows, skip
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import Descent, Own
from sdpa_graph.backends.triton.kernels.state import Args, Parts, Piece, RowStats
from sdpa_graph.nodes.specs.hopper import ForwardSpec


@gluon.jit
def _held(blocks: Parts, COUNT: gl.constexpr, K: "ForwardSpec") -> Parts:
    """The first COUNT parts move to registers, which spares shared memory's bandwidth."""
    dtype: gl.constexpr = blocks[0].dtype
    LAYOUT: gl.constexpr = operand_layout(accumulator_layout(K.slice, dtype), dtype)
    parts: Parts = ()
    for n in gl.static_range(len(blocks)):
        parts = parts + (blocks[n].load(LAYOUT) if n < COUNT else blocks[n],)
    return parts


@gluon.jit
def _take_rows(
    args: Args,
    shared: Shared,
    b: gl.tensor,
    h: gl.tensor,
    first: gl.tensor,
    rows_count: gl.tensor,
    K: "ForwardSpec",
) -> Own:
    SCORES: gl.constexpr = accumulator_layout(K.slice, K.loop.weight_type)
    NARROW: gl.constexpr = accumulator_layout(8, K.loop.weight_type)
    u = K.uniforms(args, b, h, column(first, SCORES))
    factor = softmax.factor_of(args, b, h, K.loop.softmax)
    blocks = acquire(shared.s_rows, rows_count)
    if factor <= 0.0:
        for n in gl.static_range(len(blocks)):
            blocks[n].store(softmax.signed(blocks[n].load(NARROW), factor))
        fence_async_shared()
    s_rows = _held(blocks, K.feeds.s.held_blocks, K)
    if K.feeds.dp is None:
        dp_rows = s_rows
    else:
        dp_rows = _held(acquire(shared.dp_rows, rows_count), K.feeds.dp.held_blocks, K)
    return Own(u, b, h, first, rows_count, softmax.positive(factor), s_rows, dp_rows)


@gluon.jit
def _finish(
    args: Args,
    maps: Maps,
    own: Own,
    sums: Parts,
    stats: RowStats,
    buffer: gl.shared_memory_descriptor,
    K: "ForwardSpec",
) -> None:
    total = gl.sum(stats.sum, 1)
    row_max, unit = softmax.finish(stats, own.factor, K.loop.softmax)
    of_rows = (row_max, total, gl.max(stats.weight_max, 1), unit)
    # The same registers, but a column such as Stats is then stored twice and not `width / 4` times.
    NARROW: gl.constexpr = accumulator_layout(8, K.loop.weight_type)
    for part in gl.static_range(K.parts):
        acc = gl.convert_layout(sums[part], NARROW, assert_trivial=True)
        i, d = column(own.first, NARROW), row(part * K.width, K.width, NARROW)
        row_max, total, weight_max, unit = [beside(each, acc) for each in of_rows]
        largest = beside(row_amax(thread_amax(acc)), acc)
        result = K.finish(args, own.b, own.h, i, d, acc, row_max, total, weight_max, unit, largest)
        if K.feeds.result is not None:
            piece = Piece(own.b, own.h, own.first)
            store(args, maps, piece, part * K.width, result, buffer, K.feeds.result.destination)


@gluon.jit
def _own_places(
    args: Args,
    own: Own,
    lowest: gl.tensor,
    highest: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "ForwardSpec",
) -> Descent:
    """Among the program's, which are `lowest..highest`."""
    start, low, high, stop = K.own_bounds(args, own.b, own.h, own.first)
    top = gl.minimum(gl.maximum(stop - 1, lowest), highest)
    start = gl.minimum(gl.maximum(start, lowest), top)
    low = gl.minimum(gl.maximum(low, start), top)
    high = gl.minimum(gl.maximum(high, low), top)
    if K.loop.quick is not None:  # only edges compute the weights as they are written
        i = column(own.first, accumulator_layout(K.slice, K.loop.weight_type))
        doubts = K.loop.quick.doubt(args, own.u, own.b, own.h, i) + (i * 0).to(gl.float32)
        high = gl.where(any_above(gl.max(doubts, 1), 0.0, CONSUMER), low, high)
    return Descent(start, low, high, top)


@gluon.jit
def _consumer(
    args: Args, maps: Maps, shared: Shared, CONSUMER: gl.constexpr, K: "ForwardSpec"
) -> None:
    IS_FP8: gl.constexpr = shared.operand.blocks.dtype.is_fp8()
    IS_COARSE: gl.constexpr = K.loop.softmax is not None and K.loop.softmax.coarse is not None
    EXACT: gl.constexpr = forward_fp8.attend if IS_FP8 else forward_16_bit.attend
    ATTEND: gl.constexpr = forward_coarse.attend if IS_COARSE else EXACT
    step, count = 0, 0
    if K.roles.consumers == CONSUMER + 1 and K.has_ping_pong:
        ping_pong.signal_next(CONSUMER, K.roles.consumers)
    b, h, origin, lowest, highest = receive(shared.queue, step)
    while b >= 0:
        first, rows_count = origin + CONSUMER * WARPGROUP_ROWS, step * K.roles.consumers + CONSUMER
        own = _take_rows(args, shared, b, h, first, rows_count, K)
        places = _own_places(args, own, lowest, highest, CONSUMER, K)
        release_rows(shared, rows_count, True, K)
        count = skip(shared, count, highest - places.top, CONSUMER, K)
        stats, sums, count = ATTEND(args, shared, own, places, count, CONSUMER, K)
        _finish(args, maps, own, sums, stats, shared.store_buffers.index(CONSUMER), K)
        count = skip(shared, count, places.start - lowest, CONSUMER, K)
        step += 1
        b, h, origin, lowest, highest = receive(shared.queue, step)
    if CONSUMER == 0 and K.has_ping_pong:
        ping_pong.wait(CONSUMER)  # the one that is left over
    tma.store_wait(0)


@gluon.jit
def _role(args: Args, maps: Maps, shared: Shared, ROLE: gl.constexpr, K: "ForwardSpec") -> None:
    await_earlier_kernels()
    if K.roles.consumers > ROLE:
        _consumer(args, maps, shared, ROLE, K)
    elif K.roles.consumers == ROLE:
        producer(args, maps, shared, K)
    else:
        other_producer(args, maps, shared, ROLE - K.roles.consumers, K)


@gluon.jit
def forward_kernel(args: Args, maps: Maps, K: "ForwardSpec") -> None:
    prepare_votes()
    shared = allocate_shared(K.feeds, K.roles)
    COUNT: gl.constexpr = K.roles.consumers + K.roles.producers
    # Here Triton can loop over a tuple, but not over a range.
    gl.warp_specialize(
        [(_role, (args, maps, shared, n, K)) for n in (0, 1, 2, 3, 4, 5, 6)[:COUNT]],
        K.roles.warps,
        K.roles.registers,
    )
