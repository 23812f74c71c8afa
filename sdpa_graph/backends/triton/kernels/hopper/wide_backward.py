"""dK and dV on Hopper, for heads so wide that a consumer's registers hold only one of them.

A program takes 64 keys at a time. One consumer makes S and sums dV. It hands S to the other, which
makes dP and sums dK.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    accumulator_layout,
    as_operand,
    beside,
    column,
    row,
    streamed,
)
from sdpa_graph.backends.triton.kernels.gluon.magnitudes import larger, row_amax, thread_amax
from sdpa_graph.backends.triton.kernels.gluon.memory import Maps, barriers, matrix
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    begin_product,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.gluon.queue import receive
from sdpa_graph.backends.triton.kernels.gluon.rings import (
    acquire,
    acquired,
    release,
    slot_and_phase,
)
from sdpa_graph.backends.triton.kernels.gluon.windows import store
from sdpa_graph.backends.triton.kernels.hopper.backward_carry import (
    allocate_carry,
    carry,
    with_carried,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_producer import (
    QUERIES,
    Shared,
    allocate_shared,
    producer,
    row_vectors,
    visited,
    visits,
    with_bias,
)
from sdpa_graph.backends.triton.kernels.hopper.backward_row_sum import add_row_sum
from sdpa_graph.backends.triton.kernels.state import Args, Parts, Piece, Uniforms
from sdpa_graph.nodes.specs.hopper import KeyGradient, WideBackwardSpec


class Handed(NamedTuple):
    """A tile of S for each slot of queries. Each consumer also has what it carries."""

    scores: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    carried_dv: Parts
    carried_dk: Parts


class Own(NamedTuple):
    u: Uniforms
    piece: Piece
    step: gl.tensor
    first_count: gl.tensor


class Sums(NamedTuple):
    """After `count` tiles."""

    parts: Parts
    largest: gl.tensor
    count: gl.tensor


@gluon.jit
def _parts(
    block: gl.shared_memory_descriptor,
    COUNT: gl.constexpr,
    WIDTH: gl.constexpr,
    AXIS: gl.constexpr = 1,
) -> Parts:
    parts: Parts = ()
    for n in gl.static_range(COUNT):
        parts = parts + (matrix(block).slice(n * WIDTH, WIDTH, dim=AXIS),)
    return parts


@gluon.jit
def _accumulate(
    args: Args,
    shared: Shared,
    handed: Handed,
    own: Own,
    state: Sums,
    start: gl.tensor,
    stop: gl.tensor,
    IS_DV: gl.constexpr,
    EDGE: gl.constexpr,
    K: "WideBackwardSpec",
) -> Sums:
    GRADIENT: gl.constexpr = K.dv if IS_DV else K.dk
    dtype: gl.constexpr = GRADIENT.weight_type
    SCORES: gl.constexpr = accumulator_layout(QUERIES, dtype)
    b, first_head, first = own.piece
    scores, scores_full = handed.scores, handed.full
    carried = handed.carried_dv if IS_DV else handed.carried_dk
    sums, largest, count = state
    for visit in range(stop - 1, start - 1, -1):
        sums = carry(args, carried, sums, count - own.first_count, 0, GRADIENT.carry)
        tile, member = visited(args, own.piece, visit, K)
        h, zero = first_head + member, visit >> 30
        slot, phase = slot_and_phase(count, shared.q.shape[0])
        i, j = streamed(tile * QUERIES, QUERIES, SCORES, EDGE), column(first, SCORES)
        q = _parts(shared.q.index(slot), K.dk_parts, K.dk_width)
        do = _parts(shared.do.index(slot), K.dv_parts, K.dv_width)
        mbarrier.wait(shared.q_full.index(slot), phase)
        rows = row_vectors(shared, slot, SCORES, K)
        u = with_bias(own.u, shared, slot, 0, SCORES, K)
        if IS_DV:
            k = _parts(acquired(shared.k, own.step, zero)[0], K.dk_parts, K.dk_width)
            s = finished((begin_product(k, q),))[0].to(gl.float32)
            scores.index(slot).store(s)
            mbarrier.arrive(scores_full.index(slot))
            weights = K.loop.first(args, u, b, h, i, j, rows, s, EDGE)[0]
            mbarrier.wait(shared.do_full.index(slot), phase)
        else:
            mbarrier.wait(shared.do_full.index(slot), phase)
            v = _parts(acquired(shared.v, own.step, zero)[0], K.dv_parts, K.dv_width)
            dp_token = begin_product(v, do)
            mbarrier.wait(scores_full.index(slot), phase)
            s = scores.index(slot).load(SCORES)
            kept = K.loop.first(args, u, b, h, i, j, rows, s, EDGE)[1]
            rows = row_vectors(shared, slot, SCORES, K)
            dp = finished((dp_token,))[0].to(gl.float32)
            found = K.loop.second(args, u, b, h, i, j, rows, s, dp, kept, EDGE)
            weights, _same, watched, factor, summed = found
            if K.loop.finish_amax is not None:
                largest = larger(largest, thread_amax(watched) * factor)
        left = as_operand(weights, dtype, accumulator_layout(sums[0].shape[1], dtype))
        operand = (shared.dv_operand if IS_DV else shared.dk_operand).index(slot)
        right = _parts(operand, len(sums), sums[0].shape[1], 0 if dtype.is_fp8() else 1)
        tokens = begin_accumulation(left, right, sums)
        if not IS_DV:
            add_row_sum(args, u, Piece(b, h, tile * QUERIES), summed, zero, EDGE, K.loop.row_sum)
        sums = finished(tokens)
        mbarrier.arrive(shared.free.index(slot))
        count += 1
    return Sums(sums, largest, count)


@gluon.jit
def _finish(
    args: Args,
    maps: Maps,
    buffer: gl.shared_memory_descriptor,
    piece: Piece,
    sums: Parts,
    GRADIENT: "KeyGradient",
) -> None:
    """A result leaves through the block of K or V that only its own consumer reads."""
    LAYOUT: gl.constexpr = sums[0].type.layout
    WIDTH: gl.constexpr = sums[0].shape[1]
    for part in gl.static_range(len(sums)):
        j, d = column(piece.first, LAYOUT), row(part * WIDTH, WIDTH, LAYOUT)
        result = GRADIENT.finish(args, piece.b, piece.h, j, d, sums[part])
        if GRADIENT.destination is not None:
            store(args, maps, piece, part * WIDTH, result, buffer, GRADIENT.destination)
    tma.store_wait(0)


@gluon.jit
def _consumer(
    args: Args,
    maps: Maps,
    shared: Shared,
    handed: Handed,
    IS_DV: gl.constexpr,
    K: "WideBackwardSpec",
) -> None:
    PARTS: gl.constexpr = K.dv_parts if IS_DV else K.dk_parts
    WIDTH: gl.constexpr = K.dv_width if IS_DV else K.dk_width
    GRADIENT: gl.constexpr = K.dv if IS_DV else K.dk
    dtype: gl.constexpr = GRADIENT.weight_type
    SCORES: gl.constexpr = accumulator_layout(QUERIES, dtype)
    step, count = 0, 0
    b, group, first = receive(shared.queue, step)
    while b >= 0:
        state = Sums(zero_sums(PARTS, WIDTH, dtype), thread_amax(zero_tile(QUERIES, dtype)), count)
        acquire(shared.k, step)
        acquire(shared.v, step)
        for h in range(group * K.group, (group + 1) * K.group, K.interleaved):
            start, low, high, stop = visits(args, Piece(b, h, first), K)
            own = Own(
                K.uniforms(args, b, h, column(first, SCORES)), Piece(b, h, first), step, count
            )
            state = _accumulate(args, shared, handed, own, state, high, stop, IS_DV, True, K)
            state = _accumulate(args, shared, handed, own, state, low, high, IS_DV, False, K)
            if K.has_lower_edge:
                state = _accumulate(args, shared, handed, own, state, start, low, IS_DV, True, K)
        carried = handed.carried_dv if IS_DV else handed.carried_dk
        sums = with_carried(args, carried, state.parts, state.count - count, 0, GRADIENT.carry)
        count = state.count
        if K.loop.finish_amax is not None and not IS_DV:
            j = column(first, SCORES)
            K.loop.finish_amax(args, b, group, j, beside(row_amax(state.largest), j))
        own_ring = shared.k if IS_DV else shared.v
        release(shared.v if IS_DV else shared.k, step)
        buffer = own_ring.blocks.index(slot_and_phase(step, own_ring.full.shape[0])[0])
        _finish(args, maps, buffer, Piece(b, group, first), sums, GRADIENT)
        release(own_ring, step)
        step += 1
        b, group, first = receive(shared.queue, step)


@gluon.jit
def wide_backward_kernel(args: Args, maps: Maps, K: "WideBackwardSpec") -> None:
    shared = allocate_shared(K.feeds)
    # Four rows' runs of 8 numbers fall in different banks.
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    scores = gl.allocate_shared_memory(K.scores.dtype, K.scores.shape, LAYOUT)
    handed = Handed(
        scores,
        barriers(shared.q.shape[0], 1),
        allocate_carry(K.dv.carry),
        allocate_carry(K.dk.carry),
    )
    gl.warp_specialize(
        [
            (_consumer, (args, maps, shared, handed, True, K)),
            (_consumer, (args, maps, shared, handed, False, K)),
            (producer, (args, maps, shared, K)),
        ],
        K.roles.warps,
        K.roles.registers,
    )
