"""Stages for a backward region: one pass over the keys, with dQ summed in workspace."""

from collections.abc import Iterable

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Buffer, Update, load, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import BackwardRegion, Domain, Drain
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ONE, Value, cast, constant, substitute
from sdpa_graph.passes.schedule.backward_loop import BackwardLoop
from sdpa_graph.passes.schedule.computed_operands import ComputedOperands
from sdpa_graph.passes.schedule.generic import map_stage
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.products import Features, add_operand, flop, ranking
from sdpa_graph.passes.schedule.staging import (
    RowOrder,
    Staging,
    natural_order,
)
from sdpa_graph.passes.schedule.tile_sizes import (
    feature_block,
    tile_count,
    whole_rows,
)
from sdpa_graph.passes.schedule.tilings import backward_tiling
from sdpa_graph.passes.schedule.workspace_rows import pack_sequences
from sdpa_graph.passes.simplify.factors import fold_factors

_ROW_BLOCK = 64


def grid(region: BackwardRegion, block_j: int) -> tuple[int, dict[str, int]]:
    domain = region.domain
    groups, key_tiles = domain.h.size // region.group, tile_count(domain.j, block_j)
    sizes = {"groups": groups, "group": region.group, "key_tiles": key_tiles}
    return domain.b.size * groups * key_tiles, sizes


def epilogue(drain: Drain, values: Iterable[Value]) -> list[Value]:
    return [fold_factors(value, drain.feature) for value in values]


def stage_name(region: BackwardRegion) -> str:
    return "bwd_dq_dk_dv" if region.dq else "bwd_dk_dv"


def convert_stage(
    dq: Drain, queries: Staging, sums: Buffer, scale: Value, order: RowOrder = natural_order
) -> Stage:
    """`order` gives the place of each row among the sums."""
    b, h, i, d = queries.region.b, queries.region.h, queries.row, dq.feature
    total = load(sums, (queries.sequence, h, queries.place(order(i)), d), queries.holds(i))
    unscaled = cast(total, FLOAT) / scale
    stores = epilogue(dq, (substitute(write, {dq.result: unscaled}) for write in dq.stores))
    blocks = {i: whole_rows(d, _ROW_BLOCK), d: feature_block(d)}
    return map_stage("bwd_convert_dq", Domain(b, h, i, d), stores, blocks)


def portable_stages(region: BackwardRegion, target: Target) -> list[Stage]:
    operands = ComputedOperands(region.domain)
    region = operands.backward(region)
    domain, drains = region.domain, region.drains
    b, h, i, j = domain.b, domain.h, domain.i, domain.j
    tiling = backward_tiling(target, region)
    features = Features(region.products, list(drains.values()), tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks})
    settings = features.add_hooks(hooks, domain, i)
    settings |= {f"{name}_width": 0 for name in ("dv", "dk", "dq")}
    for name, drain in drains.items():
        summed = j if name == "dq" else i
        add_operand(hooks, f"{name}_operand", drain.operand, (summed, drain.feature), i)
        settings |= {
            f"{name}_width": features.width(drain.feature),
            f"{name}_type": drain.weight_type,
        }
        if name != "dq":
            hooks.add(f"finish_{name}", "b h j d acc", stores=epilogue(drain, drain.stores))

    loop = BackwardLoop(region, tiling.block_i, tiling.block_j)
    queries = Staging(domain, i, _ROW_BLOCK, packing=pack_sequences(b, i, _ROW_BLOCK, loop.keep))
    head, row = (queries.sequence, h), queries.place(i)
    rows = queries.vectors(loop.row_vectors())
    loop.add_hooks(hooks, queries, lambda n: load(rows, (*head, constant(n), row)))
    conversion = []
    if dq := region.dq:
        sums = queries.zeros("dq_sums", constant(0.0), dq.feature)
        addition = store(sums, (*head, row, dq.feature), dq.result, Update.ADD, dq.feature.in_range)
        # The sums are padded to whole tiles.
        hooks.add("add_dq", "b h i d acc", stores=[addition], inside=[i])
        conversion.append(convert_stage(dq, queries, sums, ONE))

    settings |= {"block_i": tiling.block_i, "block_j": tiling.block_j}
    settings["guards_loops"] = target.guards_loops
    groups, key_tiles = h.size // region.group, tile_count(j, tiling.block_j)
    programs, sizes = ranking(target, b.size, groups, key_tiles, loop.tiles.is_uneven)
    main = Stage(
        stage_name(region),
        Skeleton.BACKWARD,
        programs * features.slices,
        hooks.finished(),
        settings
        | {
            "has_amax": region.amax is not None,
            "slices": features.slices,
            "has_groups": region.group > 1,
        },
        sizes | {"group": region.group},
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        flop=flop(domain, [*region.products, *drains.values()]),
    )
    return [
        *operands.stages("bwd"),
        *loop.tiles.stages,
        *queries.stages("bwd_dot_do_o"),
        main,
        *conversion,
    ]
