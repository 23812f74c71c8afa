"""Where the Hopper backward kernels carry long FP8 sums of dK and dV."""

from dataclasses import replace

from sdpa_graph.nodes.dtypes import FP8, INT32, DataType
from sdpa_graph.nodes.elements import Axis, Slot, load, scratch, store
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion
from sdpa_graph.nodes.specs.feeds import SharedBlocks, shared_bytes
from sdpa_graph.nodes.specs.hopper import Carry, KeyGradient, KeyTileSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Parameter
from sdpa_graph.passes.schedule.feeds.rows import SWIZZLE_BYTES
from sdpa_graph.passes.schedule.hopper.limits import WARPGROUP_ROWS, parts_of, usable_memory

# So many tiles of queries lose about 2% of a sum whose terms all have one sign.
_STEPS = 32
_CARRIED = DataType.BFLOAT16


def with_carries(
    spec: KeyTileSpec, region: BackwardRegion, programs: int, keys: int, target: Target
) -> KeyTileSpec:
    """In shared memory as far as that has room. Each of so many programs has so many `keys`."""
    import os
    if os.environ.get("X_CARRY") == "0":
        return spec
    for name, gradient in (("dv", region.dv), ("dk", region.dk)):
        if gradient and gradient.weight_type in FP8:
            own: KeyGradient = getattr(spec, name)
            for carry in (_in_shared_memory(gradient, keys), _in_workspace(name, gradient, programs, keys)):
                spec = replace(spec, **{name: replace(own, carry=carry)})
                if shared_bytes(spec) <= usable_memory(target) and os.environ.get("X_CARRY") != "g":
                    break
    return spec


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
