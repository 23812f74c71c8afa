"""The stage for a second pass over a region's tiles."""

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Fold, Slot, Update, slot
from sdpa_graph.nodes.ops import Op, ReduceKind
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import Sweep
from sdpa_graph.nodes.values import Parameter, Pointwise, Value, all_of, apply, constant
from sdpa_graph.passes.schedule.bounds import Tiles
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.masks import support, visible
from sdpa_graph.passes.schedule.products import Features, flop
from sdpa_graph.passes.schedule.tile_sizes import sweep_tiling, tile_count
from sdpa_graph.passes.simplify.identities import simplify


def _needed(work: Sweep) -> Value:
    """Where this is false, a term changes nothing."""
    term = simplify(work.scatters[0].value if work.scatters else work.term)
    if work.kind is ReduceKind.SUM:
        return all_of(support([term]))
    if work.kind is not ReduceKind.MAX:
        return all_of([])
    is_magnitude = isinstance(term, Pointwise) and term.op is Op.ABS
    only_amaxes = all(write.update is Update.AMAX for write in work.stores)
    return all_of(support(term.operands) if is_magnitude and only_amaxes else visible(term))


def sweep_stage(work: Sweep) -> Stage:
    domain, kind = work.domain, work.kind
    b, h, i, j = domain.b, domain.h, domain.i, domain.j
    tiling = sweep_tiling(work.products)
    features = Features(work.products, (), tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks})
    settings = features.add_hooks(hooks, domain)

    batches, heads = work.groups
    r, group = Slot("r", INT32, ()), Parameter("group", heads, INT32)
    hooks.add(
        "member",
        "b h r",
        (b * Parameter("batches", batches, INT32) + r // group, h * group + r % group),
    )
    hooks.add(
        "bounds", "b h first", Tiles(_needed(work), j, i, tiling.block_j, tiling.block_i).bounds()
    )
    hooks.add("identity", "", constant(kind.identity, FLOAT))
    total = apply(kind.op, slot("partial", i, j), hooks.within(work.term, [j], kind.identity))
    hooks.add("accumulate", "b h i j s dp partial", total, work.scatters)
    whole_tile = Axis("d", constant(tiling.block_j))
    hooks.add("fold", "partial", Fold(kind, slot("partial", whole_tile), whole_tile, i))
    hooks.add("finish", "b h i j acc", stores=work.stores)

    sizes = {
        "heads": h.size // heads,
        "row_tiles": tile_count(i, tiling.block_i),
        "column_tiles": 1 if work.folds else tile_count(j, tiling.block_j),
    }
    return Stage(
        "sweep",
        Skeleton.SWEEP,
        b.size // batches * sizes["heads"] * sizes["row_tiles"] * sizes["column_tiles"],
        hooks.finished(),
        settings | {"block_i": tiling.block_i, "block_j": tiling.block_j, "folds": work.folds},
        sizes | {"steps": batches * heads},
        warps=tiling.warps,
        flop=flop(domain, work.products),
    )
