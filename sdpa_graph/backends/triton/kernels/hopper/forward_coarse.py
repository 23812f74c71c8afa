"""The Hopper forward loop for coarse e4m3 weights: 64 queries against one tile of keys at a time.

Nothing is exponentiated, so a plain score takes an FMA, half each of a maximum and a rounding,
and in INT8 its start. A wide tile's product goes in two slices, so that the second hides the
first's maxima. Each tile is summed apart, and joins the sums in fp32 under its own share. The
consumers keep out of step by themselves, and ping-pong only slows them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sdpa_graph.backends.triton.kernels import coarse_softmax
from sdpa_graph.backends.triton.kernels.gluon import coarse_weights
from sdpa_graph.backends.triton.kernels.gluon.bit_order import (
    row_max_if_negative,
    row_max_unless_negative,
)
from sdpa_graph.backends.triton.kernels.gluon.layouts import (
    accumulator_layout,
    beside,
    column,
    finish_here,
    opaque,
)
from sdpa_graph.backends.triton.kernels.gluon.magnitudes import higher, row_max_or_nan
from sdpa_graph.backends.triton.kernels.gluon.products import (
    begin_accumulation,
    begin_product,
    finished,
    zero_sums,
    zero_tile,
)
from sdpa_graph.backends.triton.kernels.gluon.rings import acquire, acquired, release
from sdpa_graph.backends.triton.kernels.gluon.votes import any_in_warp
from sdpa_graph.backends.triton.kernels.hopper.forward_producer import Shared
from sdpa_graph.backends.triton.kernels.hopper.forward_products import (
    release_products,
    release_rows,
    s_rows,
    with_bias,
)
from sdpa_graph.backends.triton.kernels.hopper.forward_softmax import (
    Descent,
    Own,
    first_stats,
    score,
    tile_indices,
    weigh,
)
from sdpa_graph.backends.triton.kernels.lib import COARSE_BIAS, EIGHTHS
from sdpa_graph.backends.triton.kernels.softmax import or_zero
from sdpa_graph.backends.triton.kernels.state import Args, Parts, RowStats, Uniforms
from sdpa_graph.nodes.specs.hopper import ForwardSpec

# The bits of a weight of 256, which a tile's peak has.
PEAK_BITS = gl.constexpr(120.0 + COARSE_BIAS.value)
# Added to these bits, a product of integers is that much more than ORIGIN, as a float.
ORIGIN, ORIGIN_BITS = gl.constexpr(1.5 * 2**23), gl.constexpr(0x4B400000)
# Of a slope of 1/16. Beside ORIGIN times more, an offset has no bit left for COARSE_BIAS.
STEEP_BITS, INFINITE_BITS = gl.constexpr(0x3D800000), gl.constexpr(0x7F800000)


class Exponents(NamedTuple):
    """A tile's weights have the bits `slices * slope + offset`."""

    slices: Parts
    slope: gl.tensor
    offset: gl.tensor
    tile_max: gl.tensor
    peak: gl.tensor


class Sums(NamedTuple):
    """Relative to `shift`. Each of a row's four threads has a `total` of its own."""

    parts: Parts
    total: gl.tensor
    shift: gl.tensor


@gluon.jit
def _as_written(
    args: Args,
    own: Own,
    u: Uniforms,
    products: Parts,
    tile: gl.tensor,
    EDGE: gl.constexpr,
    K: "ForwardSpec",
) -> Exponents:
    """The peak is subtracted first, so that a score of any size leaves no residue."""
    assert K.loop.softmax is not None
    assert K.loop.softmax.coarse is not None
    scores: Parts = ()
    for n in gl.static_range(len(products)):
        scores = scores + (score(args, own, u, products[n], tile * len(products) + n, EDGE, K),)
    tile_max = row_max_or_nan(scores)
    peak = coarse_softmax.peak_of(tile_max, K.loop.softmax.coarse)
    zeros, below = gl.zeros_like(peak), [x - or_zero(peak)[:, None] for x in scores]
    return Exponents(below, zeros + EIGHTHS, zeros + PEAK_BITS, tile_max, peak)


@gluon.jit
def _scaled(
    products: Parts,
    largest: gl.tensor,
    factor: gl.tensor,
    START: gl.constexpr,
    EDGE: gl.constexpr,
    K: "ForwardSpec",
) -> Exponents:
    """Of products that began at START. On an edge, all of a row's may be -inf."""
    assert K.loop.softmax is not None
    assert K.loop.softmax.coarse is not None
    tile_max = (largest - START) * factor
    if EDGE:
        tile_max = gl.where(largest == float("-inf"), largest, tile_max)
    peak = coarse_softmax.moderate_peak(tile_max, K.loop.softmax.coarse)
    slope, offset = factor * EIGHTHS, gl.fma(or_zero(peak) if EDGE else peak, -EIGHTHS, PEAK_BITS)
    if START != 0:  # with a slope of 22 bits, the offset takes it away exactly
        slope = (slope.to(gl.int32, bitcast=True) + 2 & -4).to(gl.float32, bitcast=True)
        offset = gl.fma(slope, -START, offset)
    return Exponents(products, slope, offset, tile_max, peak)


@gluon.jit
def _masked(
    args: Args,
    own: Own,
    u: Uniforms,
    products: Parts,
    factor: gl.tensor,
    tile: gl.tensor,
    START: gl.constexpr,
    K: "ForwardSpec",
) -> Exponents:
    assert K.loop.softmax is not None
    assert K.loop.softmax.coarse is not None
    kept: Parts = ()
    for n in gl.static_range(len(products)):
        i, j = tile_indices(own, tile * len(products) + n, products[n], True)
        is_seen = K.loop.softmax.coarse.mask(args, u, own.b, own.h, i, j)
        kept = kept + (gl.where(is_seen, products[n], float("-inf")),)
    if START == 0:
        largest = row_max_or_nan(kept)
    else:
        largest = higher(row_max_unless_negative(kept[0]), row_max_unless_negative(kept[-1]))
    return _scaled(kept, largest, factor, START, True, K)


@gluon.jit
def _is_in_doubt(slope: gl.tensor, tile_max: gl.tensor, START: gl.constexpr) -> gl.tensor:
    """Where the factor is negative or NaN, or the FMA would leave a residue."""
    is_gentle = slope.to(gl.uint32, bitcast=True) < (INFINITE_BITS if START == 0 else STEEP_BITS)
    return ~(is_gentle & (gl.abs(tile_max) < 0.999 * coarse_softmax.MAX_WHOLE_SHIFT))


@gluon.jit
def _rises(found: Exponents, sums: Sums) -> gl.tensor:
    return found.peak - sums.shift > coarse_softmax.SLACK


@gluon.jit
def _risen(found: Exponents, sums: Sums) -> Sums:
    if any_in_warp(_rises(found, sums)):
        shift, decay = coarse_softmax.rise(sums.shift, found.peak)
        parts = [part * beside(decay, part) for part in sums.parts]
        sums = Sums(parts, sums.total * beside(decay, sums.total), shift)
    return sums


@gluon.jit
def _plain_exponents(
    args: Args,
    shared: Shared,
    own: Own,
    u: Uniforms,
    tokens: Parts,
    sums: Sums,
    tile: gl.tensor,
    is_edge: gl.tensor,
    count: gl.tensor,
    K: "ForwardSpec",
) -> tuple[Exponents, Sums]:
    """The maxima are those of the products. All that is unusual shares one branch."""
    assert K.loop.softmax is not None
    assert K.loop.softmax.coarse is not None
    assert K.loop.softmax.coarse.score_factor is not None
    START: gl.constexpr = ORIGIN if own.s_rows[0].dtype.is_int8() else 0.0
    i = column(own.first, accumulator_layout(K.slice, K.loop.weight_type))
    factor = K.loop.softmax.coarse.score_factor(args, u, own.b, own.h, i, tile * K.keys)
    factor = gl.sum(gl.zeros_like(sums.shift)[:, None] + factor, 1)
    products: Parts = ()
    maxima: Parts = ()
    for n in gl.static_range(len(tokens)):
        if n == len(tokens) - 1:  # it ends the basic block, or ptxas would hoist the next wait
            acquire(shared.operand, count)
        s = finished((tokens[n],), len(tokens) - 1 - n)[0].to(gl.float32, bitcast=True)
        products, maxima = products + (s,), maxima + (row_max_unless_negative(s),)
    release_products(shared, count, K)
    largest = higher(maxima[0], maxima[-1])
    found = _scaled(products, largest, factor, START, False, K)
    is_unusual = _is_in_doubt(found.slope, found.tile_max, START) | _rises(found, sums)
    if any_in_warp(is_unusual | (largest < 0) if START == 0 else is_unusual) | is_edge:
        if is_edge:
            found = _masked(args, own, u, products, factor, tile, START, K)
        elif START == 0 and any_in_warp(largest < 0):
            others = higher(row_max_if_negative(products[0]), row_max_if_negative(products[-1]))
            found = _scaled(products, higher(largest, others), factor, START, False, K)
        if any_in_warp(_is_in_doubt(found.slope, or_zero(found.tile_max), START)):
            # Opaque, or LLVM would hold an edge's indices in registers for this mask too.
            slices = [x - START for x in found.slices]
            found = _as_written(args, own, u, slices, opaque(tile), True, K)
        sums = _risen(found, sums)
    return found, sums


@gluon.jit
def _any_exponents(
    args: Args,
    shared: Shared,
    own: Own,
    u: Uniforms,
    tokens: Parts,
    sums: Sums,
    tile: gl.tensor,
    is_edge: gl.tensor,
    count: gl.tensor,
    K: "ForwardSpec",
) -> tuple[Exponents, Sums]:
    acquire(shared.operand, count)
    products = [s.to(gl.float32) for s in finished(tokens)]
    release_products(shared, count, K)
    if is_edge:
        found = _as_written(args, own, u, products, tile, True, K)
    else:
        found = _as_written(args, own, u, products, tile, False, K)
    return found, _risen(found, sums)


@gluon.jit
def _accumulated(
    args: Args,
    shared: Shared,
    own: Own,
    u: Uniforms,
    found: Exponents,
    sums: Sums,
    tile: gl.tensor,
    count: gl.tensor,
    K: "ForwardSpec",
) -> Sums:
    """A head's parts go one at a time, in the registers that the scores have left."""
    assert K.loop.softmax is not None
    assert K.loop.softmax.coarse is not None
    RESULT: gl.constexpr = accumulator_layout(K.width, K.loop.weight_type)
    operand = acquired(shared.operand, count, 0)
    factor = K.loop.softmax.coarse.operand_factor(args, u, own.b, own.h, tile * K.keys)
    bits = [gl.fma(x, found.slope[:, None], found.offset[:, None]) for x in found.slices]
    kept: Parts = ()
    for n in gl.static_range(len(bits)):
        kept = kept + (weigh(args, own, u, (bits[n],), bits[n], tile * len(bits) + n, True, K),)
    weights = coarse_weights.from_eighths(kept, RESULT)
    share = coarse_softmax.share_of(found.peak, sums.shift)
    parts: Parts = ()
    for n in gl.static_range(K.parts):
        if n > 0:  # or LLVM puts the last part's FMAs off, and its tile's sums would spill
            finish_here(parts[n - 1])
        tokens = begin_accumulation(weights, (operand[n],), (sums.parts[n],), False)
        if n == 0:  # without dropout, these are the same weights
            tile_total = coarse_weights.thread_sums(
                coarse_weights.from_eighths(bits, RESULT), sums.total
            )
            total = gl.fma(tile_total, beside(share, sums.total), sums.total)
        so_far = sums.parts[n]
        parts = parts + (gl.fma(finished(tokens)[0], beside(share * factor, so_far), so_far),)
    return Sums(parts, total, sums.shift)


@gluon.jit
def _begin_slices(
    own: Own, shared: Shared, count: gl.tensor, START: gl.constexpr, K: "ForwardSpec"
) -> Parts:
    rows, keys = s_rows(own, shared, count, K), acquire(shared.s_columns, count)
    if K.keys == K.slice:
        return (begin_product(rows, keys, START),)
    else:
        first = begin_product(rows, [block.slice(0, K.slice) for block in keys], START)
        return first, begin_product(rows, [block.slice(K.slice, K.slice) for block in keys], START)


@gluon.jit
def attend(
    args: Args,
    shared: Shared,
    own: Own,
    places: Descent,
    count: gl.tensor,
    CONSUMER: gl.constexpr,
    K: "ForwardSpec",
) -> tuple[RowStats, Parts, gl.tensor]:
    """Gives the sums, and the new count."""
    assert K.loop.softmax is not None
    assert K.loop.softmax.coarse is not None
    TYPE: gl.constexpr = K.loop.weight_type
    IS_PLAIN: gl.constexpr = K.loop.softmax.coarse.score_factor is not None
    EXPONENTS: gl.constexpr = _plain_exponents if IS_PLAIN else _any_exponents
    HAS_START: gl.constexpr = IS_PLAIN and own.s_rows[0].dtype.is_int8()
    start, low, high, top = places
    stats = first_stats(zero_tile(K.slice, TYPE))
    row_max, sums = stats.max, Sums(zero_sums(K.parts, K.width, TYPE), stats.sum, stats.shift)
    for place in range(top, start - 1, -1):
        tile = K.loop.tile(args, own.b, own.h, own.first, place)
        is_edge = (place < low) | (place >= high)
        tokens = _begin_slices(own, shared, count, ORIGIN_BITS if HAS_START else 0, K)
        u = with_bias(own, shared, count, CONSUMER, K)
        found, sums = EXPONENTS(args, shared, own, u, tokens, sums, tile, is_edge, count, K)
        row_max = gl.maximum(row_max, found.tile_max)
        sums = _accumulated(args, shared, own, u, found, sums, tile, count, K)
        release(shared.operand, count)
        count += 1
    release_rows(shared, own.rows_count, False, K)
    return RowStats(row_max, sums.shift, sums.total, stats.weight_max), sums.parts, count
