"""Stages for a forward region."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Store, Update, slot, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.sizes import least
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ZERO
from sdpa_graph.passes.schedule.computed_operands import ComputedOperands
from sdpa_graph.passes.schedule.forward_loop import FINISH, ForwardLoop, epilogue
from sdpa_graph.passes.schedule.head_packing import packable_heads, packed
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper import (
    KEY_BLOCK,
    WARPGROUP_ROWS,
    Copies,
    NotForHopperError,
    check_operands,
)
from sdpa_graph.passes.schedule.products import Features, flop
from sdpa_graph.passes.schedule.split_kv import part_count, split
from sdpa_graph.passes.schedule.staging import Staging, accumulator_order, heads_sharing
from sdpa_graph.passes.schedule.tile_sizes import forward_tiling, tile_count
from sdpa_graph.passes.schedule.workspace_rows import pack_sequences
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.identities import simplify

_QUERY_BLOCK = 2 * WARPGROUP_ROWS
# A processor holds one Hopper program, and about two portable ones.
_PORTABLE_OCCUPANCY = 2


def portable_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    capacity = _PORTABLE_OCCUPANCY * _sharers(target)
    return _spread(region, capacity, partial(_portable, target=target), copies_rows=False)


def hopper_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    if len(region.products) > 1:
        raise NotForHopperError("it sums a function of two products row by row")
    return _spread(region, _sharers(target), partial(_hopper, target=target), copies_rows=True)


def _sharers(target: Target) -> int:
    """How many processors a split of the keys is to fill."""
    return target.processors if target.splits_keys else 0


def _spread(
    region: ForwardRegion,
    capacity: int,
    kernel: Callable[[str, ForwardRegion], list[Stage]],
    copies_rows: bool,
) -> list[Stage]:
    """Packs and splits a region that has few queries. `kernel` gives the stages of what results."""
    domain, name = region.domain, "bwd_dq" if region.drain.summation.is_repeatable else "fwd"
    group = packable_heads(region)
    programs = domain.b.size * domain.h.size // group * -(-domain.i.size * group // _QUERY_BLOCK)
    remarks, combining = [], []
    if name == "fwd" and (parts := part_count(region, programs, capacity)):
        region, stage = split(region, parts)
        combining.append(stage)
        remarks.append(f"the keys in {parts} part{'s' * (parts > 1)}")
    if group > 1:
        region = packed(region, group)
        remarks.append(f"the queries of {group} heads in each tile")
    # The copy engine needs evenly spaced rows, which packed ones are not.
    also = [region.products[0].rows] if copies_rows and group > 1 else []
    operands = ComputedOperands(region.domain, also)
    *preparation, main = kernel(name, operands.forward(region))
    main = replace(main, name="fwd_splitkv" if combining else name, remarks=tuple(remarks))
    return [*operands.stages(name), *preparation, main, *combining]


def _portable(name: str, region: ForwardRegion, target: Target) -> list[Stage]:
    domain, drain = region.domain, region.drain
    i, j = domain.i, domain.j
    tiling = forward_tiling(target, region)
    features = Features(region.products, [drain], tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks}, domain)
    settings = features.add_hooks(hooks, domain)
    hooks.add("v", "b h j d", hooks.within(drain.operand, [j, drain.feature], 0))
    loop = ForwardLoop(name, region, tiling.block_i, tiling.block_j)
    settings |= loop.add_hooks(hooks, holds_q=settings["s_steps"] == 1)
    hooks.add("finish", FINISH, stores=[epilogue(region, write) for write in drain.stores])
    settings |= {"v_width": features.width(drain.feature), "weight_type": drain.weight_type}
    row_tiles = tile_count(i, tiling.block_i)
    stage = Stage(
        name,
        Skeleton.FORWARD,
        domain.b.size * domain.heads * row_tiles * features.slices,
        hooks.finished(),
        settings | {"block_i": tiling.block_i, "block_j": tiling.block_j},
        {"heads": domain.heads, "row_tiles": row_tiles, "column_tiles": features.slices},
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        flop=flop(domain, [*region.products, drain]),
    )
    return [*loop.tiles.stages, stage]


def _amax_by_rows(region: ForwardRegion, write: Store) -> Store:
    """An amax of the scaled sums needs only each row's largest sum, which the kernel supplies."""
    core, factor = split_factor(simplify(write.value), region.drain.feature)
    if write.update is not Update.AMAX or core is not region.drain.result:
        return write
    largest = slot("largest", region.domain.i)
    return store(write.buffer, write.indices, largest * factor, write.update)


def _hopper(name: str, region: ForwardRegion, target: Target) -> list[Stage]:
    domain, (product,), drain = region.domain, region.products, region.drain
    i, j, d = domain.i, domain.j, drain.feature
    dtypes = [product.rows.dtype, product.columns.dtype, drain.operand.dtype, drain.weight_type]
    dtype = check_operands(dtypes, [product.feature, d])
    loop = ForwardLoop(name, region, _QUERY_BLOCK, KEY_BLOCK, always_reads=True)
    copies = Copies(domain)
    copies.operand("q", product.rows, i, d, WARPGROUP_ROWS)
    copies.operand("k", product.columns, j, d, KEY_BLOCK)
    group = heads_sharing(drain.operand, domain.h)
    rows = pack_sequences(domain.b, j, KEY_BLOCK, loop.keep)
    staging = Staging(domain, j, KEY_BLOCK, accumulator_order, group, rows)
    if dtype in FP8:
        transposed = staging.transposed("v_transposed", drain.operand, d, KEY_BLOCK)
        copies.workspace("v", transposed, (d.size, KEY_BLOCK), staging)
    else:
        copies.operand("v", drain.operand, j, d, KEY_BLOCK)
    copied = copies.result("o", drain.stores, i, d, lambda t: t.is_float and t.itemsize <= 2)

    hooks = Hooks({i: _QUERY_BLOCK, j: KEY_BLOCK, d: d.size}, domain)
    copies.add_hooks(hooks)
    settings = loop.add_hooks(hooks)
    others = [_amax_by_rows(region, write) for write in drain.stores if write is not copied]
    hooks.add(
        "finish",
        f"{FINISH} largest",
        ZERO if copied is None else epilogue(region, copied.value),
        [epilogue(region, write) for write in others],
    )

    # Where the work varies from tile to tile, a program takes a long one and a short one together.
    row_tiles = tile_count(i, _QUERY_BLOCK)
    tiles = domain.b.size * domain.heads * row_tiles
    run = 2 if loop.tiles.is_uneven and row_tiles > 1 and tiles > target.processors else 1
    settings |= {"copies_o": copied is not None, "ring": 2 if dtype.itemsize * d.size > 128 else 4}
    # FP8 has a second accumulator, which leaves no registers for Q at the larger head size.
    q_in_registers = not (dtype in FP8 and d.size == 128)
    # A Q that stays in shared memory is in use to the end, so the next one needs blocks of its own.
    settings |= {"q_in_registers": q_in_registers, "q_ring": 2 if q_in_registers else 4}
    stage = Stage(
        name,
        Skeleton.HOPPER_FORWARD,
        least(target.processors, -(-tiles // run)),
        hooks.finished(),
        settings,
        {"heads": domain.heads, "row_tiles": row_tiles, "tiles": tiles, "run": run},
        copies.maps,
        flop=flop(domain, [product, drain]),
    )
    return [*loop.tiles.stages, *staging.stages("fwd_transpose_v"), stage]
