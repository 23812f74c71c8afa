"""Records a mod's steps, and decides which of its numbers are compiled in.

Dynamo inlines this module, so an int or a float here may be a symbol.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch

from sdpa_graph.pytorch.tracing.dtypes import CARRIERS, FLOATS, INTEGER_BITS, NAMES, PROMOTED
from sdpa_graph.pytorch.tracing.errors import UntraceableError

# What a value may depend on: q_idx or kv_idx, and anything that has a gradient.
POSITION, GRADIENT = 1, 2


class Value:
    """One number for each score. `name` is how the program spells it."""

    __slots__ = ("depends", "dtype", "name", "tape")

    def __init__(self, tape: Tape, name: str, dtype: str, depends: int = 0) -> None:
        self.tape = tape
        self.name = name
        self.dtype = dtype
        self.depends = depends


class Row:
    """A captured tensor with an index for some of its axes, and None for the open ones."""

    __slots__ = ("dtype", "indices", "tape", "tensor")

    def __init__(self, tape: Tape, tensor: torch.Tensor, indices: list[Value | None]) -> None:
        self.tape = tape
        self.tensor = tensor
        self.indices = indices
        self.dtype = dtype_name(tensor.dtype)

    @property
    def shape(self) -> list[int]:
        return [self.tensor.shape[axis] for axis, at in enumerate(self.indices) if at is None]


def dtype_name(dtype: Any) -> str:
    if dtype not in NAMES:
        raise UntraceableError(f"the dtype {dtype} cannot be traced")
    return NAMES[dtype]


class Recording:
    """What the mods of one call share."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lines: list[str] = []
        self.integers: list[int] = []
        self.tensors: list[torch.Tensor] = []
        self._originals: list[torch.Tensor] = []

    def capture(self, tensor: torch.Tensor) -> str:
        for position, known in enumerate(self._originals):
            if known is tensor:
                return f"t{position}"
        self._originals.append(tensor)
        if tensor.numel() == 0:
            raise UntraceableError(f"a captured tensor of shape {tuple(tensor.shape)} is empty")
        if tensor.dtype in CARRIERS:
            tensor = tensor.to(CARRIERS[tensor.dtype])
        self.tensors.append(tensor if tensor.device == self.device else self._moved(tensor))
        return f"t{len(self.tensors) - 1}"

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() > 0 or tensor.device.type != "cpu":
            raise UntraceableError(
                f"a captured tensor is on {tensor.device}, but query is on {self.device}"
            )
        if tensor.requires_grad or torch.compiler.is_compiling():
            return tensor.to(self.device)
        # A fill takes its number by value, so unlike a copy it does not wait for the device.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=self.device)


class Tape:
    """Writes one mod's part of a recording."""

    def __init__(self, recording: Recording, role: str) -> None:
        self.recording = recording
        self.lines = recording.lines
        self.is_mask = role == "mask_mod"
        self.has_gradients = not self.is_mask and torch.is_grad_enabled()
        self._hides_symbols = torch.compiler.is_dynamo_compiling()

    def step(self, text: str, dtype: str, depends: int) -> Value:
        if depends & GRADIENT:
            if dtype not in FLOATS:
                depends &= POSITION
            elif not torch.is_grad_enabled():
                raise UntraceableError(
                    "torch.no_grad and torch.autograd.Function cannot be traced around a value "
                    "that has a gradient, because a mod's backward is always derived from its ops"
                )
        self.lines.append(text)
        return Value(self, f"%{len(self.lines) - 1}", dtype, depends)

    def unary(self, op: str, x: Value, dtype: str) -> Value:
        return self.step(f"{op} {dtype} {x.name}", dtype, x.depends)

    def binary(self, op: str, x: Value, y: Value, dtype: str) -> Value:
        return self.step(f"{op} {dtype} {x.name} {y.name}", dtype, x.depends | y.depends)

    def compare(self, op: str, left: Any, right: Any) -> Value:
        x, y = self.value(left), self.value(right)
        text = f"{op} {PROMOTED[x.dtype][y.dtype]} {x.name} {y.name}"
        return self.step(text, "bool", x.depends | y.depends)

    def value(self, operand: Any, *, constant: bool = False) -> Value:
        """Any operand as a value. An int is passed at launch, unless it must be `constant`."""
        if isinstance(operand, Value) and operand.tape is self:
            return operand
        if isinstance(operand, bool):
            return Value(self, "1" if operand else "0", "bool")
        if isinstance(operand, (int, float)) and self._hides_symbols:
            return self._symbol(operand, constant)
        if isinstance(operand, int):
            is_compiled_in = constant or 0 <= operand <= 1 or not -(2**31) <= operand < 2**31
            return self._integer(int(operand), is_compiled_in)
        if isinstance(operand, float):
            return Value(self, repr(float(operand)), "float")
        if isinstance(operand, torch.Tensor):
            return self._only_element(Row(self, operand, [None] * operand.dim()))
        if isinstance(operand, (Value, Row)):
            if isinstance(operand, Row) and operand.tape is self:
                return self._only_element(operand)
            raise UntraceableError("it uses a traced value kept from another mod or call")
        if isinstance(operand, (torch.SymInt, torch.SymFloat)):
            return self._symbol(operand, constant)
        if isinstance(operand, numbers.Real):
            number = int(operand) if isinstance(operand, numbers.Integral) else float(operand)
            return self.value(number, constant=constant)
        if hasattr(operand, "__array__"):  # as NumPy's numbers are under Dynamo
            return self.value(torch.as_tensor(operand))
        raise UntraceableError(
            f"an operand must be a tensor or a number, not {type(operand).__name__}"
        )

    def fill(self, operand: Any, dtype: str) -> Value:
        value = self.value(operand)
        if dtype in INTEGER_BITS and value.name in ("inf", "-inf", "nan"):
            raise UntraceableError(f"{value.name} cannot be stored in {dtype}")
        return self.unary("cast", value, dtype)

    def _symbol(self, number: Any, constant: bool) -> Value:
        from sdpa_graph.pytorch.tracing import symbols

        if isinstance(number, (float, torch.SymFloat)):
            return Value(self, repr(float(symbols.fixed(number))), "float")
        return self._integer(*symbols.settled(number, constant))

    def _integer(self, number: int, is_compiled_in: bool) -> Value:
        if not is_compiled_in:
            integers = self.recording.integers
            integers.append(number)
            return Value(self, f"n{len(integers) - 1}", "int")
        if not -(2**63) <= number < 2**63:
            raise UntraceableError(f"{number} does not fit in int64; write it as a float")
        return Value(self, str(number), "int" if -(2**31) <= number < 2**31 else "int64")

    def read(self, tensor: torch.Tensor, indices: Sequence[Value]) -> Value:
        dtype = dtype_name(tensor.dtype)
        depends = GRADIENT if self.has_gradients and tensor.requires_grad else 0
        text = f"read {dtype} {self.recording.capture(tensor)}"
        for index in indices:
            text += f" {index.name}"
            depends |= index.depends
        return self.step(text, dtype, depends)

    def _only_element(self, row: Row) -> Value:
        if any(size != 1 for size in row.shape):
            raise UntraceableError(
                f"a captured tensor of shape {tuple(row.tensor.shape)} is used with shape "
                f"{tuple(row.shape)} left; a mod sees one score at a time, so index it down "
                "to one element, as in bias[h, q_idx, kv_idx]"
            )
        return self.read(row.tensor, [self.value(0) if at is None else at for at in row.indices])
