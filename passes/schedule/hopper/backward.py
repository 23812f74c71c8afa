"""Stages for a backward region on Hopper."""

import math
from dataclasses import replace

from sdpa_graph.nodes.dtypes import EIGHT_BIT, FLOAT, DataType
from sdpa_graph.nodes.elements import Axis, Load, slot
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, Domain, Product, flop
from sdpa_graph.nodes.specs.feeds import SharedBlocks, shared_bytes
from sdpa_graph.nodes.specs.hopper import (
    BackwardSpec,
    KeyGradient,
    KeyTileSpec,
    QueryGradient,
    WideBackwardSpec,
)
from sdpa_graph.nodes.specs.spec import Hook, flatten
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ZERO, Value, all_of
from sdpa_graph.passes.schedule.auxiliary.staging import Staging, natural_order
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import pack_sequences
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.schedule.feeds import blocks_of, copied_store, find_bias
from sdpa_graph.passes.schedule.feeds.rows import SWIZZLE_BYTES
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.hopper.backward_carry import with_carries
from sdpa_graph.passes.schedule.hopper.backward_dq import query_gradient
from sdpa_graph.passes.schedule.hopper.backward_tiling import (
    backward_feeds,
    deepened,
    with_query_depth,
)
from sdpa_graph.passes.schedule.hopper.limits import (
    ONE_PASS_FEATURES,
    WARPGROUP_ROWS,
    check_hooks,
    check_operands,
    is_heavy,
    padded_size,
    parts_of,
    usable_memory,
)
from sdpa_graph.passes.schedule.hopper.roles import roles_of
from sdpa_graph.passes.schedule.hopper.row_orders import accumulator_order, paired_order
from sdpa_graph.passes.schedule.loops.backward import BackwardLoop
from sdpa_graph.passes.schedule.loops.backward_results import epilogue, stage_name
from sdpa_graph.passes.schedule.loops.backward_row_sum import staged_row_sum
from sdpa_graph.passes.schedule.masks.bounds import FIRST, prefix_length
from sdpa_graph.passes.schedule.rewrites.precomputing import Precomputing
from sdpa_graph.passes.schedule.work_queue import TileQueue, may_write
from sdpa_graph.passes.simplify.groups import heads_sharing
from sdpa_graph.passes.simplify.identities import conjuncts

_MAX_ROW_VECTORS = 8
# Unless this many of a head's key tiles run together, dQ's additions go all the way to memory.
_NEIGHBOURS = 4


def _attention_parts(region: BackwardRegion) -> tuple[Product, Product, Accumulation, Accumulation]:
    """In 16 bits, the sums use the products' operands again. In 8 they read transposed copies."""
    dv, dk, dq = region.dv, region.dk, region.dq
    if len(region.products) < 2 or not (dv and dk):
        raise DeclinedError("it does not compute both dK and dV")
    s, dp = region.products
    check_operands(region.products, list(region.accumulations.values()))
    same: list[tuple[object, object]] = [(dv.feature, dp.feature), (dk.feature, s.feature)]
    if dq:
        same += [(dq.feature, s.feature), (dq.weight, dk.weight), (dq.weight_type, dk.weight_type)]
    if s.rows.dtype not in EIGHT_BIT:
        same += [
            (dv.operand, dp.rows),
            (dk.operand, s.rows),
            *([(dq.operand, s.columns)] if dq else []),
        ]
    if any(a is not b for a, b in same):
        raise DeclinedError("its matmuls do not share operands as attention's do")
    return s, dp, dv, dk


def backward_stages(region: BackwardRegion, target: Target) -> list[Stage]:
    check_hooks(region)
    is_fp8 = region.products[0].rows.dtype in EIGHT_BIT
    operands = Precomputing(region.domain, only_products=is_fp8)
    region = operands.backward(region)
    s, dp, dv, dk = _attention_parts(region)
    domain = region.domain
    b, i, j = domain.b, domain.i, domain.j
    is_wide = max(s.feature.size, dp.feature.size) > ONE_PASS_FEATURES
    if is_wide and region.dq:
        raise DeclinedError(f"with dQ, heads stop at {ONE_PASS_FEATURES}")
    key_count = WARPGROUP_ROWS * (1 if is_wide else 2)
    loop = BackwardLoop(region, WARPGROUP_ROWS, key_count)
    if loop.vector_count > _MAX_ROW_VECTORS:
        raise DeclinedError(f"it reads {loop.vector_count} numbers for each query")

    order = accumulator_order if is_fp8 else natural_order
    packing = pack_sequences(b, i, WARPGROUP_ROWS, loop.keep)
    queries = Staging(domain, i, WARPGROUP_ROWS, order, packing=packing)
    packing = pack_sequences(b, j, key_count, loop.keep)
    keys = Staging(domain, j, key_count, paired_order, _heads_sharing_keys(region), packing)
    bias = find_bias(loop.interior, domain, (WARPGROUP_ROWS, WARPGROUP_ROWS))
    feeds = backward_feeds(region, loop, queries, keys, bias)
    row_sum, count = staged_row_sum(region, queries), loop.vector_count
    loop_spec = loop.spec(queries, lambda n: slot(f"rows[{n % count}]", i), row_sum.addition)
    dq, conversion = query_gradient(row_sum.dq, queries, keys) if row_sum.dq else (None, None)

    queue = TileQueue(loop.places, domain.h.size // region.group, target, bias, _NEIGHBOURS)
    stored_bytes = _store_bytes(region, dq, is_wide)

    def leanest(bias: Load | None) -> KeyTileSpec:
        common = KeyTileSpec(
            roles=roles_of(2),
            work=replace(queue, bias=bias).spec(_is_needed(loop, dv, dk, domain)),
            has_lower_edge=loop.places.has_lower_edge,
            feeds=replace(feeds, bias=None) if bias is None else feeds,
            loop=loop_spec,
            tile_numbers=loop.tile_numbers,
            group=region.group,
            interleaved=1,
            dv=_key_gradient("dv", dv, j, stored_bytes),
            dk=_key_gradient("dk", dk, j, stored_bytes),
        )
        if is_wide:
            return with_query_depth(_wide(common, dv, dk), 2)
        has_heavy_hooks = is_heavy(loop.interior, domain, bias) or (is_fp8 and _is_crowded(common))
        return with_query_depth(_joint(common, dq, stored_bytes, has_heavy_hooks), 2)

    spec = leanest(bias)
    if shared_bytes(spec) > usable_memory(target):  # the hooks then load the bias themselves
        spec, bias = leanest(None), None
    spec = with_carries(spec, region, queue.programs, key_count, target)
    features = {each.feature: math.prod(parts_of(each.feature)) for each in (s, dp)}
    guards = Guards({i: WARPGROUP_ROWS, j: key_count, **features})
    spec = prepared(deepened(spec, target), guards, domain, held_rows=j, copied_tile=bias)
    if loop.places.only_start_moves:
        spec = replace(spec, interleaved=_interleaved_heads(region, spec))
    work_done = flop(domain, [s, dp, *region.accumulations.values()])
    return [
        *operands.stages("bwd"),
        *loop.places.stages,
        *queries.stages("bwd_dot_do_o"),
        *keys.stages("bwd_transpose_k"),
        Stage(stage_name(region), spec, queue.programs, flop=work_done),
        *([conversion] if conversion else []),
        *row_sum.stages,
    ]


def _heads_sharing_keys(region: BackwardRegion) -> int:
    return heads_sharing(
        region.dq.operand if region.dq else region.products[0].columns, region.domain.h
    )


def _joint(
    common: KeyTileSpec, dq: QueryGradient | None, stored_bytes: int, has_heavy_hooks: bool
) -> BackwardSpec:
    feeds, shape = common.feeds, (2, WARPGROUP_ROWS, stored_bytes)
    plain = SharedBlocks(dtype=DataType.UINT8, shape=shape, swizzle_bytes=SWIZZLE_BYTES)
    # Small heads leave registers free, and K and V there spare shared memory's bandwidth.
    is_small = max(feeds.k.memory.shape[-1], feeds.v.memory.shape[-1]) == 64
    return BackwardSpec(
        **vars(common),
        dq=dq,
        store_buffers=blocks_of(dq.map, 2) if dq else plain,
        holds_keys=is_small and not has_heavy_hooks,
        starts_dv_early=feeds.transposed is not None and not has_heavy_hooks,
        has_heavy_hooks=has_heavy_hooks,
    )


def _is_crowded(spec: KeyTileSpec) -> bool:
    """Whether the tiles that one hook hands to the other leave no registers for the row vectors."""
    _, *kept = flatten(spec.loop.first.interior or ())
    return len(kept) > 1 and spec.feeds.row_vectors.blocks - spec.tile_numbers > 2


def _wide(common: KeyTileSpec, dv: Accumulation, dk: Accumulation) -> WideBackwardSpec:
    (dv_parts, dv_width), (dk_parts, dk_width) = parts_of(dv.feature), parts_of(dk.feature)
    return WideBackwardSpec(
        **vars(common),
        scores=SharedBlocks(
            dtype=FLOAT, shape=(1, WARPGROUP_ROWS, WARPGROUP_ROWS), swizzle_bytes=0
        ),
        dv_parts=dv_parts,
        dv_width=dv_width,
        dk_parts=dk_parts,
        dk_width=dk_width,
    )


def _store_bytes(region: BackwardRegion, dq: QueryGradient | None, is_wide: bool) -> int:
    """In a row of what dK and dV leave through: the blocks of K and V, or those of dQ's terms."""
    s, dp = region.products
    if is_wide:
        return min(padded_size(s.feature), padded_size(dp.feature)) * s.rows.dtype.itemsize
    return padded_size(s.feature) // 2 * (dq.map.buffer.dtype if dq else FLOAT).itemsize


def _key_gradient(name: str, gradient: Accumulation, j: Axis, row_bytes: int) -> KeyGradient:
    stores, d = gradient.stores, gradient.feature
    tile = WARPGROUP_ROWS, parts_of(d)[1]
    copied, destination = copied_store(name, stores, (j, d), tile, row_bytes)
    (result,) = epilogue(gradient, [ZERO if copied is None else copied.value])
    others = epilogue(gradient, (write for write in stores if write is not copied))
    return KeyGradient(
        weight_type=gradient.weight_type, finish=Hook(result, others), destination=destination
    )


def _interleaved_heads(region: BackwardRegion, spec: KeyTileSpec) -> int:
    """A group's heads share each tile of queries, if they agree on all that is done once."""
    once = (x for hook in (spec.uniforms, spec.loop.bounds, spec.loop.tile) for x in hook.roots)
    return math.gcd(region.group, *(heads_sharing(x, region.domain.h) for x in once))


def _is_needed(loop: BackwardLoop, dv: Accumulation, dk: Accumulation, domain: Domain) -> Value:
    """False if the keys from FIRST on lie past their sequence's end, and have no gradients."""
    b, j = domain.b, domain.j
    lengths = (prefix_length(each, j) for each in conjuncts(loop.keep) if each.axes <= {b, j})
    may_see = all_of(length > FIRST for length in lengths if length is not None)
    return may_write((*dv.stores, *dk.stores), j) | may_see
