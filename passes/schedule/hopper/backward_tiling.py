"""Fits a backward region's feeds into a Hopper processor's shared memory."""

from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.dtypes import EIGHT_BIT
from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion
from sdpa_graph.nodes.specs.feeds import Feed
from sdpa_graph.nodes.specs.hopper import (
    BackwardFeeds,
    KeyTileSpec,
    TransposedFeeds,
    WideBackwardSpec,
)
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.feeds import dense_feed
from sdpa_graph.passes.schedule.feeds.rows import SWIZZLE_BYTES, Rows
from sdpa_graph.passes.schedule.feeds.staged import transposed_feed, vector_feed
from sdpa_graph.passes.schedule.hopper.backward_dq import kernel_operand
from sdpa_graph.passes.schedule.hopper.limits import (
    WARPGROUP_ROWS,
    check_transposable,
    grown,
    padded_size,
    parts_of,
)
from sdpa_graph.passes.schedule.loops.backward import BackwardLoop


def backward_feeds(
    region: BackwardRegion, loop: BackwardLoop, queries: Staging, keys: Staging, bias: Load | None
) -> BackwardFeeds:
    """With one slot each."""
    (s, dp), i, j = region.products, region.domain.i, region.domain.j
    bands, square = keys.block // WARPGROUP_ROWS, (WARPGROUP_ROWS, WARPGROUP_ROWS)
    transposed, dq_operand = None, None
    if s.rows.dtype in EIGHT_BIT:
        assert region.dk
        assert region.dv
        transposed = TransposedFeeds(
            q=_transposed("qt", region.dk, queries), do=_transposed("dot", region.dv, queries)
        )
        if region.dq:
            operand = kernel_operand(region.dq, region.domain, keys.block)
            dq_operand = _transposed("kt", replace(region.dq, operand=operand), keys)
    return BackwardFeeds(
        q=_rows("q", Rows.of(s.rows, i, s.feature), WARPGROUP_ROWS),
        do=_rows("do", Rows.of(dp.rows, i, dp.feature), WARPGROUP_ROWS),
        # Each consumer makes half of dQ's features, so a swizzle must not span both halves of K.
        k=_rows("k", Rows.of(s.columns, j, s.feature), keys.block, padded_size(s.feature)),
        v=_rows("v", Rows.of(dp.columns, j, dp.feature), keys.block),
        transposed=transposed,
        dq_operand=dq_operand,
        row_vectors=vector_feed(
            queries.vectors(loop.row_vectors()), WARPGROUP_ROWS, loop.vector_count, queries
        ),
        bias=None if bias is None else dense_feed("bias", Rows(bias, i, j), square, bands),
    )


def _rows(name: str, rows: Rows, count: int, swizzle_bytes: int = SWIZZLE_BYTES) -> Feed:
    """A swizzle spans no two parts of a head."""
    part_bytes = parts_of(rows.d)[1] * rows.access.buffer.dtype.itemsize
    block = count, padded_size(rows.d)
    return dense_feed(name, rows, block, 1, min(part_bytes, swizzle_bytes, SWIZZLE_BYTES))


def _transposed(name: str, accumulation: Accumulation, staging: Staging) -> Feed:
    check_transposable(d := accumulation.feature)
    buffer = staging.transposed(name, accumulation.operand, d, WARPGROUP_ROWS)
    box = padded_size(d), WARPGROUP_ROWS
    return transposed_feed(buffer, box, staging.block // WARPGROUP_ROWS, staging)


def deepened(spec: KeyTileSpec, target: Target) -> KeyTileSpec:
    """Memory that is left goes to the next K, then to the next V, and then to more queries."""
    more_queries = (partial(with_query_depth, depth=depth) for depth in (3, 4))
    return grown(spec, target, _with_next_k, _with_next_v, *more_queries)


def with_query_depth(spec: KeyTileSpec, depth: int) -> KeyTileSpec:
    if isinstance(spec, WideBackwardSpec):
        spec = replace(spec, scores=spec.scores.with_count(depth))
    deep, feeds, turned = partial(Feed.with_depth, depth=depth), spec.feeds, spec.feeds.transposed
    feeds = replace(
        feeds,
        q=deep(feeds.q),
        do=deep(feeds.do),
        row_vectors=deep(feeds.row_vectors),
        bias=feeds.bias and deep(feeds.bias),
        transposed=turned and replace(turned, q=deep(turned.q), do=deep(turned.do)),
    )
    return replace(spec, feeds=feeds)


def _with_next_k(spec: KeyTileSpec) -> KeyTileSpec:
    return replace(spec, feeds=replace(spec.feeds, k=spec.feeds.k.with_depth(2)))


def _with_next_v(spec: KeyTileSpec) -> KeyTileSpec:
    """And the next K transposed, which is copied with it."""
    feeds = spec.feeds
    dq_operand = feeds.dq_operand and feeds.dq_operand.with_depth(2)
    return replace(spec, feeds=replace(feeds, v=feeds.v.with_depth(2), dq_operand=dq_operand))
