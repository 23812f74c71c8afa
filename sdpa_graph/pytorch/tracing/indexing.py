"""Indexing of captured tensors, at once or a few axes at a time, and of short vectors."""

from typing import Any

import torch

from sdpa_graph.pytorch.symbolic import certainly
from sdpa_graph.pytorch.tracing.dtypes import FLOATS
from sdpa_graph.pytorch.tracing.errors import UntraceableError
from sdpa_graph.pytorch.tracing.shapes import Shape, axis_of
from sdpa_graph.pytorch.tracing.tape import Row, Tape, Value


def getitem(tape: Tape, input: Any, key: Any) -> Value | Row:
    """As in torch, a traced index gives a copy, and any other a view."""
    entries = list(key) if isinstance(key, tuple) else [key]
    if isinstance(input, torch.Tensor):
        return _of_row(tape, input, [None] * input.dim(), entries)
    if isinstance(input, Row) and not any(entry is None for entry in entries):
        result = _of_row(tape, input.tensor, list(input.indices), entries)
    else:
        result = _of_vector(tape, tape.value(input), entries)
    if not any(isinstance(entry, (Value, Row)) for entry in entries):
        tape.views.append((input, result))
    return result


def unsqueeze(tape: Tape, input: Any, dim: int) -> Value | Row:
    return getitem(tape, input, (slice(None),) * axis_of(dim, len(input.shape) + 1) + (None,))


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


def _of_row(
    tape: Tape, tensor: torch.Tensor, indices: list[Value | None], entries: list[Any]
) -> Value | Row:
    open_axes = [axis for axis, index in enumerate(indices) if index is None]
    for position, entry in enumerate(_spelled_out(entries, len(open_axes))):
        axis = open_axes[position]
        if isinstance(entry, slice):
            tensor = _sliced(tensor, axis, entry)
        else:
            indices[axis] = _index(tape, entry, tensor.shape[axis])
    given = [index for index in indices if index is not None]
    if len(given) == len(indices):
        return tape.read(tensor, given)
    if any(index.shape for index in given):
        return tape.value(Row(tape, tensor, _leading(tape, indices)))
    return tape.row(tensor, indices)


def _of_vector(tape: Tape, x: Value, entries: list[Any]) -> Value:
    entries = _spelled_out(entries, len(x.shape), sum(entry is None for entry in entries))
    parts: list[Any] = []
    for entry in entries:
        size = 1 if entry is None else x.shape[sum(part is not None for part in parts)]
        if isinstance(entry, slice):
            parts.append(_span(tape, entry, size))
        else:
            parts.append(None if entry is None else _index(tape, entry, size, constant=True))

    shape: Shape = ()
    indices: list[Value] = []
    spread = _leading(tape, [part if isinstance(part, Value) else None for part in parts])
    for part, index in list(zip(parts, spread, strict=True))[::-1]:
        if index is not None:
            indices.append(index)
            continue
        if part is not None:
            indices.append(tape.lanes(part, len(shape)))
        shape = (1 if part is None else len(part), *shape)
    return tape.nary("pick", [x, *indices[::-1]], x.dtype, tape.joint_shape(indices, shape))


def _leading(tape: Tape, indices: list[Value | None]) -> list[Value | None]:
    """An index that is a vector gives the first axes of the result, and each None one more."""
    count = sum(index is None for index in indices)
    spread: list[Any] = []
    for index in indices:
        if index is None or not index.shape or not count:
            spread.append(index)
        elif any(earlier is None for earlier in spread):
            raise UntraceableError("an index that is a vector must come before every slice")
        else:
            spread.append(_of_vector(tape, index, [Ellipsis, *[None] * count]))
    return spread


def _spelled_out(entries: list[Any], rank: int, new_axes: int = 0) -> list[Any]:
    """The entries, with whole slices in the place of `...`, or else at the end."""
    given = [entry for entry in entries if entry is not Ellipsis]
    missing = rank + new_axes - len(given)
    if missing < 0 or len(entries) > len(given) + 1:
        raise UntraceableError(f"there are {len(entries)} indices for a tensor with {rank} axes")
    for position, entry in enumerate(entries):
        if entry is Ellipsis:
            return given[:position] + [slice(None)] * missing + given[position:]
    return entries + [slice(None)] * missing


def _sliced(tensor: torch.Tensor, axis: int, part: slice) -> torch.Tensor:
    if part.start is None and part.stop is None and part.step is None:
        return tensor
    return tensor[(slice(None),) * axis + (part,)]


def _span(tape: Tape, part: slice, size: int) -> range:
    bounds = [x if x is None else tape.fixed(x) for x in (part.start, part.stop, part.step)]
    if bounds[2] is not None and bounds[2] < 1:
        raise UntraceableError(f"a slice's step is {bounds[2]}, but torch's must be positive")
    return range(size)[bounds[0] : bounds[1] : bounds[2]]


def _index(tape: Tape, entry: Any, size: int, constant: bool = False) -> Value:
    index = tape.value(entry, constant=constant)
    # Torch reads an index of bools or bytes as a mask.
    if index.dtype in FLOATS or index.dtype in ("bool", "uint8"):
        raise UntraceableError(f"an index is {index.dtype}; convert it with .int() or .long()")
    if isinstance(entry, int) and (certainly(entry < -size) or certainly(entry >= size)):
        raise UntraceableError(f"index {entry} is out of range for an axis of size {size}")
    return index
