"""Splits a forward region's keys among several programs, and combines their sums afterwards."""

from dataclasses import dataclass, replace

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Buffer, Slot, load, runtime_axis, scratch, store
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Domain, ForwardRegion
from sdpa_graph.nodes.sizes import greatest, least
from sdpa_graph.nodes.specs.auxiliary import CombineSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.values import (
    INFINITY,
    ONE,
    ZERO,
    Parameter,
    Value,
    all_of,
    ceil_div,
    constant,
    maximum,
    walk,
    where,
)
from sdpa_graph.passes.schedule.auxiliary.checks import scanned_in_parts
from sdpa_graph.passes.schedule.grids import at_launch, tile_grid
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.loops.forward import mask_conditions
from sdpa_graph.passes.schedule.masks.bounds import FIRST, LAST, loop_bounds
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES, feature_block, tile_count
from sdpa_graph.passes.simplify.identities import simplify

# To start and end a program takes about as long as this many keys for each row of its tile.
_KEYS_PER_ROW, _MAX_START_KEYS = 8, 512
_COUNTS_WEIGHED = 8
# Up to so many queries in all, a combining warp takes a slice of one, and many parts at a time.
_FEW_TO_COMBINE = 256
_SUMS = "acc", "row_max", "total", "weight_max"


@dataclass(frozen=True)
class Shares:
    """The GPU runs `capacity` programs at once, whose tiles have so many `rows` and `keys`."""

    capacity: int
    rows: int
    keys: int

    def programs(self, domain: Domain, group: int = 1) -> int:
        """With whole keys, and the queries of `group` heads together."""
        return domain.b.size * (domain.h.size // group) * -(-domain.i.size * group // self.rows)


def part_count(region: ForwardRegion, shares: Shares) -> int | None:
    """What the graph asked for, or else as many as fill the GPU."""
    summation, j = region.accumulation.summation, region.domain.j
    if summation.part_size is not None:
        return tile_count(j, summation.part_size)  # even 1, so that the length changes no bit
    parts = summation.parts
    if parts is None:
        programs = shares.programs(region.domain)
        start_keys = min(_KEYS_PER_ROW * shares.rows, _MAX_START_KEYS)
        parts = shares.capacity // programs
        if shares.rows < FEW_QUERIES and shares.capacity:
            parts = _in_whole_waves(programs, shares.capacity, j.size, start_keys)
        parts = least(parts, j.size // start_keys)
    parts = least(parts, j.size)
    return parts if parts > 1 else None


def _in_whole_waves(programs: int, capacity: int, keys: int, start_keys: int) -> int:
    """The quickest count for programs that wait for memory, which 3/4 of a wave can saturate.

    It decides nothing by comparing, so that one plan serves every batch and length.
    """

    def time(parts: int) -> int:
        earlier_waves = (programs * parts - 1) // capacity
        streaming = greatest(programs * parts, (4 * earlier_waves + 3) * capacity // 4)
        launches = earlier_waves + least(parts, 2)  # the combining stage counts as one
        return streaming * (keys // parts) + launches * capacity * start_keys

    fewest = greatest(capacity // programs, 1)
    ranked = (time(fewest + more) * _COUNTS_WEIGHED + more for more in range(_COUNTS_WEIGHED))
    return fewest + least(*ranked) % _COUNTS_WEIGHED


def _own_keys(region: ForwardRegion, part: Axis, tile: int) -> Value:
    domain, size = region.domain, region.accumulation.summation.part_size
    start: Value = ZERO
    if size is not None:
        count: Value = Parameter("part_size", min(size, domain.j.size), INT32)
    else:
        # Parts share out the keys that some query of the sequence can see, in whole tiles.
        keep = all_of(each for each in mask_conditions(region) if domain.h not in each.axes)
        first, _, _, last = loop_bounds(keep, domain.j, domain.i)
        all_rows: dict[Value, Value] = {FIRST: ZERO, LAST: domain.i.extent - 1}
        start, stop = simplify(first // tile * tile, all_rows), simplify(last, all_rows)
        count = ceil_div(ceil_div(maximum(stop - start, 0), tile), part.extent) * tile
    own = start + part * count
    return (domain.j >= own) & (domain.j < own + count)


def split(region: ForwardRegion, parts: int, tile_keys: int) -> tuple[ForwardRegion, Stage]:
    """The region that leaves its parts in workspace, and the stage that finishes the work."""
    softmax, accumulation = region.softmax, region.accumulation
    part = runtime_axis("part", parts)
    domain = replace(region.domain, part=part)
    rows = domain.b.size, domain.h.size, domain.i.size, parts
    sums = {accumulation.result: scratch("partial_sums", FLOAT, (*rows, accumulation.feature.size))}
    keep = _own_keys(region, part, tile_keys)
    if softmax:
        sums |= {softmax.row_max: scratch("partial_maxima", FLOAT, (*rows, 1))}
        for row in (softmax.total, softmax.weight_max):
            if row in walk(accumulation.stores):
                sums[row] = scratch(f"partial_{row.name}", FLOAT, (*rows, 1))
        softmax = replace(softmax, score=where(keep, softmax.score, -INFINITY), domain=domain)
    else:
        accumulation = replace(accumulation, weight=where(keep, accumulation.weight, 0.0))

    # Each part makes a share of the checks, and its verdict reaches the results through its sums.
    stores, verdict, rest = scanned_in_parts(
        accumulation.stores, part, softmax.total if softmax else None
    )
    for held, buffer in sums.items():
        at = (
            domain.b,
            domain.h,
            domain.i,
            part,
            accumulation.feature if held is accumulation.result else ZERO,
        )
        factor = softmax.unit * verdict if softmax else verdict
        stores.append(
            store(buffer, at, held if softmax and held is softmax.row_max else held * factor)
        )
    first = ForwardRegion(
        domain, region.products, softmax, replace(accumulation, stores=tuple(stores))
    )
    return first, _combining(
        replace(region, accumulation=replace(accumulation, stores=rest)), parts, sums
    )


def _combining(region: ForwardRegion, parts: int, sums: dict[Slot, Buffer]) -> Stage:
    b, h, i, d = region.domain.b, region.domain.h, region.domain.i, region.accumulation.feature
    r = runtime_axis("r", parts)
    # The step fixes the order of the sum, so with parts of a given size it ignores the batch.
    is_fixed = region.accumulation.summation.part_size is not None
    is_few = (1 if is_fixed else b.size) * h.size * i.size <= _FEW_TO_COMBINE
    step, rows, width, warps = (16, 1, 32, 1) if is_few else (4, 4 if i.size <= 4 else 8, 128, 4)
    width = min(width, feature_block(d))
    guards = Guards({i: rows, r: step, d: width})
    grid = tile_grid(b.size, h.size, tile_count(i, rows), tile_count(d, width))
    loads = {held.name: load(buffer, (b, h, i, r, d)) for held, buffer in sums.items()}
    acc, row_max, total, weight_max = (loads.get(name, constant(0.0)) for name in _SUMS)
    units: dict[Value, Value] = {region.softmax.unit: ONE} if region.softmax else {}
    spec = CombineSpec(
        work=grid.hook,
        block_i=rows,
        block_j=width,
        parts=step,
        steps=at_launch("steps", tile_count(r, step)),
        part=Hook((acc, guards.within(row_max, [r], -INFINITY), total, weight_max)),
        finish=Hook(stores=[simplify(write, units) for write in region.accumulation.stores]),
    )
    return Stage("fwd_splitkv_combine", prepared(spec, guards), grid.programs, warps=warps)
