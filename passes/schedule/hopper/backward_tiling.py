"""Fits a backward region into a Hopper processor's registers and shared memory."""

from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FP8, DataType
from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.plan import Setting
from sdpa_graph.nodes.regions import BackwardRegion
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.hopper.limits import (
    WARPGROUP_ROWS,
    Room,
    is_heavy,
    padded_size,
    register_settings,
    usable_memory,
)
from sdpa_graph.passes.schedule.loops.backward import BackwardLoop


@dataclass(frozen=True)
class BackwardTiling:
    """`bias` is None if hooks must load it themselves."""

    bias: Load | None
    outbox_bytes: int
    settings: dict[str, Setting]


def fit_backward(
    region: BackwardRegion,
    target: Target,
    loop: BackwardLoop,
    sum_type: DataType,
    bias: Load | None,
) -> BackwardTiling:
    """Memory that is left goes to the next K, then to the next V, and then to more queries."""
    keys, dtype = loop.places.tiles.own, region.products[0].rows.dtype
    d, d_v = (padded_size(product.feature) for product in region.products)
    is_fp8, row_bytes = dtype in FP8, (d + d_v) * dtype.itemsize
    slot = WARPGROUP_ROWS * (row_bytes * (2 if is_fp8 else 1) + 4 * loop.vector_count)
    memory = usable_memory(target) - keys * row_bytes
    if keys == WARPGROUP_ROWS:  # each slot also has a tile of S, and results leave through K and V
        slot += WARPGROUP_ROWS * keys * 4
        outbox_bytes = min(d, d_v) * dtype.itemsize
    else:
        outbox_bytes = d // 2 * sum_type.itemsize
        memory -= keys * outbox_bytes
    if region.dq:  # two tiles of dS, and K transposed
        memory -= keys * (2 * WARPGROUP_ROWS * dtype.itemsize + d * is_fp8)
    bias_bytes = 0 if bias is None else WARPGROUP_ROWS * keys * bias.dtype.itemsize
    if memory < 2 * (slot + bias_bytes):
        bias, bias_bytes = None, 0

    room = Room(memory - 2 * (slot + bias_bytes))
    k_depth = 1 + room.takes(keys * d * dtype.itemsize)
    v_depth = 1 + room.takes(keys * (d_v * dtype.itemsize + d * (is_fp8 and region.dq is not None)))
    depth = 4 if room.takes(2 * (slot + bias_bytes)) else 2 + room.takes(slot + bias_bytes)
    has_heavy_hooks = is_heavy(loop.interior, region.domain, bias)
    settings: dict[str, Setting] = {
        "keys": keys,
        "depth": depth,
        "k_depth": k_depth,
        "v_depth": v_depth,
        "row_vectors": loop.vector_count,
        "outbox_bytes": outbox_bytes,
        "is_fp8": is_fp8,
        "has_dq": region.dq is not None,
        "has_amax": region.amax is not None,
        "has_lower_edge": loop.places.has_lower_edge,
        "has_bias": bias is not None,
        # Small heads leave registers free, and K and V there spare shared memory's bandwidth.
        "holds_keys": max(d, d_v) == 64 and not has_heavy_hooks,
        "early_dv": is_fp8 and not has_heavy_hooks,
        "has_heavy_hooks": has_heavy_hooks,
    }
    return BackwardTiling(bias, outbox_bytes, settings | register_settings(2))
