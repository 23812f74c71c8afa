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


def _span(dim, strides):
    return (
        1 + sum((size - 1) * step for size, step in zip(dim, strides, strict=True))
        if math.prod(dim)
        else 0
    )


@dataclass(frozen=True)
class Sequences:
    """How a ragged tensor's sequences follow one another: `gap` elements apart, in either order."""

    lengths: tuple[int, ...]
    gap: int = 0
    is_reversed: bool = False

    def dims(self, dim):
        return [(dim[1], length, dim[3]) for length in self.lengths]

    def offsets(self, dim, strides):
        """Each start, and then the end."""
        starts, end, unit = {}, self.gap, math.gcd(16, dim[3])
        for b, own in list(enumerate(self.dims(dim)))[:: -1 if self.is_reversed else 1]:
            starts[b] = end
            end += -(-_span(own, strides[1:]) // unit) * unit + self.gap
        return [*(starts[b] for b in range(dim[0])), end]


class Guarded:
    """A strided `tensor` in the middle of poisoned memory."""

    def __init__(self, dim, strides, dtype, device, is_aligned=True):
        start = GUARD_BYTES // dtype.itemsize + (not is_aligned)
        size = (start + _span(dim, strides)) * dtype.itemsize + GUARD_BYTES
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
        outside, itemsize = self._bytes.clone(), self.tensor.itemsize
        for part in self._parts():
            strides = [step * itemsize for step in part.stride()]
            start = part.storage_offset() * itemsize
            outside.as_strided((*part.shape, itemsize), (*strides, 1), start).fill_(POISON)
        return bool((outside == POISON).all())

    def _parts(self):
        return [self.tensor]

    def read(self):
        return self.tensor.double()


class GuardedRagged(Guarded):
    """`tensor` is the flat buffer. Rows past a length do not exist, and read as zero."""

    def __init__(self, dim, strides, dtype, device, is_aligned, sequences):
        self._dim, self._strides, self._sequences = dim, strides, sequences
        *self._starts, end = sequences.offsets(dim, strides)
        super().__init__((max(end, 1),), (1,), dtype, device, is_aligned)

    def _parts(self):
        places = zip(self._sequences.dims(self._dim), self._starts, strict=True)
        first = self.tensor.storage_offset()
        return [self.tensor.as_strided(dim, self._strides[1:], first + at) for dim, at in places]

    def fill(self, values):
        dense = torch.as_tensor(values).expand(self._dim)
        for part, sequence in zip(self._parts(), dense, strict=True):
            part.copy_(sequence[:, : part.shape[1]].to(part.dtype))

    def read(self):
        dense = self.tensor.new_zeros(self._dim, dtype=torch.float64)
        for part, sequence in zip(self._parts(), dense, strict=True):
            sequence[:, : part.shape[1]] = part.double()
        return dense
