"""Fits a forward region's feeds into a Hopper processor's registers and shared memory."""

from contextlib import suppress
from dataclasses import dataclass, replace

from sdpa_graph.nodes.dtypes import FP8, INT8
from sdpa_graph.nodes.elements import Load, Store
from sdpa_graph.nodes.regions import WHOLE, ForwardRegion, Product
from sdpa_graph.nodes.sizes import greatest
from sdpa_graph.nodes.specs.feeds import Feed, Paged, shared_bytes
from sdpa_graph.nodes.specs.hopper import CopiedResult, ForwardFeeds, ProductFeeds, Roles
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Value
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import live_tiles, pack_sequences
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.schedule.feeds import any_feed, blocks_of, copied_store, dense_feed
from sdpa_graph.passes.schedule.feeds.rows import Rows, looked_up
from sdpa_graph.passes.schedule.feeds.staged import transposed_feed
from sdpa_graph.passes.schedule.feeds.transposed import transposing_feed
from sdpa_graph.passes.schedule.hopper.limits import (
    HEAVY_HOOK_REGISTERS,
    WARPGROUP_ROWS,
    check_transposable,
    grown,
    parts_of,
    registers_for,
    usable_memory,
)
from sdpa_graph.passes.schedule.hopper.roles import (
    LoopTraits,
    roles_of,
    tile_registers,
    with_producers,
)
from sdpa_graph.passes.schedule.hopper.row_orders import accumulator_order
from sdpa_graph.passes.simplify.groups import heads_sharing

_KEYS = (128, 64, 32)
# A step's waits cost the same at any width, and are much of an FP8 step of 128 keys.
WIDE_KEYS = 256
# The bytes in a row of a store buffer.
_NARROW_STORES, _WIDE_STORES = 128, 256
_MODEST_BYTES = 2**28


@dataclass(frozen=True)
class ForwardTiling:
    """`staging` transposes an FP8 operand, and `copied` is the store that TMA takes over."""

    roles: Roles
    keys: int
    feeds: ForwardFeeds
    staging: Staging | None
    copied: Store | None
    defers_accumulation: bool


def fit_forward(
    region: ForwardRegion,
    keep: Value,
    target: Target,
    bias: Load | None,
    loop: LoopTraits,
) -> ForwardTiling:
    """The most keys that fit. What is left goes to holding Q in registers, and to deeper rings."""
    consumers, key_counts = _consumers_and_keys(region, loop, bias)
    for keys in key_counts:
        tiling = _leanest(region, keep, bias, consumers, keys, loop)
        registers = tile_registers(tiling.roles) - _needed_registers(region, bias, keys)
        if registers >= 0 and shared_bytes(tiling.feeds) <= usable_memory(target):
            break
    else:
        raise DeclinedError("even its smallest tiles do not fit in a processor")
    if loop.transposes_in_feed:
        tiling = _transposing(tiling, region, target, loop)

    def wider_stores(feeds: ForwardFeeds) -> ForwardFeeds:
        return replace(feeds, result=_result(region, consumers, _WIDE_STORES)[1])

    def next_rows(feeds: ForwardFeeds) -> ForwardFeeds:
        """Rows that stay in shared memory are in use to the end, so the next want other slots."""
        if all(x.held_blocks == x.rows.blocks for x in (feeds.s, feeds.dp) if x):
            return feeds
        s, dp = (
            x and replace(x, rows=x.rows.with_depth(2 * consumers)) for x in (feeds.s, feeds.dp)
        )
        return replace(feeds, s=s or feeds.s, dp=dp)

    # Beside a wide head's dQ, converting INT8 products takes as much room as a heavy hook.
    converts = len(region.products) > 1 and region.products[0].rows.dtype is INT8
    spare = registers - HEAVY_HOOK_REGISTERS * (loop.has_heavy_hooks or converts)
    feeds = _holding(tiling.feeds, spare)
    feeds = grown(feeds, target, wider_stores, next_rows, lambda x: _with_depth(x, 4))
    is_slow_to_issue = tiling.roles.producers > 1 or keys == WIDE_KEYS
    if is_slow_to_issue and feeds.find(Paged) and feeds.s.columns.depth == 2:
        feeds = grown(feeds, target, _with_k_ahead)
    return replace(tiling, feeds=feeds)


def _consumers_and_keys(
    region: ForwardRegion, loop: LoopTraits, bias: Load | None
) -> tuple[int, tuple[int, ...]]:
    """What pays only in a long loop: it takes more code, and wastes more of an edge."""
    accumulation, softmax = region.accumulation, region.softmax
    is_lean = not loop.has_heavy_hooks and bias is None
    if softmax and softmax.is_coarse:
        has_room = loop.has_plain_scores and accumulation.feature.size <= 128
        return 2, (WIDE_KEYS, *_KEYS) if loop.is_long and is_lean and has_room else _KEYS
    if not (loop.is_long and is_lean and softmax):
        return 2, _KEYS
    if accumulation.weight_type not in FP8:
        # With a small head, the exponentials outweigh the matmuls, and more warps hide more.
        widest = max(region.products[0].feature.size, accumulation.feature.size)
        return 3 if widest <= 64 else 2, _KEYS
    # Parts keep their tiles, so that the length changes none of their bits.
    has_room = accumulation.feature.size == 128 and len(region.products) == 1
    if has_room and softmax.only_drops(accumulation.weight) and region.domain.part is WHOLE:
        return 2, (WIDE_KEYS, *_KEYS)
    return 2, _KEYS


def _leanest(
    region: ForwardRegion,
    keep: Value,
    bias: Load | None,
    consumers: int,
    keys: int,
    loop: LoopTraits,
) -> ForwardTiling:
    """With the least shared memory that keeps the loop fed."""
    domain, operand, d = region.domain, region.accumulation.operand, region.accumulation.feature
    b, i, j = domain.b, domain.i, domain.j

    def product_feeds(product: Product) -> ProductFeeds:
        name, feature = product.result.name, product.feature
        parts, width = parts_of(feature)
        rows = dense_feed(
            f"{name}_rows", Rows.of(product.rows, i, feature), (WARPGROUP_ROWS, width), parts
        )
        columns = any_feed(
            f"{name}_columns", Rows.of(product.columns, j, feature), (keys, width), parts
        )
        return ProductFeeds(rows=rows.with_depth(consumers), columns=columns)

    s, *others = map(product_feeds, region.products)
    parts, width = parts_of(d)
    packing, group = pack_sequences(b, j, keys, keep), heads_sharing(operand, domain.h)
    end = live_tiles(b, j, keys, keep)
    staging = Staging(domain, j, keys, accumulator_order, group, packing, end)
    operand_feed: Feed | None = None
    if operand.dtype in FP8:
        check_transposable(d)
        _check_staging(region, group)
        transposed = staging.transposed("transposed", operand, d, keys)
        operand_feed = transposed_feed(transposed, (width, keys), parts, staging)
    elif operand is not region.products[0].columns:
        operand_feed = any_feed("operand", Rows.of(operand, j, d), (keys, width), parts)
    bias_feed = None
    if bias is not None:
        bias_feed = dense_feed("bias", Rows(bias, i, j), (WARPGROUP_ROWS, keys), consumers)
        bias_feed = replace(bias_feed, stacked=True)
    copied, result = _result(region, consumers, _NARROW_STORES)
    dp = others[0] if others else None
    feeds = ForwardFeeds(s=s, dp=dp, bias=bias_feed, operand=operand_feed, result=result)
    registers = _needed_registers(region, bias, keys)
    feeds, roles = with_producers(feeds, consumers, registers, loop)
    return ForwardTiling(roles, keys, _with_depth(feeds, 2), staging, copied, _defers(region, keys))


def _transposing(
    tiling: ForwardTiling, region: ForwardRegion, target: Target, loop: LoopTraits
) -> ForwardTiling:
    """With the operand transposed by the producer, if its rows are dense and there is room."""
    operand, d, feeds = region.accumulation.operand, region.accumulation.feature, tiling.feeds
    (parts, width), columns = parts_of(d), [x.columns for x in (feeds.s, feeds.dp) if x]
    if tiling.keys < WARPGROUP_ROWS or not all(x.source.kind == "dense" for x in columns):
        return tiling
    with suppress(DeclinedError):
        rows = Rows.of(operand, region.domain.j, d)
        source = dense_feed("operand", rows, (tiling.keys, width), parts).with_depth(2)
        feeds = replace(feeds, untransposed=source, operand=transposing_feed(source).with_depth(2))
        if shared_bytes(feeds) <= usable_memory(target):
            feeds, roles = with_producers(feeds, tiling.roles.consumers, 0, loop)
            return replace(tiling, roles=roles, feeds=feeds, staging=None)
    return tiling


def _check_staging(region: ForwardRegion, group: int) -> None:
    """A page table may have room for far more keys than the cache holds.

    Packed rows would save their workspace, but each tile of that room still takes a program.
    """
    domain, accumulation = region.domain, region.accumulation
    for cache in looked_up(accumulation.operand, domain.j):
        # With parts of a given size, the batch must not choose the kernel, since that changes bits.
        if accumulation.summation.part_size is not None:
            raise DeclinedError("the batch would decide whether its FP8 values fit in workspace")
        rows = domain.b.size * (domain.h.size // group) * domain.j.size
        if rows * accumulation.feature.size > greatest(2 * cache.buffer.span_bytes, _MODEST_BYTES):
            raise DeclinedError("transposed, the keys of its page table would outgrow the cache")


def _result(
    region: ForwardRegion, consumers: int, row_bytes: int
) -> tuple[Store | None, CopiedResult | None]:
    stores, d = region.accumulation.stores, region.accumulation.feature
    tile = WARPGROUP_ROWS, parts_of(d)[1]
    row_bytes = row_bytes if tile[1] > 64 else _NARROW_STORES
    write, destination = copied_store("result", stores, (region.domain.i, d), tile, row_bytes)
    if destination is None:
        return None, None
    buffers = blocks_of(destination.map, consumers)
    return write, CopiedResult(destination=destination, store_buffers=buffers)


def _with_depth(feeds: ForwardFeeds, depth: int) -> ForwardFeeds:
    """Of the rings that each step takes a slot of. K that serves twice is held a step longer."""
    s, dp, bias, operand = feeds.s, feeds.dp, feeds.bias, feeds.operand
    return replace(
        feeds,
        s=replace(s, columns=s.columns.with_depth(depth + (operand is None))),
        dp=dp and replace(dp, columns=dp.columns.with_depth(depth)),
        bias=bias and bias.with_depth(depth),
        operand=operand and operand.with_depth(depth),
    )


def _with_k_ahead(feeds: ForwardFeeds) -> ForwardFeeds:
    """K's and V's slots come free together. With a third, K's pages need not wait for V's."""
    return replace(feeds, s=replace(feeds.s, columns=feeds.s.columns.with_depth(3)))


def _defers(region: ForwardRegion, keys: int) -> bool:
    """FP8 sums each tile apart before adding it in. Short of registers, it borrows the scores'."""
    parts, _ = parts_of(region.accumulation.feature)
    if region.softmax and region.softmax.is_coarse:
        return False
    return region.accumulation.weight_type in FP8 and parts == 1 and keys < WIDE_KEYS


def _needed_registers(region: ForwardRegion, bias: Load | None, keys: int) -> int:
    if keys == WIDE_KEYS:  # it just fits, as weights take the place of their scores
        return tile_registers(roles_of(2))
    accumulation = region.accumulation
    parts, width = parts_of(accumulation.feature)
    sums = registers_for(parts * width, 4) * (1 + _defers(region, keys))
    score_bytes = 4 * len(region.products) + accumulation.operand.dtype.itemsize
    score_bytes += 0 if bias is None else bias.dtype.itemsize
    return sums + registers_for(keys, score_bytes)


def _holding(feeds: ForwardFeeds, registers: int) -> ForwardFeeds:
    """As many blocks of rows move to the registers as those have room for."""

    def held(product: ProductFeeds) -> ProductFeeds:
        nonlocal registers
        memory = product.rows.memory
        each = registers_for(memory.shape[-1], memory.dtype.itemsize)
        count = max(0, min(product.rows.blocks, registers // each))
        registers -= count * each
        return replace(product, held_blocks=count)

    return replace(feeds, s=held(feeds.s), dp=feeds.dp and held(feeds.dp))
