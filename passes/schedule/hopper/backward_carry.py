"""Where the Hopper backward kernels carry long FP8 sums of dK and dV."""

from dataclasses import replace

from sdpa_graph.nodes.dtypes import FP8, INT32, DataType
from sdpa_graph.nodes.elements import Axis, Slot, load, scratch, store
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion
from sdpa_graph.nodes.specs.feeds import SharedBlocks
from sdpa_graph.nodes.specs.hopper import Carry, KeyTileSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Parameter
from sdpa_graph.passes.schedule.feeds.rows import SWIZZLE_BYTES
from sdpa_graph.passes.schedule.hopper.limits import WARPGROUP_ROWS, grown, parts_of
from sdpa_graph.passes.schedule.tile_sizes import tile_count

# So many tiles of queries lose about 2% of a sum whose terms all have one sign.
_STEPS = 32
_CARRIED = DataType.BFLOAT16


def with_carries(
    spec: KeyTileSpec, region: BackwardRegion, programs: int, keys: int, target: Target
) -> KeyTileSpec:
    """In shared memory as far as that has room. Each of so many programs has so many `keys`."""
    assert region.dv
    assert region.dk
    steps = tile_count(region.domain.i, WARPGROUP_ROWS) * region.group
    if region.dv.weight_type not in FP8 or steps <= _STEPS:
        return spec
    spec = replace(
        spec,
        dv=replace(spec.dv, carry=_in_workspace("dv", region.dv, programs, keys)),
        dk=replace(spec.dk, carry=_in_workspace("dk", region.dk, programs, keys)),
    )
    dv, dk = (_in_shared_memory(gradient, keys) for gradient in (region.dv, region.dk))
    return grown(
        spec,
        target,
        lambda x: replace(x, dv=replace(x.dv, carry=dv)),
        lambda x: replace(x, dk=replace(x.dk, carry=dk)),
    )


def _in_shared_memory(gradient: Accumulation, keys: int) -> Carry:
    parts, width = parts_of(gradient.feature)
    shape = keys // WARPGROUP_ROWS * parts, WARPGROUP_ROWS, width
    memory = SharedBlocks(dtype=_CARRIED, shape=shape, swizzle_bytes=SWIZZLE_BYTES)
    return Carry(steps=_STEPS, rows=keys, memory=memory)


def _in_workspace(name: str, gradient: Accumulation, programs: int, keys: int) -> Carry:
    j, d = Axis("j", Parameter("carried_rows", programs * keys, INT32)), gradient.feature
    sums = scratch(f"{name}_sums", _CARRIED, (j.size, d.size))
    write = store(sums, (j, d), Slot("acc", _CARRIED, (j, d)))
    return Carry(steps=_STEPS, rows=keys, read=Hook(load(sums, (j, d))), write=Hook(stores=[write]))
