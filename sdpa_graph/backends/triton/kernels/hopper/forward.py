"""A forward region on Hopper: one warp copies, and each warpgroup takes 64 queries at a time."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    beside,
    column,
    operand_layout,
    row,
)
from sdpa_graph.backends.triton.kernels.gluon.magnitudes import row_amax, thread_amax
from sdpa_graph.backends.triton.kernels.gluon.memory import await_earlier_kernels, send
from sdpa_graph.backends.triton.kernels.gluon.ping_pong import await_turn, pass_turn
from sdpa_graph.backends.triton.kernels.gluon.queue import receive
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire
from sdpa_graph.backends.triton.kernels.gluon.votes import any_above, prepare_votes
from sdpa_graph.backends.triton.kernels.hopper import forward_16_bit, forward_fp8
from sdpa_graph.backends.triton.kernels.hopper.forward_producer import allocate, copy_role
from sdpa_graph.backends.triton.kernels.hopper.forward_products import release_rows, skip
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import Own, last_rows


@gluon.jit
def _held(blocks: gl.tuple, COUNT: gl.constexpr, K: gl.constexpr) -> gl.tuple:
    """The first COUNT parts move to registers, which spares shared memory's bandwidth."""
    dtype: gl.constexpr = blocks[0].dtype
    LAYOUT: gl.constexpr = operand_layout(accumulator_layout(K.keys, dtype), dtype)
    parts = ()
    for n in gl.static_range(len(blocks)):
        parts = parts + (blocks[n].load(LAYOUT) if n < COUNT else blocks[n],)  # type: ignore[assignment]
    return parts


@gluon.jit
def _take_rows(
    args: gl.tuple,
    shared: gl.tuple,
    b: gl.tensor,
    h: gl.tensor,
    first: gl.tensor,
    rows_count: gl.tensor,
    K: gl.constexpr,
) -> Own:
    SCORES: gl.constexpr = accumulator_layout(K.keys, K.weight_type)
    u, factor = K.uniforms(args, b, h, column(first, SCORES)), K.factor(args, b, h)
    blocks = acquire(shared.s_rows, rows_count)
    if factor <= 0.0:
        for n in gl.static_range(len(blocks)):
            blocks[n].store(
                softmax.signed(blocks[n].load(accumulator_layout(8, K.weight_type)), factor)
            )
        fence_async_shared()
    s_rows = _held(blocks, K.s_held, K)
    dp_rows = _held(acquire(shared.dp_rows, rows_count), K.dp_held, K) if K.has_dp else s_rows
    return Own(u, b, h, first, rows_count, softmax.positive(factor), s_rows, dp_rows)


@gluon.jit
def _finish(
    args: gl.tuple,
    maps: gl.tuple,
    own: gl.tuple,
    sums: gl.tuple,
    rows: gl.tuple,
    outbox: gl.shared_memory_descriptor,
    K: gl.constexpr,
) -> None:
    # The same registers, but a column such as Stats is then stored twice and not `width / 4` times.
    NARROW: gl.constexpr = accumulator_layout(8, K.weight_type)
    for part in gl.static_range(K.parts):
        acc = gl.convert_layout(sums[part], NARROW, assert_trivial=True)
        i, d = column(own.first, NARROW), row(part * K.width, K.width, NARROW)
        row_max, total, weight_max, unit = [beside(each, acc) for each in rows]
        largest = beside(row_amax(thread_amax(acc)), acc)
        result = K.finish(args, own.b, own.h, i, d, acc, row_max, total, weight_max, unit, largest)
        if K.copies_result:
            location = K.locate_result(args, own.b, own.h)
            send(maps.result, location, own.first, part * K.width, result, outbox)


@gluon.jit
def _own_places(
    args: gl.tuple,
    own: gl.tuple,
    lowest: gl.tensor,
    highest: gl.tensor,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """(start, low, high, top) among the program's. Even empty rows take `top`, as an edge."""
    start, low, high, stop = K.own_bounds(args, own.b, own.h, own.first)
    top = gl.minimum(gl.maximum(stop - 1, lowest), highest)
    start = gl.minimum(gl.maximum(start, lowest), top)
    low = gl.minimum(gl.maximum(low, start), top)
    high = gl.minimum(gl.maximum(high, low), top)
    if not K.has_softmax:  # only edges compute the weights as they are written
        i = column(own.first, accumulator_layout(K.keys, K.weight_type))
        doubts = gl.max(K.doubt(args, own.u, own.b, own.h, i) + (i * 0).to(gl.float32), 1)
        high = gl.where(any_above(doubts, 0.0, GROUP), low, high)
    return start, low, high, top


@gluon.jit
def _math_role(
    args: gl.tuple, maps: gl.tuple, shared: gl.tuple, GROUP: gl.constexpr, K: gl.constexpr
) -> None:
    await_earlier_kernels()
    step, count = 0, 0
    if K.warpgroups == GROUP + 1:
        pass_turn(GROUP, K)
    b, h, origin, lowest, highest = receive(shared.queue, step)
    while b >= 0:
        first, rows_count = origin + GROUP * WARPGROUP_ROWS, step * K.warpgroups + GROUP
        own = _take_rows(args, shared, b, h, first, rows_count, K)
        places = _own_places(args, own, lowest, highest, GROUP, K)
        release_rows(shared, rows_count, True, K)
        count = skip(shared, count, highest - places[-1], GROUP, K)
        if K.weight_type.is_fp8():
            rows, sums, count = forward_fp8.attend(args, shared, own, places, count, GROUP, K)
        else:
            rows, sums, count = forward_16_bit.attend(args, shared, own, places, count, GROUP, K)
        _finish(args, maps, own, sums, last_rows(own, rows, K), shared.outboxes.index(GROUP), K)
        count = skip(shared, count, places[0] - lowest, GROUP, K)
        step += 1
        b, h, origin, lowest, highest = receive(shared.queue, step)
    if GROUP == 0:
        await_turn(GROUP)  # the one that is left over
    tma.store_wait(0)


@gluon.jit
def forward_kernel(args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, K: gl.constexpr) -> None:
    prepare_votes()
    shared = allocate(maps, K)
    if K.warpgroups == 2:
        gl.warp_specialize(
            [
                (_math_role, (args, maps, shared, 0, K)),
                (_math_role, (args, maps, shared, 1, K)),
                (copy_role, (args, sizes, maps, shared, K)),
            ],
            [4, 1],
            [K.registers, K.copier_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_math_role, (args, maps, shared, 0, K)),
                (_math_role, (args, maps, shared, 1, K)),
                (_math_role, (args, maps, shared, 2, K)),
                (copy_role, (args, sizes, maps, shared, K)),
            ],
            [4, 4, 1],
            [K.registers, K.registers, K.copier_registers],
        )
