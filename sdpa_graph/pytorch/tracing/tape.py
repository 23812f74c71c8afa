"""Records a mod's steps, and decides which of its numbers are compiled in.

Dynamo inlines this module, so an int or a float here may be a symbol.
"""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from sdpa_graph.pytorch.tracing.dtypes import FLOATS, INTEGER_BITS, NAMES, PROMOTED, kind, wrapped
from sdpa_graph.pytorch.tracing.errors import (
    NO_NUMBER,
    NO_OWN_BACKWARD,
    Place,
    UntraceableError,
    user_place,
)
from sdpa_graph.pytorch.tracing.own_backward import OwnBackward
from sdpa_graph.pytorch.tracing.shapes import Shape, broadcast, check_short
from sdpa_graph.pytorch.tracing.state import TraceState

# What a value may depend on: q_idx or kv_idx, and anything that has a gradient.
POSITION, GRADIENT = 1, 2
# A kernel has room for only so many arguments, so any later ints are compiled in.
_MAX_INTEGERS = 256


class Value:
    """One number for each score, or a few of `shape`. `name` is how the program spells it."""

    __slots__ = ("depends", "dtype", "name", "shape", "tape")

    def __init__(
        self, tape: Tape, name: str, dtype: str, depends: int = 0, shape: Shape = ()
    ) -> None:
        self.tape = tape
        self.name = name
        self.dtype = dtype
        self.depends = depends
        self.shape = shape

    def overflows(self, dtype: str) -> bool:
        """Whether it is a Python int that is compiled in, and that `dtype` cannot hold."""
        is_known = self.dtype == "int" and self.name[0] != "n" and dtype in INTEGER_BITS
        return is_known and wrapped(int(self.name), dtype) != int(self.name)


class Row:
    """A captured tensor with an index for some of its axes, and None for the open ones."""

    __slots__ = ("depends", "dtype", "indices", "tape", "tensor")

    def __init__(self, tape: Tape, tensor: torch.Tensor, indices: list[Value | None]) -> None:
        self.tape = tape
        self.tensor = tensor
        self.indices = indices
        self.dtype = dtype_name(tensor.dtype)
        self.depends = GRADIENT if tape.has_gradients and tensor.requires_grad else 0

    @property
    def shape(self) -> list[int]:
        return [self.tensor.shape[axis] for axis, at in enumerate(self.indices) if at is None]


def dtype_name(dtype: Any) -> str:
    if dtype not in NAMES:
        raise UntraceableError(f"the dtype {dtype} cannot be traced")
    return NAMES[dtype]


def _beside_a_vector(x: Value, y: Value, dtype: str) -> str:
    """In torch a value with no axes gives way, as a number does, to a vector of its own kind."""
    if (len(x.shape) == 0) == (len(y.shape) == 0) or dtype != PROMOTED[x.dtype][y.dtype]:
        return dtype
    vector = x if x.shape else y
    return vector.dtype if kind(vector.dtype) == kind(dtype) else dtype


class Tape:
    """Writes one mod's part of a trace."""

    def __init__(self, state: TraceState, role: str) -> None:
        self.state = state
        self.lines = state.lines
        self.is_mask = role == "mask_mod"
        self.has_gradients = not self.is_mask and state.has_gradients
        # Each (source, view) that would share their memory in torch.
        self.views: list[tuple[Value | Row, Value | Row]] = []
        # By a vector's name: the captured tensor that gave it axes, and where.
        self.openings: dict[str, tuple[str, Place | None]] = {}
        # By the name of a float64: its rest, or the integer or the element that it is rounded from.
        self.doubles: dict[str, Value | Row] = {}
        self.own_backward = OwnBackward()
        self._is_in_dynamo = torch.compiler.is_dynamo_compiling()

    def step(self, text: str, dtype: str, depends: int, shape: Shape = ()) -> Value:
        if depends & GRADIENT:
            if dtype not in FLOATS:
                depends &= POSITION
            elif not torch.is_grad_enabled():
                raise UntraceableError(NO_OWN_BACKWARD)
        name = f"%{len(self.lines)}"
        if shape:
            check_short(shape, f"{text.split()[0]} gives shape {shape}")
            for operand in text.split():
                if operand in self.openings:
                    self.openings[name] = self.openings[operand]
            text += f" [{','.join([str(size) for size in shape])}]"
        self.lines.append(text)
        return Value(self, name, dtype, depends, shape)

    def unary(self, op: str, x: Value, dtype: str) -> Value:
        return self.step(f"{op} {dtype} {x.name}", dtype, x.depends, x.shape)

    def binary(self, op: str, x: Value, y: Value, dtype: str) -> Value:
        shape = x.shape or y.shape
        if shape:
            shape, dtype = broadcast(x.shape, y.shape), _beside_a_vector(x, y, dtype)
        return self.step(f"{op} {dtype} {x.name} {y.name}", dtype, x.depends | y.depends, shape)

    def nary(self, op: str, operands: Sequence[Value], dtype: str, shape: Shape) -> Value:
        text, depends = f"{op} {dtype}", 0
        for operand in operands:
            text += f" {operand.name}"
            depends |= operand.depends
        return self.step(text, dtype, depends, shape)

    def joint_shape(self, operands: Sequence[Value], shape: Shape = ()) -> Shape:
        for operand in operands:
            if operand.shape:
                shape = broadcast(shape, operand.shape)
        return shape

    def compare(self, op: str, left: Any, right: Any) -> Value:
        x, y = self.value(left), self.value(right)
        dtype, shape = PROMOTED[x.dtype][y.dtype], x.shape or y.shape
        if shape:
            shape, dtype = broadcast(x.shape, y.shape), _beside_a_vector(x, y, dtype)
        if len(y.name) > 9 and not self._is_in_dynamo and y.overflows(dtype):
            warnings.warn(
                f"a mod compares {dtype} with {y.name}, which wraps to "
                f"{wrapped(int(y.name), dtype)}, as in torch: convert the other side with .long()",
                stacklevel=4,
            )
        return self.step(f"{op} {dtype} {x.name} {y.name}", "bool", x.depends | y.depends, shape)

    def lanes(self, span: range, later_axes: int) -> Value:
        shape = (len(span),) + (1,) * later_axes
        return self.step(f"lanes int32 {span.start} {span.step}", "int32", 0, shape)

    def value(self, operand: Any, *, constant: bool = False) -> Value:
        """Any operand as a value. An int is passed at launch, unless it must be `constant`."""
        if isinstance(operand, Value) and operand.tape is self:
            return operand
        if isinstance(operand, bool):
            return Value(self, "1" if operand else "0", "bool")
        if isinstance(operand, (int, float)) and self._is_in_dynamo:
            return self._symbol(operand, constant)
        if isinstance(operand, int):
            is_compiled_in = constant or 0 <= operand <= 1 or not -(2**31) <= operand < 2**31
            return self._integer(int(operand), is_compiled_in)
        if isinstance(operand, float):
            return Value(self, repr(float(operand)), "float")
        if isinstance(operand, torch.Tensor):
            rank = operand.dim()
            return (
                self._opened(Row(self, operand, [None] * rank)) if rank else self.read(operand, ())
            )
        if isinstance(operand, (Value, Row)):
            if isinstance(operand, Row) and operand.tape is self:
                return self._opened(operand)
            raise UntraceableError(
                "it uses a traced value kept from another mod or call, or one that was changed in "
                "place by way of a view; write x = x + y for x += y"
            )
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

    def fixed(self, number: Any) -> int:
        """An int that is compiled in."""
        value = self.value(number, constant=True)
        if value.dtype != "int":
            raise UntraceableError(NO_NUMBER)
        return int(value.name)

    def fill(self, operand: Any, dtype: str, shape: Shape = ()) -> Value:
        value = self.value(operand)
        is_unbounded = value.name in ("inf", "-inf", "nan")
        if dtype in INTEGER_BITS and (
            is_unbounded or (dtype != "uint8" and value.overflows(dtype))
        ):
            raise UntraceableError(f"{value.name} cannot be stored in {dtype}")
        return self.nary("cast", [value], dtype, self.joint_shape([value], shape))

    def overwrite(self, target: Value | Row) -> None:
        """A write would also change these, so they move to a tape on which no op can take them."""
        aliases = [target]
        for _ in range(2):  # up to the first source, and down to each of its views
            self.views.reverse()
            for pair in self.views:
                if any(each is member for each in pair for member in aliases):
                    aliases += pair
        for member in aliases[1:]:
            member.tape = Tape(self.state, "score_mod")

    def _symbol(self, number: Any, constant: bool) -> Value:
        from sdpa_graph.pytorch.tracing import symbols

        if isinstance(number, (float, torch.SymFloat)):
            return Value(self, repr(float(symbols.fixed(number))), "float")
        return self._integer(*symbols.specialized(number, constant))

    def _integer(self, number: int, is_compiled_in: bool) -> Value:
        integers = self.state.integers
        if not is_compiled_in and len(integers) >= _MAX_INTEGERS:
            return self.value(number, constant=True)
        if not is_compiled_in:
            integers.append(number)
            return Value(self, f"n{len(integers) - 1}", "int")
        if not -(2**63) <= number < 2**63:
            raise UntraceableError(f"{number} does not fit in int64; write it as a float")
        return Value(self, str(number), "int")

    def read(self, tensor: torch.Tensor, indices: Sequence[Value]) -> Value:
        dtype = dtype_name(tensor.dtype)
        shape: Shape = ()
        depends = GRADIENT if self.has_gradients and tensor.requires_grad else 0
        text = f"read {dtype} {self.state.capture(tensor, dtype)}"
        for index in indices:
            text += f" {index.name}"
            depends |= index.depends
            if index.shape:
                shape = broadcast(shape, index.shape)
        value = self.step(text, dtype, depends, shape)
        if dtype == "float64":
            self.doubles[value.name] = self.row(tensor, [*indices])
        return value

    def row(self, tensor: torch.Tensor, indices: list[Value | None]) -> Row:
        row = Row(self, tensor, indices)
        if row.depends and not torch.is_grad_enabled():
            raise UntraceableError(NO_OWN_BACKWARD)
        self.state.rows.append(row)
        return row

    def _opened(self, row: Row) -> Value:
        """The elements that a row has left."""
        shape = tuple([self.fixed(size) for size in row.shape])
        # To write a symbolic size would fix it.
        whole = "" if self._is_in_dynamo else f" of shape {tuple(row.tensor.shape)}"
        subject = f"a captured tensor{whole} is used with shape {shape} left"
        check_short(shape, subject)
        lanes = [self.lanes(range(size), len(shape) - 1 - axis) for axis, size in enumerate(shape)]
        vector = self.read(row.tensor, [lanes.pop(0) if at is None else at for at in row.indices])
        if math.prod(shape) > 1:
            self.openings[vector.name] = subject, None if self._is_in_dynamo else user_place()
        return vector
