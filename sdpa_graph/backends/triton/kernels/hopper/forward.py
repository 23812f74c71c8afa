"""A forward region on Hopper.

Programs are persistent. One warp copies, and two warpgroups each take 64 queries through the keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma_wait,
)

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.hopper.compat import tma_load
from sdpa_graph.backends.triton.kernels.hopper.forward_step import (
    KEYS,
    Own,
    attend,
    begin_scores,
    end_pipeline,
    start_pipeline,
)
from sdpa_graph.backends.triton.kernels.hopper.layouts import (
    LOAD_REGISTERS,
    MATH_REGISTERS,
    WARPGROUP_ROWS,
    accumulator_layout,
    beside,
    column,
    operand_layout,
    row,
)
from sdpa_graph.backends.triton.kernels.hopper.magnitudes import row_amax, thread_amax
from sdpa_graph.backends.triton.kernels.hopper.memory import buffers, load_rows, store_rows
from sdpa_graph.backends.triton.kernels.hopper.rings import Ring, acquire, claim, release, ring_of

QUERIES = gl.constexpr(128)


class Shared(NamedTuple):
    """Both warpgroups read each block of K and V. They have blocks of Q and O to themselves."""

    q: Ring
    k: Ring
    v: Ring
    o: gl.shared_memory_descriptor


@gluon.jit
def _tile_number(step: gl.tensor, sizes: gl.tuple) -> gl.tensor:
    """Programs take turns, `sizes.run` neighbouring tiles at a time: one or two."""
    turn = gl.program_id(0) + (step >> (sizes.run - 1)) * gl.num_programs(0)
    return turn * sizes.run + (step & (sizes.run - 1))


@gluon.jit
def _step_count(sizes: gl.tuple) -> gl.tensor:
    steps = (
        gl.cdiv(gl.cdiv(sizes.tiles, sizes.run) - gl.program_id(0), gl.num_programs(0)) * sizes.run
    )
    return steps - gl.maximum(_tile_number(steps - 1, sizes) + 1 - sizes.tiles, 0)


@gluon.jit
def _work(args: gl.tuple, sizes: gl.tuple, step: gl.tensor, K: gl.constexpr) -> gl.tuple:
    """A head's query tiles alternate between its two ends, which evens out a causal mask's work."""
    number = _tile_number(step, sizes)
    head, place = number // sizes.row_tiles, number % sizes.row_tiles
    b, h = head // sizes.heads, head % sizes.heads
    first = gl.where(place % 2 == 0, sizes.row_tiles - 1 - place // 2, place // 2) * QUERIES
    start, low, high, stop = K.bounds(args, b, h, first)
    # Places go from `top` down. The top one starts the pipeline, masked, even for empty rows.
    top = gl.maximum(stop - 1, start)
    return b, h, first, start, gl.minimum(low, top), gl.minimum(high, top), top


@gluon.jit
def _load_role(
    args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, shared: gl.tuple, K: gl.constexpr
) -> None:
    count = 0
    for step in range(_step_count(sizes)):
        b, h, first, start, _low, _high, top = _work(args, sizes, step, K)
        q_at, k_at, v_at = K.locate_q(args, b, h), K.locate_k(args, b, h), K.locate_v(args, b, h)
        for group in gl.static_range(2):
            full, block = claim(shared.q, 2 * step + group, maps.q)
            load_rows(maps.q, q_at, first + group * WARPGROUP_ROWS, full, block)
        full, block = claim(shared.k, count, maps.k)
        load_rows(maps.k, k_at, K.tile(args, b, h, first, top) * KEYS, full, block)
        for done in range(top + 1 - start):
            place = top - done
            tile = K.tile(args, b, h, first, place)
            if place > start:  # K is used a tile ahead of V
                next_tile = K.tile(args, b, h, first, place - 1)
                k_full, k = claim(shared.k, count + 1, maps.k)
                load_rows(maps.k, k_at, next_tile * KEYS, k_full, k)
            v_full, v = claim(shared.v, count, maps.v)
            if maps.v.dtype.is_fp8():
                tma_load(maps.v, [v_at + tile * maps.v.block_type.shape[0], 0], v_full, v)
            else:
                load_rows(maps.v, v_at, tile * KEYS, v_full, v)
            count += 1


@gluon.jit
def _finish(
    args: gl.tuple, maps: gl.tuple, own: gl.tuple, acc: gl.tensor, rows: gl.tuple, K: gl.constexpr
) -> gl.tensor:
    peak, total, heaviest, unit = rows
    # The same registers, but a column such as Stats is then stored twice and not D / 4 times.
    NARROW: gl.constexpr = accumulator_layout(8, maps.q.dtype)
    acc = gl.convert_layout(acc, NARROW, assert_trivial=True)
    i, d = column(own.first, NARROW), row(0, acc.shape[1], NARROW)
    peak, total, unit = beside(peak, acc), beside(total, acc), beside(unit, acc)
    largest = beside(row_amax(thread_amax(acc)), acc)
    return K.finish(
        args, own.b, own.h, i, d, acc, peak, total, beside(heaviest, acc), unit, largest
    )


@gluon.jit
def _math_role(
    args: gl.tuple,
    sizes: gl.tuple,
    maps: gl.tuple,
    shared: gl.tuple,
    GROUP: gl.constexpr,
    K: gl.constexpr,
) -> None:
    D: gl.constexpr = maps.q.block_type.shape[4]
    SCORES: gl.constexpr = accumulator_layout(KEYS, maps.q.dtype)
    RESULT: gl.constexpr = accumulator_layout(D, maps.q.dtype)
    count = 0
    for step in range(_step_count(sizes)):
        b, h, first, start, low, high, top = _work(args, sizes, step, K)
        u, factor = K.uniforms(args, b, h), K.factor(args, b, h)
        q_count = 2 * step + GROUP
        q_block = acquire(shared.q, q_count)
        if factor <= 0.0:
            q_block.store(softmax.signed(q_block.load(RESULT), factor))
            fence_async_shared()
        q = q_block.load(operand_layout(SCORES, maps.q.dtype)) if K.q_in_registers else q_block
        own = Own(u, b, h, first, first + GROUP * WARPGROUP_ROWS, q, softmax.positive(factor))

        s = warpgroup_mma_wait(0, deps=[begin_scores(q, shared, count)])
        release(shared.k, count)
        if K.q_in_registers:
            release(shared.q, q_count)
        acc = gl.zeros([WARPGROUP_ROWS, D], gl.float32, RESULT)
        state = start_pipeline(args, own, s, top, acc, count, K)
        # Upper edge, interior, lower edge. Going round twice keeps one copy of each loop.
        for side in range(2):
            edge_start, edge_stop = gl.where(side == 0, high, start), gl.where(side == 0, top, low)
            state = attend(args, shared, own, state, edge_start, edge_stop, True, K)
            state = attend(args, shared, own, state, low, gl.where(side == 0, high, low), False, K)
        if not K.q_in_registers:
            release(shared.q, q_count)
        rows, acc, count = end_pipeline(shared, own, state, K)

        o = _finish(args, maps, own, acc, rows, K)
        if K.copies_o:
            tma.store_wait(0)
            store_rows(maps.o, K.locate_o(args, b, h), own.first, o, shared.o.index(GROUP))
    tma.store_wait(0)


@gluon.jit
def forward_kernel(args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, K: gl.constexpr) -> None:
    q = ring_of(maps.q, K.q_ring, 1)
    o = buffers(maps.o, 2) if K.copies_o else q.blocks
    shared = Shared(q, ring_of(maps.k, K.ring, 2), ring_of(maps.v, K.ring, 2), o)
    gl.warp_specialize(
        [
            (_math_role, (args, sizes, maps, shared, 0, K)),
            (_math_role, (args, sizes, maps, shared, 1, K)),
            (_load_role, (args, sizes, maps, shared, K)),
        ],
        [4, 1],
        [MATH_REGISTERS, LOAD_REGISTERS],
    )
