"""Tensors whose gaps and surroundings hold NaN, so that a stray read or write shows."""

import math
from dataclasses import dataclass

import torch

POISON = 0xFF  # a byte that makes NaN in every float type
GUARD_BYTES = 1024


@dataclass(frozen=True)
class Layout:
    """`order` lists axes from the outermost in. `row_gap` elements follow each innermost run."""

    order: tuple[int, ...] | None = None
    row_gap: int = 0
    # Copies of this tensor's size that are interleaved with it, as in a fused QKV projection.
    neighbours: int = 0
    is_aligned: bool = True
    outermost_stride: int | None = None
    expanded_axes: tuple[int, ...] = ()  # their stride is 0

    def strides(self, dim):
        order = self.order or range(len(dim))
        strides, step = [0] * len(dim), 1
        for depth, axis in enumerate(reversed(order)):
            strides[axis] = step
            step *= dim[axis]
            if depth == 0:
                step += self.row_gap
            if depth == 1:
                step *= 1 + self.neighbours
        if self.outermost_stride:
            strides[order[0]] = self.outermost_stride
        return tuple(0 if axis in self.expanded_axes else s for axis, s in enumerate(strides))


DENSE = Layout()
LAYOUTS = {
    "bhsd": DENSE,
    "bshd": Layout((0, 2, 1, 3)),
    "sbhd": Layout((2, 0, 1, 3)),
    "gapped": Layout(row_gap=16, neighbours=1),
    "packed": Layout((0, 2, 1, 3), neighbours=2),
    "odd": Layout(row_gap=3, is_aligned=False),
    "bhds": Layout((0, 1, 3, 2)),
    "far_rows": Layout((2, 0, 1, 3), outermost_stride=2**24),
    "one_batch": Layout(expanded_axes=(0,)),
    "one_head": Layout(expanded_axes=(1,)),
    "one_element": Layout(expanded_axes=(0, 1, 2, 3)),
}


class Guarded:
    """A strided `tensor` in the middle of poisoned memory."""

    def __init__(self, dim, strides, dtype, device, is_aligned=True):
        span = 1 + sum((size - 1) * step for size, step in zip(dim, strides, strict=True))
        start = GUARD_BYTES // dtype.itemsize + (not is_aligned)
        size = (start + (span if math.prod(dim) else 0)) * dtype.itemsize + GUARD_BYTES
        self._bytes = torch.full((size,), POISON, dtype=torch.uint8, device=device)
        self.tensor = self._bytes.view(dtype).as_strided(dim, strides, start)

    def poison(self):
        self._bytes.fill_(POISON)

    def fill(self, values):
        tensor = self.tensor
        distinct = tuple(slice(None if step else 1) for step in tensor.stride())
        values = torch.as_tensor(values, dtype=None if torch.is_tensor(values) else torch.float64)
        tensor[distinct].copy_(values.expand(tensor.shape)[distinct].to(tensor.dtype))

    def is_intact(self):
        """Whether every byte outside the tensor is still poison."""
        tensor, itemsize = self.tensor, self.tensor.itemsize
        outside = self._bytes.clone()
        strides = [step * itemsize for step in tensor.stride()]
        start = tensor.storage_offset() * itemsize
        outside.as_strided((*tensor.shape, itemsize), (*strides, 1), start).fill_(POISON)
        return bool((outside == POISON).all())
