"""Tile sizes for the portable kernels: the first row of a table that fits in shared memory."""

from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.targets import Target

# Triton keeps some shared memory for itself, for reductions and changes of layout.
_USABLE_FRACTION = 0.8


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
_SMALLEST = Tiling(16, 16, 1, 4)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def tile_count(axis: Axis, block: int) -> int:
    return -(-axis.size // block)


def feature_block(axis: Axis) -> int:
    """Matrix instructions take 32 FP8 features at a time."""
    return max(32, power_of_two(axis.size))


def forward_tiling(target: Target, dtype: DataType, features: int) -> Tiling:
    def elements(t: Tiling) -> int:
        return (t.block_i + 2 * t.pipeline_depth * t.block_j) * features + t.block_i * t.block_j

    return _first_fit(target, dtype, features, {t: elements(t) for t in _FORWARD})


def backward_tiling(target: Target, dtype: DataType, features: int) -> Tiling:
    def elements(t: Tiling) -> int:
        rows = 3 * t.block_j + 2 * (t.pipeline_depth + 1) * t.block_i
        return rows * features + 2 * t.block_i * t.block_j

    return _first_fit(target, dtype, features, {t: elements(t) for t in _BACKWARD})


def _first_fit(target: Target, dtype: DataType, features: int, needs: dict[Tiling, int]) -> Tiling:
    # FP8 tiles count double: they are also held transposed, or widened where FP8 is emulated.
    budget = target.shared_memory * _USABLE_FRACTION / max(dtype.itemsize, 2)
    for tiling, elements in needs.items():
        if features <= tiling.max_features and elements <= budget:
            return tiling
    return list(needs)[-1] if dtype.itemsize == 1 else _SMALLEST
