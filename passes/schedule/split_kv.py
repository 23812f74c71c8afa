"""Splits a forward region's keys among several programs, and combines their sums afterwards."""

from dataclasses import replace

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Buffer, Slot, load, runtime_axis, scratch, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion, Softmax
from sdpa_graph.nodes.sizes import least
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
from sdpa_graph.passes.schedule.bounds import FIRST, LAST, loop_bounds
from sdpa_graph.passes.schedule.forward_loop import mask_conditions
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.tile_sizes import feature_block, tile_count
from sdpa_graph.passes.simplify.identities import simplify

# A part is a whole number of every kernel's tiles, so only the last one needs a mask.
_KEY_UNIT = 128
# Shorter parts would spend more on their starts and ends than they gain.
_MIN_KEYS = 512
# How many parts the combining kernel takes at a time. It fixes the order of their sum.
_PARTS_A_STEP = 16


def part_count(region: ForwardRegion, programs: int, capacity: int) -> int | None:
    """What was asked for, or else as many as fill a GPU that runs `capacity` programs at once."""
    summation, j = region.drain.summation, region.domain.j
    if summation.part_size is not None:
        return tile_count(j, summation.part_size)  # even 1, so that the length changes no bit
    parts = least(summation.parts or least(capacity // programs, j.size // _MIN_KEYS), j.size)
    return parts if parts > 1 else None


def _own_keys(region: ForwardRegion, part: Axis) -> Value:
    domain, size = region.domain, region.drain.summation.part_size
    start: Value = ZERO
    if size is not None:
        count: Value = Parameter("part_size", min(size, domain.j.size), INT32)
    else:
        # Parts share out the keys that some query of the sequence can see.
        keep = all_of(each for each in mask_conditions(region) if domain.h not in each.axes)
        first, _, _, last = loop_bounds(keep, domain.j, domain.i)
        all_rows: dict[Value, Value] = {FIRST: ZERO, LAST: domain.i.extent - 1}
        start, stop = simplify(first // _KEY_UNIT * _KEY_UNIT, all_rows), simplify(last, all_rows)
        count = ceil_div(ceil_div(maximum(stop - start, 0), _KEY_UNIT), part.extent) * _KEY_UNIT
    own = start + part * count
    return (domain.j >= own) & (domain.j < own + count)


def split(region: ForwardRegion, parts: int) -> tuple[ForwardRegion, Stage]:
    """The region that leaves its parts in workspace, and the stage that finishes the work."""
    softmax, drain = region.softmax, region.drain
    part = runtime_axis("part", parts)
    domain = replace(region.domain, part=part)
    rows = domain.b.size, domain.h.size, domain.i.size, parts
    sums = {drain.result: scratch("partial_sums", FLOAT, (*rows, drain.feature.size))}
    keep = _own_keys(region, part)
    if softmax:
        sums |= {softmax.peak: scratch("partial_peaks", FLOAT, (*rows, 1))}
        for row in (softmax.total, softmax.heaviest):
            if row in walk(drain.stores):
                sums[row] = scratch(f"partial_{row.name}", FLOAT, (*rows, 1))
        softmax = Softmax(where(keep, softmax.score, -INFINITY), domain)
    else:
        drain = replace(drain, weight=where(keep, drain.weight, 0.0))

    stores = []
    for held, buffer in sums.items():
        at = domain.b, domain.h, domain.i, part, drain.feature if held is drain.result else ZERO
        is_relative = softmax and held is not softmax.peak
        stores.append(store(buffer, at, held * softmax.unit if softmax and is_relative else held))
    first = ForwardRegion(domain, region.products, softmax, replace(drain, stores=tuple(stores)))
    return first, _combining(region, parts, sums)


def _combining(region: ForwardRegion, parts: int, sums: dict[Slot, Buffer]) -> Stage:
    b, h, i, d = region.domain.b, region.domain.h, region.domain.i, region.drain.feature
    r = runtime_axis("r", parts)
    hooks = Hooks({i: 1, r: _PARTS_A_STEP, d: feature_block(d)})
    loads = {held.name: load(buffer, (b, h, i, r, d)) for held, buffer in sums.items()}
    zero = constant(0.0)
    hooks.add("peaks", "b h i r", hooks.within(loads.get("peak", zero), [r], -INFINITY))
    hooks.add("sums", "b h i r d", tuple(loads.get(n, zero) for n in ("acc", "total", "heaviest")))
    units: dict[Value, Value] = {region.softmax.unit: ONE} if region.softmax else {}
    stores = [simplify(write, units) for write in region.drain.stores]
    hooks.add("finish", "b h i d acc peak total heaviest", stores=stores)
    return Stage(
        "fwd_splitkv_combine",
        Skeleton.COMBINE,
        b.size * h.size * i.size,
        hooks.finished(),
        {"parts": _PARTS_A_STEP, "width": feature_block(d)},
        {
            "heads": h.size,
            "row_tiles": i.size,
            "column_tiles": 1,
            "steps": tile_count(r, _PARTS_A_STEP),
        },
    )
