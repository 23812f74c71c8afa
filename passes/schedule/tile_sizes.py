"""Tile sizes for the portable kernels: the first row of a table that fits in shared memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from sdpa_graph.nodes.elements import Axis, Load, Slot
from sdpa_graph.nodes.regions import BackwardRegion, Domain, Drain, ForwardRegion, Product
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Value, walk


@dataclass(frozen=True)
class Tiling:
    block_i: int
    block_j: int
    pipeline_depth: int
    warps: int
    # Wider heads would spill the accumulators out of the registers.
    max_features: int = 256


_FORWARD = (
    Tiling(128, 64, 3, 4, max_features=64),
    Tiling(128, 64, 3, 8, max_features=128),
    Tiling(128, 64, 2, 8, max_features=128),
    Tiling(64, 64, 2, 4),
    Tiling(64, 32, 2, 4),
    Tiling(32, 32, 1, 4),
)
_BACKWARD = (
    Tiling(64, 128, 2, 8, max_features=64),
    Tiling(32, 128, 2, 8, max_features=128),
    Tiling(32, 64, 2, 8),
    Tiling(32, 32, 1, 4),
)
# A head that is too wide for a tile is taken in slices, as wide as will fit.
_WIDTHS = (256, 128, 64, 32)
_MIN_ROWS = 16
# What four warps hold of a tile of whole rows.
_ROW_TILE_ELEMENTS = 2**14


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tile_count(axis: Axis, block: int) -> int:
    return -(-axis.size // block)


def feature_block(axis: Axis) -> int:
    """Matrix instructions take 32 FP8 features at a time."""
    return max(32, power_of_two(axis.size))


def whole_rows(d: Axis, most: int) -> int:
    """How many rows a pointwise kernel takes, if each must lie in one tile."""
    return min(most, _ROW_TILE_ELEMENTS // feature_block(d))


def forward_tiling(target: Target, region: ForwardRegion) -> Tiling:
    products = len(region.products)

    def rows(t: Tiling) -> int:
        return products * t.block_i + (products + 1) * t.pipeline_depth * t.block_j

    fitting = max(_MIN_ROWS, power_of_two(min(region.domain.i.size, _FORWARD[0].block_i)))
    table = [replace(t, block_i=fitting, warps=4) if fitting < t.block_i else t for t in _FORWARD]
    scores = [region.softmax.score] if region.softmax else []
    loads = _tile_loads(region.domain, [region.drain.weight, *scores])
    return _first_fit(target, table, rows, [*region.products, region.drain], loads)


def backward_tiling(target: Target, region: BackwardRegion) -> Tiling:
    def rows(t: Tiling) -> int:
        return 3 * t.block_j + 2 * (t.pipeline_depth + 1) * t.block_i

    drains = list(region.drains.values())
    loads = _tile_loads(region.domain, (drain.weight for drain in drains))
    return _first_fit(target, _BACKWARD, rows, [*region.products, *drains], loads)


def sweep_tiling(products: Sequence[Product]) -> Tiling:
    side = 64 if _element_bytes(products) == 2 else 32
    return Tiling(side, side, 1, 4, max_features=side)


def _element_bytes(matmuls: Iterable[Product | Drain]) -> int:
    """FP8 is also held transposed, or widened where it is emulated. fp32 is held as two TF32s."""
    operands = (each.rows if isinstance(each, Product) else each.operand for each in matmuls)
    return 8 if any(operand.dtype.itemsize == 4 for operand in operands) else 2


def _tile_loads(domain: Domain, roots: Iterable[Value]) -> list[Load]:
    """What the loop loads for each score, such as a bias."""
    return [x for x in walk(roots) if isinstance(x, Load) and {domain.i, domain.j} <= x.axes]


def _first_fit(
    target: Target,
    table: Sequence[Tiling],
    operand_rows: Callable[[Tiling], int],
    matmuls: Sequence[Product | Drain],
    loads: Sequence[Load],
) -> Tiling:
    loaded_bytes = sum(load.dtype.itemsize for load in loads)
    if any(isinstance(x, Slot) for x in walk(loads)):
        # Triton's pipeliner fails on a load whose address comes from the same step's product.
        table = [replace(t, pipeline_depth=1) for t in table]
    widest, itemsize = max(feature_block(each.feature) for each in matmuls), _element_bytes(matmuls)
    for limit in _WIDTHS:
        width = min(widest, limit)
        for t in table:
            score_bytes = 2 * itemsize + t.pipeline_depth * loaded_bytes
            needed = operand_rows(t) * width * itemsize + t.block_i * t.block_j * score_bytes
            if width <= t.max_features and needed <= target.shared_memory * target.tile_fraction:
                return replace(t, max_features=width)
    return replace(table[-1], max_features=_WIDTHS[-1])
