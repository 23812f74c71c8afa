"""The arithmetic of tiles, which both families and the generic kernels share."""

from sdpa_graph.nodes.elements import Axis

# With more queries than this, a head fills a tile by itself.
FEW_QUERIES = 64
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
