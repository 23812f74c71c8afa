"""Stages for a forward region on Hopper."""

from functools import partial

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Store, Update, slot, store
from sdpa_graph.nodes.plan import Setting, Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion, flop
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ZERO
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import pack_sequences
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper.copies import Copies, bias_stand_in
from sdpa_graph.passes.schedule.hopper.forward_tiling import fit_forward, reuses_columns
from sdpa_graph.passes.schedule.hopper.limits import (
    WARPGROUP_ROWS,
    NotForHopperError,
    check_operands,
    check_transposable,
    is_heavy,
    parts_of,
)
from sdpa_graph.passes.schedule.hopper.row_orders import accumulator_order
from sdpa_graph.passes.schedule.hopper.work import Sharing, may_write
from sdpa_graph.passes.schedule.loops.forward import FINISH, ForwardLoop, epilogue
from sdpa_graph.passes.schedule.rewrites.decoding import has_few_queries
from sdpa_graph.passes.schedule.rewrites.split_kv import Shares
from sdpa_graph.passes.schedule.rewrites.spreading import sharers, spread
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.groups import heads_sharing
from sdpa_graph.passes.simplify.identities import simplify

# In keys. Under a causal mask, a row sees half of them on average.
_LONG_LOOP = 1400


def hopper_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    shares = Shares(sharers(target), 2 * WARPGROUP_ROWS, 2 * WARPGROUP_ROWS)
    if has_few_queries(region, shares, target):
        raise NotForHopperError("it has too few queries to fill that kernel's tiles")
    return spread(region, shares, partial(_stages, target=target), copies_rows=True)


def _stages(name: str, region: ForwardRegion, target: Target) -> list[Stage]:
    domain, accumulation = region.domain, region.accumulation
    i, j, d = domain.i, domain.j, accumulation.feature
    operands = [x for product in region.products for x in (product.rows, product.columns)]
    types = [accumulation.weight_type, *(x.dtype for x in (*operands, accumulation.operand))]
    check_operands(types, [d, *(product.feature for product in region.products)])

    copies = Copies(domain)
    draft = ForwardLoop(name, region, 2 * WARPGROUP_ROWS, 2 * WARPGROUP_ROWS)
    bias = copies.find_bias(draft.interior)
    has_heavy_hooks = is_heavy(draft.interior, domain, bias)
    tiling = fit_forward(region, target, bias, has_heavy_hooks, _is_long(draft))
    queries = tiling.warpgroups * WARPGROUP_ROWS
    loop = ForwardLoop(name, region, queries, tiling.keys, always_reads=True)

    staging = _map_operands(copies, loop)
    if bias is not None:
        copies.operand("bias", bias, i, j, (WARPGROUP_ROWS, tiling.keys))
    parts, width = parts_of(d)
    copied = copies.result("result", accumulation.stores, i, d, width, tiling.outbox_bytes)
    blocks = {i: loop.block_i, j: loop.block_j, d: parts * width}
    hooks = Hooks(blocks, domain, held_rows=i, stand_ins=bias_stand_in(bias, domain))
    copies.add_hooks(hooks)
    settings = loop.add_hooks(hooks) | loop.add_shortcuts(hooks) | tiling.settings
    hooks.add("own_bounds", "b h first", loop.places.bounds_of_band(WARPGROUP_ROWS))
    others = [_amax_by_rows(region, write) for write in accumulation.stores if write is not copied]
    hooks.add(
        "finish",
        f"{FINISH} largest",
        ZERO if copied is None else epilogue(region, copied.value),
        [epilogue(region, write) for write in others],
    )
    sharing = Sharing(loop.places, domain.heads, target, bias)
    sharing.add_hooks(hooks, may_write(accumulation.stores, i))

    facts: dict[str, Setting] = {
        "weight_type": accumulation.weight_type,
        "has_dp": len(region.products) > 1,
        "has_bias": bias is not None,
        "reuses_columns": reuses_columns(region),
        "copies_result": copied is not None,
        "has_lower_edge": loop.places.has_lower_edge,
    }
    stage = Stage(
        name,
        Skeleton.HOPPER_FORWARD,
        sharing.programs,
        hooks.finished(),
        settings | facts,
        {"total": sharing.total},
        copies.maps,
        flop=flop(domain, [*region.products, accumulation]),
    )
    transposing = "fwd_transpose_v" if name == "fwd" else "bwd_transpose_k"
    return [*loop.places.stages, *staging.stages(transposing), stage]


def _is_long(loop: ForwardLoop) -> bool:
    places = loop.places
    if places.is_listed or places.has_lower_edge:
        return False
    return loop.region.domain.j.size >= _LONG_LOOP * (2 if places.is_uneven else 1)


def _map_operands(copies: Copies, loop: ForwardLoop) -> Staging:
    """Returns what transposes the accumulation's operand, if that is FP8."""
    region, keys = loop.region, loop.block_j
    domain, operand, d = region.domain, region.accumulation.operand, region.accumulation.feature
    for product in region.products:
        name, feature = product.result.name, product.feature
        _, width = parts_of(feature)
        copies.operand(f"{name}_rows", product.rows, domain.i, feature, (WARPGROUP_ROWS, width))
        copies.operand(f"{name}_columns", product.columns, domain.j, feature, (keys, width))

    group = heads_sharing(operand, domain.h)
    packing = pack_sequences(domain.b, domain.j, keys, loop.keep)
    staging = Staging(domain, domain.j, keys, accumulator_order, group, packing)
    if operand.dtype in FP8:
        check_transposable(d)
        transposed = staging.transposed("transposed", operand, d, keys)
        copies.workspace("operand", transposed, (parts_of(d)[1], keys), staging)
    elif not reuses_columns(region):
        copies.operand("operand", operand, domain.j, d, (keys, parts_of(d)[1]))
    return staging


def _amax_by_rows(region: ForwardRegion, write: Store) -> Store:
    """An amax of the scaled sums needs only each row's largest sum, which the kernel supplies."""
    core, factor = split_factor(simplify(write.value), region.accumulation.feature)
    if write.update is not Update.AMAX or core is not region.accumulation.result:
        return write
    largest = slot("largest", region.domain.i)
    return store(write.buffer, write.indices, largest * factor, write.update)
