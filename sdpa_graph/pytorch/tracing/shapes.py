"""The shapes of traced values. Most have no axes, and the rest are short vectors."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from sdpa_graph.pytorch.tracing.errors import UntraceableError

Shape: TypeAlias = tuple[int, ...]

# Each element becomes instructions of its own, for each score.
MAX_ELEMENTS = 128


def check_short(shape: Shape, subject: str) -> None:
    if not 0 < math.prod(shape) <= MAX_ELEMENTS:
        raise UntraceableError(
            f"{subject}; a mod may hold 1 to {MAX_ELEMENTS} numbers for a score in one value, "
            "so index it further, as in bias[h, q_idx, kv_idx]"
        )


def broadcast(first: Shape, second: Shape) -> Shape:
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    shape = tuple([max(x, y) for x, y in zip(padded[0], padded[1], strict=True)])
    for axis, size in enumerate(shape):
        if padded[0][axis] not in (1, size) or padded[1][axis] not in (1, size):
            raise UntraceableError(f"the shapes {first} and {second} do not broadcast")
    return shape


def axis_of(dim: int, rank: int) -> int:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise UntraceableError(f"dim is {dim}, but the value has {rank} axes")
    return dim % rank


def axes_of(dim: int | Sequence[int] | None, rank: int) -> list[int]:
    """All of them, if none is named."""
    dims = [] if dim is None else list(dim) if isinstance(dim, (list, tuple)) else [dim]
    axes = [axis_of(each, rank) for each in dims]  # type: ignore[arg-type]
    return [axis for axis in range(rank) if axis in axes or not axes]
