"""Tensors as a graph declares them, and facts about shapes and strided layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from sdpa_graph.nodes.dtypes import FP4, DataType
from sdpa_graph.nodes.enums import ScalarType, TensorReordering
from sdpa_graph.nodes.sizes import gcd

Shape = tuple[int, ...]

# The widest access that a thread makes, and so the most alignment that is of use.
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Tensor:
    """Empty `dim` and `stride`, and NOT_SET, are left for `infer` to fill in."""

    name: str = ""
    dim: Shape = ()
    stride: Shape = ()
    data_type: DataType = DataType.NOT_SET
    uid: int | None = None
    is_virtual: bool = False
    is_pass_by_value: bool = False
    alignment: int = 16
    # An embedded scalar, which needs no buffer.
    value: int | float | None = None
    scalar_type: ScalarType = ScalarType.COMPILE_TIME_CONST
    # The position of a tensor whose entry b, times the multiplier, replaces b * stride[0].
    ragged_offset: int | None = None
    ragged_offset_multiplier: int = 1
    reordering_type: TensorReordering = TensorReordering.NONE
    source: str = ""

    @property
    def needs_buffer(self) -> bool:
        return not self.is_virtual and self.value is None

    @property
    def is_ragged(self) -> bool:
        return self.ragged_offset is not None

    @property
    def is_reordered(self) -> bool:
        return self.reordering_type is not TensorReordering.NONE

    @property
    def paired_axis(self) -> int | None:
        """Along which two FP4 elements share each byte, if the layout puts every one in a pair."""
        layout = enumerate(zip(self.dim, self.stride, strict=False))
        match [(axis, size, step) for axis, (size, step) in layout if size > 1 and step % 2]:
            case [(axis, size, 1)] if size % 2 == 0:
                return axis
        return None

    @property
    def in_bytes(self) -> "Tensor":
        """An FP4 tensor as UINT8, with a pair for each element. Any other stays as it is."""
        if self.data_type is not FP4:
            return self
        dim, stride = self.dim, self.stride
        if (axis := self.paired_axis) is not None:
            dim = tuple(size // 2 if n == axis else size for n, size in enumerate(dim))
            stride = tuple(step if n == axis else step // 2 for n, step in enumerate(stride))
        return replace(self, dim=dim, stride=stride, data_type=DataType.UINT8)

    @property
    def stored(self) -> "Tensor":
        """As primitives see it: FP4 and FP8_E8M0 are bytes, and a reordered tensor is flat."""
        tensor = self.in_bytes
        if self.data_type is DataType.FP8_E8M0:
            tensor = replace(tensor, data_type=DataType.UINT8)
        if self.is_reordered:
            tensor = replace(tensor, dim=(math.prod(self.dim),), stride=(1,))
        return tensor

    @property
    def span_bytes(self) -> int:
        """Of a ragged tensor, those of its longest possible sequence."""
        first, memory = int(self.is_ragged), self.in_bytes
        return span(memory.dim[first:], memory.stride[first:]) * self.data_type.itemsize

    @property
    def offset_unit(self) -> int:
        """What ragged offsets are multiples of: a sequence is as well aligned as its rows are."""
        if self.stride[-1] != 1:
            return 1
        lanes = min(self.alignment, VECTOR_BYTES) // self.data_type.itemsize
        steps = (
            step for size, step in zip(self.dim[1:-1], self.stride[1:-1], strict=True) if size > 1
        )
        return int(gcd(lanes, self.dim[-1], *steps))


def broadcast_together(*shapes: Shape) -> bool:
    aligned = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return all(len(set(sizes) - {1}) <= 1 for sizes in aligned)


def broadcasts_to(shape: Sequence[int], to: Sequence[int]) -> bool:
    aligned = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size == 1 or size == whole for size, whole in aligned)


def matches_dim(shape: Shape, dim: Shape) -> bool:
    """A scalar or a vector may leave out the axes of size 1: lengths are (b,) or (b, 1, 1, 1)."""
    if len(shape) > 1:
        return shape == dim
    return [size for size in shape if size != 1] == [size for size in dim if size != 1]


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def packed(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides that leave no gap, with the axes in `order` from the outermost in."""
    strides = row_major(tuple(shape[axis] for axis in order))
    return tuple(strides[order.index(axis)] for axis in range(len(shape)))


def span(shape: Shape, strides: Shape) -> int:
    """Elements from the first to the last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def memory_order(strides: Shape) -> tuple[int, ...]:
    """Axes from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def memory_walk(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    """(size, stride) from the outermost axis in, with neighbours merged where no gap parts them.

    Two layouts with equal walks cover the same addresses.
    """
    walk: list[tuple[int, int]] = []
    for axis in memory_order(strides):
        size, stride = shape[axis], strides[axis]
        if size == 1:
            continue
        if walk and walk[-1][1] == size * stride:
            size *= walk.pop()[0]
        walk.append((size, stride))
    return walk


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """False if each axis steps over everything inside it, so no two elements share an address."""
    reach = 0
    for size, stride in reversed(memory_walk(shape, strides)):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False
