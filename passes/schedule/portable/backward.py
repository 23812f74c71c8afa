"""Stages for a backward region in the portable kernel: one pass over the keys."""

from sdpa_graph.nodes.elements import Update, load, store
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, flop
from sdpa_graph.nodes.specs.portable import BackwardSpec, KeyGradient, QueryGradient
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ONE, all_of, constant
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import pack_sequences
from sdpa_graph.passes.schedule.grids import at_launch, ranked_grid
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.loops.backward import BackwardLoop
from sdpa_graph.passes.schedule.loops.backward_results import convert_stage, epilogue, stage_name
from sdpa_graph.passes.schedule.loops.backward_row_sum import staged_row_sum
from sdpa_graph.passes.schedule.masks.conditions import support
from sdpa_graph.passes.schedule.portable.features import Features, loading
from sdpa_graph.passes.schedule.portable.tilings import backward_tiling, guards_loops
from sdpa_graph.passes.schedule.rewrites.precomputing import Precomputing
from sdpa_graph.passes.schedule.tile_sizes import tile_count

_ROW_BLOCK = 64


def backward_stages(region: BackwardRegion, target: Target) -> list[Stage]:
    keep = all_of(support([each.weight for each in region.accumulations.values()]))
    operands = Precomputing(region.domain, keep=keep)
    region = operands.backward(region)
    domain, accumulations = region.domain, region.accumulations
    b, h, i, j = domain.b, domain.h, domain.i, domain.j
    tiling = backward_tiling(target, region)
    features = Features(region.products, list(accumulations.values()), tiling.max_features)
    guards = Guards({i: tiling.block_i, j: tiling.block_j, **features.blocks})

    def key_gradient(each: Accumulation) -> KeyGradient:
        return KeyGradient(
            width=features.width(each.feature),
            weight_type=each.weight_type,
            operand=loading(guards, each.operand, (i, each.feature), i),
            finish=Hook(stores=epilogue(each, each.stores)),
        )

    loop = BackwardLoop(region, tiling.block_i, tiling.block_j)
    queries = Staging(domain, i, _ROW_BLOCK, packing=pack_sequences(b, i, _ROW_BLOCK, loop.keep))
    head, row = (queries.sequence, h), queries.place(i)
    rows = queries.vectors(loop.row_vectors())
    row_sum = staged_row_sum(region, queries)
    loop_spec = loop.spec(
        queries, lambda n: load(rows, (*head, constant(n), row)), row_sum.addition
    )
    query_gradient, conversion = None, []
    if dq := row_sum.dq:
        sums = queries.zeros("dq_sums", constant(0.0), dq.feature)
        addition = store(sums, (*head, row, dq.feature), dq.result, Update.ADD, dq.feature.in_range)
        query_gradient = QueryGradient(
            width=features.width(dq.feature),
            weight_type=dq.weight_type,
            operand=loading(guards, dq.operand, (j, dq.feature), i),
            add=Hook(stores=[addition], inside=[i]),  # the sums are padded to whole tiles
        )
        conversion.append(convert_stage(dq, queries, sums, ONE))

    shape = b.size, h.size // region.group, tile_count(j, tiling.block_j), features.slices
    grid = ranked_grid(target, shape, loop.places.is_uneven)
    s, dp = features.specs(guards, domain, i)
    spec = BackwardSpec(
        work=grid.hook,
        block_i=tiling.block_i,
        block_j=tiling.block_j,
        fp32_precision=target.fp32_precision,
        s=s,
        dp=dp,
        group=at_launch("group", region.group) if region.group > 1 else Hook(constant(1)),
        dv=key_gradient(region.dv) if region.dv else None,
        dk=key_gradient(region.dk) if region.dk else None,
        dq=query_gradient,
        loop=loop_spec,
        guards_loops=guards_loops(target),
    )
    main = Stage(
        stage_name(region),
        prepared(spec, guards),
        grid.programs,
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
        *row_sum.stages,
    ]
