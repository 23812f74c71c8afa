"""A forward region on Hopper.

Programs are persistent. One warp copies, and two warpgroups each take 64 queries through the keys.
A tile's exponentials are computed while the previous tile's weights meet V.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from sdpa_graph.backends.triton.kernels import softmax
from sdpa_graph.backends.triton.kernels.hopper.compat import tma_load
from sdpa_graph.backends.triton.kernels.hopper.layouts import (
    LOAD_REGISTERS,
    MATH_REGISTERS,
    WARPGROUP_ROWS,
    accumulator_layout,
    as_operand,
    column,
    operand_layout,
    packed,
    row,
    unpacked,
)
from sdpa_graph.backends.triton.kernels.hopper.memory import (
    barriers,
    buffers,
    load_rows,
    matrix,
    store_rows,
)
from sdpa_graph.backends.triton.kernels.loops import tile_ranges

QUERIES, KEYS = gl.constexpr(128), gl.constexpr(128)


class Shared(NamedTuple):
    """Q and O have a block for each warpgroup. K and V are rings."""

    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    o: gl.shared_memory_descriptor
    q_full: gl.shared_memory_descriptor
    q_free: gl.shared_memory_descriptor
    k_full: gl.shared_memory_descriptor
    k_free: gl.shared_memory_descriptor
    v_full: gl.shared_memory_descriptor
    v_free: gl.shared_memory_descriptor


@gluon.jit
def _tile_number(step: gl.tensor, sizes: gl.tuple) -> gl.tensor:
    """Programs take turns, `sizes.run` neighbouring tiles at a time."""
    turn = gl.program_id(0) + step // sizes.run * gl.num_programs(0)
    return turn * sizes.run + step % sizes.run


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
    start, low, high, stop = tile_ranges(args, b, h, first, QUERIES, KEYS, K)
    # Key tiles go from `top` down. The top one starts the pipeline, masked, even for empty rows.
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
            full = shared.q_full.index(group)
            mbarrier.wait(shared.q_free.index(group), (step & 1) ^ 1)
            mbarrier.expect(full, maps.q.block_type.nbytes)
            load_rows(maps.q, q_at, first + group * WARPGROUP_ROWS, full, shared.q.index(group))
        for done in range(top + 1 - start):
            tile, slot, phase = top - done, count % K.ring, (count // K.ring & 1) ^ 1
            k_full, v_full = shared.k_full.index(slot), shared.v_full.index(slot)
            mbarrier.wait(shared.k_free.index(slot), phase)
            mbarrier.expect(k_full, maps.k.block_type.nbytes)
            load_rows(maps.k, k_at, tile * KEYS, k_full, shared.k.index(slot))
            mbarrier.wait(shared.v_free.index(slot), phase)
            mbarrier.expect(v_full, maps.v.block_type.nbytes)
            if maps.v.dtype.is_fp8():
                v_row = v_at + tile * maps.v.block_type.shape[0]
                tma_load(maps.v, [v_row, 0], v_full, shared.v.index(slot))
            else:
                load_rows(maps.v, v_at, tile * KEYS, v_full, shared.v.index(slot))
            count += 1


@gluon.jit
def _begin_scores(
    q: gl.tensor, shared: gl.tuple, count: gl.tensor, K: gl.constexpr
) -> gl.base_value:
    mbarrier.wait(shared.k_full.index(count % K.ring), count // K.ring & 1)
    k = matrix(shared.k.index(count % K.ring))
    unused = gl.zeros([WARPGROUP_ROWS, KEYS], gl.float32, accumulator_layout(KEYS, q.dtype))
    return warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _begin_drain(
    weights: gl.tensor, acc: gl.tensor, shared: gl.tuple, count: gl.tensor, K: gl.constexpr
) -> gl.base_value:
    mbarrier.wait(shared.v_full.index(count % K.ring), count // K.ring & 1)
    v = matrix(shared.v.index(count % K.ring))
    if v.dtype.is_fp8():
        left, unused = unpacked(weights, v), gl.zeros_like(acc)
        return warpgroup_mma(left, v.permute((1, 0)), unused, use_acc=False, is_async=True)
    else:
        return warpgroup_mma(weights, v, acc, is_async=True)


@gluon.jit
def _end_drain(
    drained: gl.tensor, acc: gl.tensor, decay: gl.tensor, dtype: gl.constexpr
) -> gl.tensor:
    """FP8 wgmma keeps only about 14 bits of a sum, so tiles are summed here, in fp32."""
    if dtype.is_fp8():
        return gl.fma(acc, _for_accumulator(decay, acc), drained)
    else:
        return drained


@gluon.jit
def _weigh(
    args: gl.tuple,
    own: gl.tuple,
    rows: gl.tuple,
    s: gl.tensor,
    tile: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    u, b, h, first, _q, factor = own
    SCORES: gl.constexpr = s.type.layout
    i, j = column(first, SCORES), row(tile * KEYS, KEYS, SCORES)
    rows, e, decay = softmax.advance(rows, K.score(args, u, b, h, i, j, s, EDGE), factor, K)
    return rows, K.weight(args, u, b, h, i, j, s, e, EDGE), decay


@gluon.jit
def _for_accumulator(vector: gl.tensor, acc: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    return gl.convert_layout(vector, layout, assert_trivial=True)[:, None]


@gluon.jit
def _attend(
    args: gl.tuple,
    shared: gl.tuple,
    own: gl.tuple,
    state: gl.tuple,
    start: gl.tensor,
    stop: gl.tensor,
    EDGE: gl.constexpr,
    K: gl.constexpr,
) -> gl.tuple:
    """Key tiles `stop - 1` down to `start`. `weights` are of tile `count`, and yet to meet V."""
    _u, _b, _h, _first, q, _factor = own
    rows, weights, decay, acc, count = state
    RESULT: gl.constexpr = acc.type.layout
    for done in range(stop - start):
        s_token = _begin_scores(q, shared, count + 1, K)
        acc_token = _begin_drain(weights, acc, shared, count, K)
        s = warpgroup_mma_wait(1, deps=[s_token])
        mbarrier.arrive(shared.k_free.index((count + 1) % K.ring))
        rows, fresh, fresh_decay = _weigh(args, own, rows, s, stop - 1 - done, EDGE, K)
        # Already passed. It ends the basic block, or ptxas hoists the next wait over the exp2.
        mbarrier.wait(shared.v_full.index(count % K.ring), count // K.ring & 1)
        drained, fresh = warpgroup_mma_wait(0, deps=[acc_token, fresh])
        mbarrier.arrive(shared.v_free.index(count % K.ring))
        acc = _end_drain(drained, acc, decay, q.dtype)
        weights, decay = packed(as_operand(fresh, q.dtype, RESULT)), fresh_decay
        if not q.dtype.is_fp8():
            acc = acc * _for_accumulator(decay, acc)
        count += 1
    return rows, weights, decay, acc, count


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
        first += GROUP * WARPGROUP_ROWS
        u, factor = K.uniforms(args, b, h), K.factor(args, b, h)
        mbarrier.wait(shared.q_full.index(GROUP), step & 1)
        q_block = matrix(shared.q.index(GROUP))
        if factor <= 0.0:
            q_block.store(softmax.signed(q_block.load(RESULT), factor))
            fence_async_shared()
        q = q_block.load(operand_layout(SCORES, maps.q.dtype)) if K.q_in_registers else q_block
        factor = softmax.positive(factor)
        own = (u, b, h, first, q, factor)

        s = warpgroup_mma_wait(0, deps=[_begin_scores(q, shared, count, K)])
        mbarrier.arrive(shared.k_free.index(count % K.ring))
        if K.q_in_registers:
            mbarrier.arrive(shared.q_free.index(GROUP))
        rows = softmax.start(gl.zeros([WARPGROUP_ROWS], gl.float32, gl.SliceLayout(1, SCORES)))
        rows, fresh, decay = _weigh(args, own, rows, s, top, True, K)
        acc = gl.zeros([WARPGROUP_ROWS, D], gl.float32, RESULT)
        state = (rows, packed(as_operand(fresh, q.dtype, RESULT)), decay, acc, count)
        # Upper edge, interior, lower edge. Going round twice keeps one copy of each loop.
        for side in range(2):
            edge_start, edge_stop = gl.where(side == 0, high, start), gl.where(side == 0, top, low)
            state = _attend(args, shared, own, state, edge_start, edge_stop, True, K)
            state = _attend(args, shared, own, state, low, gl.where(side == 0, high, low), False, K)

        if not K.q_in_registers:
            mbarrier.arrive(shared.q_free.index(GROUP))
        rows, weights, decay, acc, count = state
        acc_token = _begin_drain(weights, acc, shared, count, K)
        peak, total, unit = softmax.finish(rows, factor, K)
        acc = _end_drain(warpgroup_mma_wait(0, deps=[acc_token]), acc, decay, q.dtype)
        mbarrier.arrive(shared.v_free.index(count % K.ring))
        count += 1
        peak, total = _for_accumulator(peak, acc), _for_accumulator(total, acc)
        i, d = column(first, RESULT), row(0, D, RESULT)
        o = K.finish(args, b, h, i, d, acc, peak, total, _for_accumulator(unit, acc))
        if K.copies_o:
            tma.store_wait(0)
            store_rows(maps.o, K.locate_o(args, b, h), first, o, shared.o.index(GROUP))
    tma.store_wait(0)


@gluon.jit
def forward_kernel(args: gl.tuple, sizes: gl.tuple, maps: gl.tuple, K: gl.constexpr) -> None:
    q = buffers(maps.q, 2)
    shared = Shared(
        q,
        buffers(maps.k, K.ring),
        buffers(maps.v, K.ring),
        buffers(maps.o, 2) if K.copies_o else q,
        barriers(2, 1),
        barriers(2, 1),
        barriers(K.ring, 1),
        barriers(K.ring, 2),
        barriers(K.ring, 1),
        barriers(K.ring, 2),
    )
    gl.warp_specialize(
        [
            (_math_role, (args, sizes, maps, shared, 0, K)),
            (_math_role, (args, sizes, maps, shared, 1, K)),
            (_load_role, (args, sizes, maps, shared, K)),
        ],
        [4, 1],
        [MATH_REGISTERS, LOAD_REGISTERS],
    )
