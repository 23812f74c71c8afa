"""Keeps what a launch writes apart from all else that it is given. Layouts may interleave."""

from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from types import SimpleNamespace
from typing import TypeAlias

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.tensor import Shape, Tensor, span

# Deciding whether two layouts meet is NP-hard. Those that anyone writes take a few steps.
_MAX_SEARCH_STEPS = 2**22


class Footprint:
    """The bytes that a tensor covers, wherever it starts."""

    def __init__(self, tensor: Tensor, position: int, label: str, role: str | None) -> None:
        """`role` says why it is written, if it is."""
        self.tensor, self.position, self.label, self.role = tensor, position, label, role
        self.dim, self.stride = _pattern(tensor)
        self.bytes = span(self.dim, self.stride) * tensor.data_type.itemsize
        self.is_ragged = tensor.is_ragged


Placed: TypeAlias = tuple[int, Footprint]  # at an address


@lru_cache
def workspace_footprint(size: int) -> Footprint:
    memory = Tensor(dim=(size,), stride=(1,), data_type=DataType.UINT8)
    return Footprint(memory, -1, "the workspace", "scratch memory")


def ragged_limits(buffers: Iterable[Placed]) -> dict[int, int]:
    """Raises if something that is written overlaps anything else.

    How far a ragged tensor reaches depends on its offsets. So this returns, by position, the bytes
    up to the first buffer that each one would run into.
    """
    limits, in_order = {}, sorted(buffers, key=itemgetter(0))
    for rank, (start, low) in enumerate(in_order, 1):
        for address, high in in_order[rank:]:
            is_inside = address - start < low.bytes
            if not (is_inside or low.is_ragged):
                break
            if not (low.role or high.role):
                continue
            if is_inside and not _collide((start, low), (address, high)):
                continue
            if low.is_ragged and address > start:
                limits[low.position] = address - start
                break
            if not _have_own_offsets(low.tensor, high.tensor):
                raise ValueError(_overlap(low, high, address - start))
    return limits


def _have_own_offsets(first: Tensor, second: Tensor) -> bool:
    return first.is_ragged and second.is_ragged and first.ragged_offset != second.ragged_offset


def _pattern(tensor: Tensor) -> tuple[Shape, Shape]:
    """Of a ragged tensor, only the pattern counts, which takes two tokens to show."""
    dim, stride = tensor.dim, tuple(map(abs, tensor.stride))
    if not tensor.is_ragged:
        return dim, stride
    dim = tuple(max(size, 2) if axis == 2 else size for axis, size in enumerate(dim))
    has_batch_stride = stride[0] >= span(dim[1:], stride[1:])
    return (dim, stride) if has_batch_stride else (dim[1:], stride[1:])


def _collide(first: Placed, second: Placed) -> bool:
    import numpy as np

    one, other = np.asarray(_described(*first)), np.asarray(_described(*second))
    try:
        return np.shares_memory(one, other, _MAX_SEARCH_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _described(address: int, footprint: Footprint) -> SimpleNamespace:
    """As numpy wants it, which then works on the numbers and reads no memory."""
    itemsize = footprint.tensor.data_type.itemsize
    interface = {
        "version": 3,
        "data": (address, True),
        "typestr": f"|V{itemsize}",
        "shape": footprint.dim,
        "strides": tuple(step * itemsize for step in footprint.stride),
    }
    return SimpleNamespace(__array_interface__=interface)


def _overlap(low: Footprint, high: Footprint, distance: int) -> str:
    written, other, side = (high, low, "before") if high.role else (low, high, "after")
    place = f"starts {distance} bytes {side} it" if distance else "is bound to the same address"
    return (
        f"{written.label} is {written.role}, and would overwrite {other.label}, which {place}: "
        "buffers may interleave, but what is written must not overlap anything"
    )
