"""The stage for a second pass over a region's tiles."""

import math
from dataclasses import dataclass, replace

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Axis, Fold, Slot, Store, Update
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Domain, Sweep, flop
from sdpa_graph.nodes.sizes import gcd, greatest, least
from sdpa_graph.nodes.specs.portable import SweepSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import (
    Parameter,
    Pointwise,
    Value,
    all_of,
    apply,
    constant,
    extract,
    substitute,
    walk,
)
from sdpa_graph.passes.schedule.auxiliary.generic import fold_hook
from sdpa_graph.passes.schedule.grids import Grid, at_launch, tile_grid
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.masks.bounds import Tiles
from sdpa_graph.passes.schedule.masks.conditions import support, visible
from sdpa_graph.passes.schedule.masks.diagonals import constant_on_diagonals
from sdpa_graph.passes.schedule.portable.features import Features
from sdpa_graph.passes.schedule.portable.tilings import Tiling, sweep_tiling
from sdpa_graph.passes.schedule.tile_sizes import tile_count
from sdpa_graph.passes.simplify.factors import fold_factors
from sdpa_graph.passes.simplify.identities import conjuncts, simplify

_STEP = Slot("r", INT32, ())
# Summing a scatter's terms over batches leaves at least this many programs for each processor.
_MIN_WAVES = 4


@dataclass(frozen=True)
class _Route:
    """`visit` is the (batch, head, row tile, column tile) of a step."""

    grid: Grid
    visit: tuple[Value, Value, Value, Value]
    steps: int
    is_diagonal: bool = False


def _all_tiles(domain: Domain, tiling: Tiling) -> tuple[int, int, int, int]:
    rows, columns = tile_count(domain.i, tiling.block_i), tile_count(domain.j, tiling.block_j)
    return domain.b.size, domain.h.size, rows, columns


def _along_rows(domain: Domain, tiling: Tiling) -> _Route:
    b, h, rows, columns = _all_tiles(domain, tiling)
    grid = tile_grid(b, h, rows, 1)
    return _Route(grid, (*grid.place[:3], _STEP), columns)


def _along_diagonals(domain: Domain, tiling: Tiling) -> _Route:
    b, h, rows, columns = _all_tiles(domain, tiling)
    ratio = tiling.block_i // tiling.block_j
    below = (rows - 1) * ratio
    grid = tile_grid(b, h, 1, below + columns)
    batch, head, _, diagonal = grid.place
    column = diagonal - Parameter("below", below, INT32) + _STEP * ratio
    return _Route(grid, (batch, head, _STEP, column), rows, True)


def _through_heads(domain: Domain, tiling: Tiling, batches: int, heads: int) -> _Route:
    """The last group of batches may be short."""
    b, h, rows, columns = _all_tiles(domain, tiling)
    grid = tile_grid(-(-b // batches), h // heads, rows, columns)
    batch, head, row, column = grid.place
    group = Parameter("group", heads, INT32)
    batch = batch * Parameter("batches", batches, INT32) + _STEP // group
    # Where h is seen to stay, what it alone loads leaves the loop.
    head = head * group + _STEP % group if heads > 1 else head
    return _Route(grid, (batch, head, row, column), batches * heads)


def _needed(work: Sweep) -> Value:
    """Where this is false, a term changes nothing."""
    if work.scatters:
        parts = (write.value for write in work.scatters)
        return all_of(support([simplify(x.term if isinstance(x, Fold) else x) for x in parts]))
    term = simplify(work.term)
    if work.kind is ReduceKind.SUM:
        return all_of(support([term]))
    if work.kind is not ReduceKind.MAX:
        return all_of([])
    is_magnitude = isinstance(term, Pointwise) and term.op is Op.ABS
    only_amaxes = all(write.update is Update.AMAX for write in work.stores)
    return all_of(support(term.operands) if is_magnitude and only_amaxes else visible(term))


def _addressing(work: Sweep) -> list[Value]:
    """What decides where a scatter's terms go, and whether they go anywhere."""
    write, ends = work.scatters[0], (work.domain.i.in_range, work.domain.j.in_range)
    tests = (x for x in conjuncts(write.mask) if x not in ends and write.value not in walk([x]))
    return [simplify(x) for x in (*write.indices, *tests)]


def _summed_first(work: Sweep) -> Sweep:
    """The scatters take a program's sums, and not each term."""
    term = work.scatters[0].value
    total = Slot("acc", term.dtype, (work.domain.i, work.domain.j))
    writes = (substitute(write, {term: total}) for write in work.scatters)
    stores = tuple(write for write in writes if isinstance(write, Store))
    return replace(work, term=term, folds=False, stores=stores, scatters=())


def _routed(work: Sweep, target: Target) -> tuple[Sweep, Tiling, _Route]:
    """A lone scatter takes a route on which its addresses stay the same, if there is one."""
    domain = work.domain
    b, h, i, j = domain.b, domain.h, domain.i, domain.j
    writes = {(write.value, write.indices) for write in work.scatters}
    if len(writes) == 1 and not isinstance(work.scatters[0].value, Fold):
        addressing = _addressing(work)
        parts = set(walk(addressing))
        is_diagonal = all(x in constant_on_diagonals(x, i, j) for x in addressing)
        is_shared = any(axis not in parts and axis.size > 1 for axis in (b, h))
        if is_diagonal or (is_shared and not any(isinstance(x, Slot) for x in parts)):
            work = _summed_first(work)
            tiling = sweep_tiling(target, work)
            if is_diagonal:
                return work, tiling, _along_diagonals(domain, tiling)
            tiles = math.prod(_all_tiles(domain, tiling))
            most = greatest(tiles // (_MIN_WAVES * target.processors), 1)
            batches = 1 if b in parts else least(b.size, most)
            heads = 1 if h in parts else gcd(h.size, most // batches)
            return work, tiling, _through_heads(domain, tiling, batches, heads)
    tiling = sweep_tiling(target, work)
    if work.folds:
        return work, tiling, _along_rows(domain, tiling)
    return work, tiling, _through_heads(domain, tiling, *work.groups)


def _from_first_tile(term: Value, starts: dict[Value, Value], i: Axis, j: Axis) -> Value:
    """What all the tiles of a diagonal share, such as their bias, leaves the loop this way."""
    shared = constant_on_diagonals(term, i, j)

    def is_wanted(value: Value) -> bool:
        return value in shared and value.dtype.is_float and i in value.axes

    return extract(term, is_wanted, lambda value: substitute(value, starts))


def sweep_stage(work: Sweep, target: Target) -> Stage:
    keep = _needed(work)
    work, tiling, route = _routed(work, target)
    domain, kind = work.domain, work.kind
    i, j = domain.i, domain.j
    # As in the region's own loop: a huge score that is rounded another way would miss its row max.
    term, *scatters = (fold_factors(x, i, j) for x in (work.term, *work.scatters))
    features = Features(work.products, (), tiling.max_features)
    i0, j0 = Axis("i0", i.extent), Axis("j0", j.extent)
    blocks = dict.fromkeys((i, i0), tiling.block_i) | dict.fromkeys((j, j0), tiling.block_j)
    guards = Guards(blocks | features.blocks)

    identity = constant(kind.identity, term.dtype)
    if route.is_diagonal:
        term = _from_first_tile(term, {i: i0, j: j0}, i, j)
    term = guards.within(term, [i, j] if route.is_diagonal else [j], identity.number)
    total = apply(kind.op, Slot("partial", identity.dtype, (i, j)), term)
    s, dp = features.specs(guards, domain, j)
    spec = SweepSpec(
        work=route.grid.hook,
        block_i=tiling.block_i,
        block_j=tiling.block_j,
        fp32_precision=target.fp32_precision,
        s=s,
        dp=dp,
        steps=at_launch("steps", route.steps),
        batches=at_launch("all_batches", domain.b.size),
        visit=Hook(route.visit),
        bounds=Hook(Tiles(keep, j, i, tiling.block_j, tiling.block_i).bounds()),
        sum_type=identity.dtype,
        identity=Hook(identity),
        accumulate=Hook(total, scatters),
        sums_diagonals=route.is_diagonal,
        fold=fold_hook(kind, i, tiling.block_j) if work.folds else None,
        finish=Hook(stores=work.stores),
    )
    return Stage(
        "sweep",
        prepared(spec, guards),
        route.grid.programs,
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        flop=flop(domain, work.products),
    )
