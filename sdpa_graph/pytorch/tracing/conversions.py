"""Casts, copies and the constants that take their type from a traced value."""

from collections.abc import Callable
from typing import Any

import torch

from sdpa_graph.pytorch.tracing.dtypes import NARROW_FLOATS, TORCH_DTYPES
from sdpa_graph.pytorch.tracing.errors import UntraceableError
from sdpa_graph.pytorch.tracing.tape import GRADIENT, Row, Tape, Value, dtype_name

_PYTHON_TYPES = {bool: "bool", int: "int64", float: "float64"}


def cast(tape: Tape, input: Any, dtype: str) -> Any:
    """As in torch, a value that has the type already is returned itself, and not a copy."""
    if isinstance(input, torch.Tensor):  # as in table.type_as(score)
        return input.to(TORCH_DTYPES[dtype])
    if input.dtype != dtype:
        return _copy(tape, input, dtype)
    if isinstance(input, Value) and dtype in NARROW_FLOATS:  # whose arithmetic was not rounded
        input.name = _copy(tape, input, dtype).name
    return input


def _copy(tape: Tape, input: Any, dtype: str) -> Any:
    if isinstance(input, Row):
        return tape.row(input.tensor.to(TORCH_DTYPES[dtype]), input.indices)
    value = tape.unary("cast", tape.value(input), dtype)
    if dtype == "float64" and input.dtype == "int64":
        tape.doubles[value.name] = tape.value(input)
    return value


def clone(tape: Tape, input: Any) -> Any:
    if isinstance(input, Row):
        return tape.row(input.tensor, input.indices)
    return tape.unary("copy", tape.value(input), input.dtype)


def cast_to(dtype: str) -> Callable[[Tape, Any], Any]:
    def record(tape: Tape, input: Any) -> Any:
        return cast(tape, input, dtype)

    return record


def to(
    tape: Tape,
    input: Any,
    *targets: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Any:
    """A traced value has no memory, so `non_blocking` holds whichever it is."""
    flags = [target for target in targets if isinstance(target, bool)]
    for target in targets:
        if isinstance(target, torch.device | str):
            device = target
        elif not isinstance(target, bool):
            dtype = target
    _check_device(tape, device)
    result = input if dtype is None else cast(tape, input, _named(dtype))
    if not (copy or any(flags[1:])):
        return result
    return result.clone() if isinstance(result, torch.Tensor) else clone(tape, result)


def type_as(tape: Tape, input: Any, other: Any) -> Any:
    return cast(tape, input, _named(other))


def same(tape: Tape, input: Any) -> Any:
    return input


def detach(tape: Tape, input: Any) -> Any:
    if isinstance(input, Row):
        view = tape.row(input.tensor.detach(), input.indices)
        tape.views.append((input, view))
        return view
    if input.depends & GRADIENT:
        raise UntraceableError(
            "detach cannot be traced on a value that has a gradient; "
            "detach a captured tensor before it is indexed"
        )
    return input


def full_like(
    tape: Tape, input: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Value:
    _check_device(tape, device)
    shape = tuple([tape.fixed(size) for size in input.shape])
    return tape.fill(fill_value, _named(input if dtype is None else dtype), shape)


def new_full(
    tape: Tape, input: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Value:
    if any(length != 1 for length in ([size] if isinstance(size, int) else size)):
        raise UntraceableError(f"a mod sees one score at a time, so a size must be (), not {size}")
    _check_device(tape, device)
    return tape.fill(fill_value, _named(input if dtype is None else dtype))


def new_tensor(tape: Tape, input: Any, data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    if not isinstance(data, list | tuple):
        return new_full(tape, input, (), data, dtype=dtype, device=device)
    _check_device(tape, device)
    name = _named(input if dtype is None else dtype)
    return torch.tensor(data, dtype=TORCH_DTYPES[name], device=tape.state.device)


def filled_like(number: int) -> Callable[..., Value]:
    def record(tape: Tape, input: Any, *, dtype: Any = None, device: Any = None) -> Value:
        return full_like(tape, input, number, dtype=dtype, device=device)

    return record


def new_filled(number: int) -> Callable[..., Value]:
    def record(
        tape: Tape, input: Any, size: Any, *, dtype: Any = None, device: Any = None
    ) -> Value:
        return new_full(tape, input, size, number, dtype=dtype, device=device)

    return record


def _named(model: Any) -> str:
    """The name of a dtype, or of the dtype that `model` has."""
    if isinstance(model, Value | Row):
        return model.dtype
    if isinstance(model, type) and model in _PYTHON_TYPES:
        return _PYTHON_TYPES[model]
    return dtype_name(model.dtype if isinstance(model, torch.Tensor) else model)


def _check_device(tape: Tape, device: Any) -> None:
    own = tape.state.device
    if device is not None and torch.device(device).type != own.type:
        raise UntraceableError(f"a traced value cannot move from {own} to {device}")
