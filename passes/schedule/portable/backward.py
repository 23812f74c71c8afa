"""Stages for a backward region in the portable kernel: one pass over the keys."""

from sdpa_graph.nodes.elements import Update, load, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import BackwardRegion, flop
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ONE, constant
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import pack_sequences
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.loops.backward import BackwardLoop
from sdpa_graph.passes.schedule.loops.backward_results import convert_stage, epilogue, stage_name
from sdpa_graph.passes.schedule.portable.features import Features, add_operand
from sdpa_graph.passes.schedule.portable.order import ranking
from sdpa_graph.passes.schedule.portable.tilings import backward_tiling
from sdpa_graph.passes.schedule.rewrites.precomputing import Precomputing
from sdpa_graph.passes.schedule.tile_sizes import tile_count

_ROW_BLOCK = 64


def portable_stages(region: BackwardRegion, target: Target) -> list[Stage]:
    operands = Precomputing(region.domain)
    region = operands.backward(region)
    domain, accumulations = region.domain, region.accumulations
    b, h, i, j = domain.b, domain.h, domain.i, domain.j
    tiling = backward_tiling(target, region)
    features = Features(region.products, list(accumulations.values()), tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks})
    settings = features.add_hooks(hooks, domain, i)
    settings |= {f"{name}_width": 0 for name in ("dv", "dk", "dq")}
    for name, accumulation in accumulations.items():
        summed = j if name == "dq" else i
        add_operand(
            hooks, f"{name}_operand", accumulation.operand, (summed, accumulation.feature), i
        )
        settings |= {
            f"{name}_width": features.width(accumulation.feature),
            f"{name}_type": accumulation.weight_type,
        }
        if name != "dq":
            hooks.add(
                f"finish_{name}", "b h j d acc", stores=epilogue(accumulation, accumulation.stores)
            )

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
    groups, key_tiles = h.size // region.group, tile_count(j, tiling.block_j)
    programs, sizes = ranking(target, b.size, groups, key_tiles, loop.places.is_uneven)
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
        flop=flop(domain, [*region.products, *accumulations.values()]),
    )
    return [
        *operands.stages("bwd"),
        *loop.places.stages,
        *queries.stages("bwd_dot_do_o"),
        main,
        *conversion,
    ]
