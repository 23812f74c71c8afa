"""Stages for a forward region on Hopper."""

from functools import partial

from sdpa_graph.nodes.dtypes import FP8, DataType
from sdpa_graph.nodes.elements import Store, Update, slot, store
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import TILE_KEYS, Accumulation, ForwardRegion, Softmax, flop
from sdpa_graph.nodes.specs.hopper import ForwardSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ZERO
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.schedule.feeds import find_bias
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.hopper.forward_tiling import WIDE_KEYS, fit_forward
from sdpa_graph.passes.schedule.hopper.limits import (
    WARPGROUP_ROWS,
    check_hooks,
    check_operands,
    is_heavy,
    parts_of,
)
from sdpa_graph.passes.schedule.hopper.roles import LoopTraits
from sdpa_graph.passes.schedule.loops.forward import ForwardLoop, epilogue
from sdpa_graph.passes.schedule.rewrites.coarse_weights import with_coarse_weights
from sdpa_graph.passes.schedule.rewrites.decoding import has_few_queries
from sdpa_graph.passes.schedule.rewrites.split_kv import Shares
from sdpa_graph.passes.schedule.rewrites.spreading import sharers, spread
from sdpa_graph.passes.schedule.work_queue import TileQueue, may_write
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.groups import heads_sharing
from sdpa_graph.passes.simplify.identities import simplify

# In keys. Under a causal mask, a row sees half of them on average.
_LONG_LOOP = 1400
# In queries. For fewer, transposing each tile of FP8 values as it comes takes less than a copy.
_MANY_READERS = 1400


def forward_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    check_hooks(region)
    shares = Shares(sharers(target), 2 * WARPGROUP_ROWS, 2 * WARPGROUP_ROWS)
    if has_few_queries(region, shares, target):
        raise DeclinedError("it has too few queries to fill that kernel's tiles")
    return spread(region, shares, partial(_stages, target=target), copies_rows=True)


def _stages(region: ForwardRegion, target: Target) -> list[Stage]:
    region = with_coarse_weights(region)
    domain, accumulation = region.domain, region.accumulation
    i, j, d = domain.i, domain.j, accumulation.feature
    check_operands(region.products, [accumulation])
    is_coarse = region.softmax is not None and region.softmax.is_coarse
    if region.softmax and is_coarse:
        _check_coarse(region.softmax, accumulation)

    draft = ForwardLoop(region, 2 * WARPGROUP_ROWS, 2 * WARPGROUP_ROWS)
    bias = find_bias(draft.interior, domain, (WARPGROUP_ROWS, WARPGROUP_ROWS))
    is_plain = (
        draft.has_plain_scores or ForwardLoop(region, draft.block_i, WIDE_KEYS).has_plain_tiles
    )
    has_heavy_hooks = is_heavy(draft.interior, domain, bias)
    traits = LoopTraits(_is_long(draft), has_heavy_hooks, is_plain, _transposes_in_feed(draft))
    tiling = fit_forward(region, draft.keep, target, bias, traits)
    queries = tiling.roles.consumers * WARPGROUP_ROWS
    loop = ForwardLoop(region, queries, tiling.keys, always_reads=True)

    parts, width = parts_of(d)
    copied = tiling.copied
    others = [_amax_by_rows(region, write) for write in accumulation.stores if write is not copied]
    queue = TileQueue(loop.places, domain.heads, target, bias)
    spec = ForwardSpec(
        roles=tiling.roles,
        work=queue.spec(may_write(accumulation.stores, i)),
        has_lower_edge=loop.places.has_lower_edge,
        keys=tiling.keys,
        slice=min(tiling.keys, TILE_KEYS) if is_coarse else tiling.keys,
        parts=parts,
        width=width,
        feeds=tiling.feeds,
        loop=loop.spec(),
        own_bounds=Hook(loop.places.bounds_of_band(WARPGROUP_ROWS)),
        lazy_exponentials=loop.lazy_exponentials(),
        has_ping_pong=not is_coarse,
        defers_accumulation=tiling.defers_accumulation,
        finish=Hook(
            ZERO if copied is None else epilogue(region, copied.value),
            [epilogue(region, write) for write in others],
        ),
    )
    guards = Guards({i: queries, j: tiling.keys, d: parts * width})
    spec = prepared(spec, guards, domain, held_rows=i, copied_tile=bias)
    stage = Stage(
        region.name, spec, queue.programs, flop=flop(domain, [*region.products, accumulation])
    )
    transposing = "bwd_transpose_k" if region.is_dq else "fwd_transpose_v"
    copies = tiling.staging.stages(transposing) if tiling.staging else []
    return [*loop.places.stages, *copies, stage]


def _check_coarse(softmax: Softmax, accumulation: Accumulation) -> None:
    if accumulation.weight_type is not DataType.FP8_E4M3 or not softmax.only_drops(
        accumulation.weight
    ):
        raise DeclinedError("its coarse weights do not go straight into an e4m3 matmul")


def _is_long(loop: ForwardLoop) -> bool:
    places = loop.places
    if places.is_listed or places.has_lower_edge:
        return False
    return loop.region.domain.j.size >= _LONG_LOOP * (2 if places.is_uneven else 1)


def _transposes_in_feed(loop: ForwardLoop) -> bool:
    domain, operand = loop.region.domain, loop.region.accumulation.operand
    if operand.dtype not in FP8:
        return False
    readers = domain.i.size * heads_sharing(operand, domain.h)
    return readers < _MANY_READERS * (2 if loop.places.is_uneven else 1)


def _amax_by_rows(region: ForwardRegion, write: Store) -> Store:
    """An amax of the scaled sums needs only each row's largest sum, which the kernel supplies."""
    core, factor = split_factor(simplify(write.value), region.accumulation.feature)
    if write.update is not Update.AMAX or core is not region.accumulation.result:
        return write
    largest = slot("largest", region.domain.i)
    return store(write.buffer, write.indices, largest * factor, write.update)
