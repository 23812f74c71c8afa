"""dK and dV on Hopper, for heads so wide that a warpgroup's registers hold only one of them.

A program takes 64 keys at a time. One warpgroup makes S and sums dV. It hands S to the other, which
makes dP and sums dK.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    WARPGROUP_ROWS,
    accumulator_layout,
    as_operand,
    column,
    row,
    streamed,
)
from sdpa_graph.backends.triton.kernels.gluon.memory import barriers, matrix, send
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    begin_product,
    finished,
    zero_sums,
)
from sdpa_graph.backends.triton.kernels.gluon.queue import receive
from sdpa_graph.backends.triton.kernels.gluon.rings import (
    acquire,
    acquired,
    release,
    slot_and_phase,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import (
    QUERIES,
    allocate,
    copy_role,
    row_vectors,
    visited,
    visits,
    with_bias,
)


@gluon.jit
def _parts(
    block: gl.shared_memory_descriptor, COUNT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.tuple:
    parts = ()
    for n in gl.static_range(COUNT):
        parts = parts + (matrix(block).slice(n * WIDTH, WIDTH, dim=1),)  # type: ignore[assignment]
    return parts


@gluon.jit
def _accumulate(
    args: gl.tuple,
    copied: gl.tuple,
    handed: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    IS_DV: gl.constexpr,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    dtype: gl.constexpr = copied.q.dtype
    SCORES: gl.constexpr = accumulator_layout(QUERIES, dtype)
    uniforms, b, first_head, first, step = own
    scores, scores_full = handed
    sums, count = state
    for visit in range(stop - 1, start - 1, -1):
        tile, member = visited(args, b, first_head, first, visit, K)
        h, zero = first_head + member, visit >> 30
        slot, phase = slot_and_phase(count, K.depth)
        i, j = streamed(tile * QUERIES, QUERIES, SCORES, EDGE), column(first, SCORES)
        q = _parts(copied.q.index(slot), K.dk_parts, K.dk_width)
        do = _parts(copied.do.index(slot), K.dv_parts, K.dv_width)
        mbarrier.wait(copied.q_full.index(slot), phase)
        rows = row_vectors(copied, slot, SCORES, K)
        u = with_bias(uniforms, copied, slot, 0, SCORES, K)
        if IS_DV:
            k = _parts(acquired(copied.k, step, zero)[0], K.dk_parts, K.dk_width)
            s = finished((begin_product(k, q),))[0]
            scores.index(slot).store(s)
            mbarrier.arrive(scores_full.index(slot))
            weights = K.first(args, u, b, h, i, j, rows, s, EDGE)[0]
            mbarrier.wait(copied.do_full.index(slot), phase)
        else:
            mbarrier.wait(copied.do_full.index(slot), phase)
            v = _parts(acquired(copied.v, step, zero)[0], K.dv_parts, K.dv_width)
            dp_token = begin_product(v, do)
            mbarrier.wait(scores_full.index(slot), phase)
            s = scores.index(slot).load(SCORES)
            kept = K.first(args, u, b, h, i, j, rows, s, EDGE)[1]
            rows = row_vectors(copied, slot, SCORES, K)
            dp = finished((dp_token,))[0]
            weights = K.second(args, u, b, h, i, j, rows, s, dp, kept, EDGE)[0]
        left = as_operand(weights, dtype, accumulator_layout(sums[0].shape[1], dtype))
        sums = finished(begin_accumulation(left, do if IS_DV else q, sums))
        mbarrier.arrive(copied.free.index(slot))
        count += 1
    return sums, count


@gluon.jit
def _finish(
    args: gl.tuple,
    maps: gl.tuple,
    outbox: gl.shared_memory_descriptor,
    work: gl.tuple,
    sums: gl.tuple,
    IS_DV: gl.constexpr,
    K: gl.constexpr,
) -> None:
    """A result leaves through the block of K or V that only its own warpgroup reads."""
    LAYOUT: gl.constexpr = sums[0].type.layout
    WIDTH: gl.constexpr = sums[0].shape[1]
    b, group, first = work
    for part in gl.static_range(len(sums)):
        j, d = column(first, LAYOUT), row(part * WIDTH, WIDTH, LAYOUT)
        if IS_DV:
            result = K.finish_dv(args, b, group, j, d, sums[part])
            if K.copies_dv:
                location = K.locate_dv(args, b, group)
                send(maps.dv, location, first, part * WIDTH, result, outbox)
        else:
            result = K.finish_dk(args, b, group, j, d, sums[part])
            if K.copies_dk:
                location = K.locate_dk(args, b, group)
                send(maps.dk, location, first, part * WIDTH, result, outbox)
    tma.store_wait(0)


@gluon.jit
def _math_role(
    args: gl.tuple,
    maps: gl.tuple,
    copied: gl.tuple,
    handed: gl.tuple,
    IS_DV: gl.constexpr,
    K: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = K.dv_parts if IS_DV else K.dk_parts
    WIDTH: gl.constexpr = K.dv_width if IS_DV else K.dk_width
    step, count = 0, 0
    b, group, first = receive(copied.queue, step)
    while b >= 0:
        state = (zero_sums(PARTS, WIDTH, maps.q.dtype), count)
        acquire(copied.k, step)
        acquire(copied.v, step)
        for h in range(group * K.group, (group + 1) * K.group, K.interleaved):
            start, low, high, stop = visits(args, b, h, first, K)
            own = (K.uniforms(args, b, h), b, h, first, step)
            state = _accumulate(args, copied, handed, own, state, high, stop, IS_DV, True, K)
            state = _accumulate(args, copied, handed, own, state, low, high, IS_DV, False, K)
            if K.has_lower_edge:
                state = _accumulate(args, copied, handed, own, state, start, low, IS_DV, True, K)
        sums, count = state
        own_ring = copied.k if IS_DV else copied.v
        release(copied.v if IS_DV else copied.k, step)
        outbox = own_ring.blocks.index(slot_and_phase(step, own_ring.full.shape[0])[0])
        _finish(args, maps, outbox, (b, group, first), sums, IS_DV, K)
        release(own_ring, step)
        step += 1
        b, group, first = receive(copied.queue, step)


@gluon.jit
def wide_backward_kernel(args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, K: gl.constexpr) -> None:
    copied = allocate(maps, K)
    # Four rows' runs of 8 numbers fall in different banks.
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    scores = gl.allocate_shared_memory(gl.float32, [K.depth, WARPGROUP_ROWS, QUERIES], LAYOUT)
    handed = (scores, barriers(K.depth, 1))
    gl.warp_specialize(
        [
            (_math_role, (args, maps, copied, handed, True, K)),
            (_math_role, (args, maps, copied, handed, False, K)),
            (copy_role, (args, sizes, maps, copied, K)),
        ],
        [4, 1],
        [K.registers, K.copier_registers],
    )
