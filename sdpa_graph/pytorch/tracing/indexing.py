"""Indexing of captured tensors by traced values, at once or a few axes at a time."""

from typing import Any

import torch

from sdpa_graph.pytorch.tracing.dtypes import FLOATS
from sdpa_graph.pytorch.tracing.errors import UntraceableError
from sdpa_graph.pytorch.tracing.tape import Row, Tape, Value


def getitem(tape: Tape, input: Any, key: Any) -> Value | Row:
    entries = list(key) if isinstance(key, tuple) else [key]
    if isinstance(input, Value):
        _spelled_out(entries, 0)
        return input
    if isinstance(input, Row):
        tensor, indices = input.tensor, list(input.indices)
    else:
        tensor, indices = input, [None] * input.dim()

    open_axes = [axis for axis, index in enumerate(indices) if index is None]
    for position, entry in enumerate(_spelled_out(entries, len(open_axes))):
        axis = open_axes[position]
        if isinstance(entry, slice):
            tensor = _sliced(tensor, axis, entry)
        else:
            indices[axis] = _index(tape, entry, tensor.shape[axis])
    given = [index for index in indices if index is not None]
    return tape.read(tensor, given) if len(given) == len(indices) else Row(tape, tensor, indices)


def embedding(
    tape: Tape,
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value | Row:
    if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
        raise UntraceableError(
            "embedding cannot be traced with padding_idx, max_norm, scale_grad_by_freq or sparse"
        )
    return getitem(tape, weight, input)


def _spelled_out(entries: list[Any], rank: int) -> list[Any]:
    """The entries, with whole slices in the place of `...`."""
    given = [entry for entry in entries if entry is not Ellipsis]
    if len(given) > rank or len(entries) > len(given) + 1:
        raise UntraceableError(f"there are {len(entries)} indices for a tensor with {rank} axes")
    for position, entry in enumerate(entries):
        if entry is Ellipsis:
            return given[:position] + [slice(None)] * (rank - len(given)) + given[position:]
    return entries


def _sliced(tensor: torch.Tensor, axis: int, part: slice) -> torch.Tensor:
    if part.start is None and part.stop is None and part.step is None:
        return tensor
    return tensor[(slice(None),) * axis + (part,)]


def _index(tape: Tape, entry: Any, size: int) -> Value:
    index = tape.value(entry)
    # Torch reads an index of bools or bytes as a mask.
    if index.dtype in FLOATS or index.dtype in ("bool", "uint8"):
        raise UntraceableError(f"an index is {index.dtype}; convert it with .int() or .long()")
    if isinstance(entry, int) and not -size <= entry < size:
        raise UntraceableError(f"index {entry} is out of range for an axis of size {size}")
    return index
