"""Runs a program in torch, one primitive at a time: slow, unfused, and easy to check by eye.

Every float is held in fp32, so a cast to a narrower type only rounds.
"""

import ctypes
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from sdpa_graph.backends.torch_interop import on_stream, torch_dtype
from sdpa_graph.nodes.dtypes import FP8_MAX, DataType
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.primitives import (
    Amax,
    Broadcast,
    Index,
    Input,
    Matmul,
    Program,
    Reduce,
    Repeat,
    Reshape,
    Slice,
    Transpose,
)
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value


class ReferenceExecutable:
    """`device` is "cpu" or "cuda:N". Intermediate values come from torch's allocator."""

    workspace_bytes = 0

    def __init__(self, program: Program, device: str) -> None:
        self._program = program
        self._device = torch.device(device)

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        with nullcontext() if self._device.type == "cpu" else on_stream(stream, self._device):
            results = self._evaluate(addresses)
            for position, value in self._program.outputs.items():
                output = _view(addresses[position], self._program.tensors[position], self._device)
                output.copy_(results[value])

    def _evaluate(self, addresses: Mapping[int, int]) -> dict[Value, torch.Tensor]:
        """The outputs' values. Every other value is dropped after its last use."""
        uses = Counter(operand for value in self._program.values for operand in value.operands)
        uses.update(self._program.outputs.values())
        live: dict[Value, torch.Tensor] = {}
        for value in self._program.values:
            if isinstance(value, Input):
                live[value] = self._read(value, addresses[value.position])
            elif value.operands:
                live[value] = _compute(value, [live[operand] for operand in value.operands])
            else:
                live[value] = _generate(value, self._device)
            for operand in value.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del live[operand]
        return live

    def _read(self, value: Input, address: int) -> torch.Tensor:
        tensor = self._program.tensors[value.position]
        home = torch.device("cpu") if tensor.is_pass_by_value else self._device
        return _view(address, tensor, home).to(self._device, _held_as(value.dtype))


def _view(address: int, tensor: Tensor, device: torch.device) -> torch.Tensor:
    """The caller's memory, under the declared type and layout."""
    size = tensor.span_bytes
    if device.type == "cpu":
        raw = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    else:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    return raw.view(torch_dtype(tensor.data_type)).as_strided(tensor.dim, tensor.stride)


def _held_as(dtype: DataType) -> torch.dtype:
    return torch.float32 if dtype.is_float else torch_dtype(dtype)


def _cast(x: torch.Tensor, dtype: DataType) -> torch.Tensor:
    if dtype in FP8_MAX:
        x = x.clamp(-FP8_MAX[dtype], FP8_MAX[dtype])
    return x.to(torch_dtype(dtype)).to(_held_as(dtype))


def _generate(value: Value, device: torch.device) -> torch.Tensor:
    match value:
        case Constant(number=number) | Parameter(number=number):
            exact = torch.float64 if value.dtype.is_float else torch.int64
            return _cast(torch.full((), number, dtype=exact, device=device), value.dtype)
        case Index(size=size):
            return torch.arange(size, dtype=torch.int32, device=device).reshape(value.shape)
    raise TypeError(f"the reference back end cannot generate a {type(value).__name__}")


def _compute(value: Value, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    x = operands[0]
    result: torch.Tensor
    match value:
        case Pointwise(op=Op.CAST):
            result = _cast(x, value.dtype)
        case Pointwise(op=op):
            result = getattr(torch, op.torch_name)(*operands)
        case Matmul():
            # In float64, which neither TF32 nor autocast can narrow, whatever the caller has set.
            result = (x.double() @ operands[1].double()).float()
        case Reduce(kind=kind, axis=axis, size=size):
            groups = x.reshape(*x.shape[:axis], size, value.group, *x.shape[axis + 1 :])
            result = getattr(torch, kind.torch_name)(groups, axis + 1)
        case Amax():
            result = x.abs().amax().reshape(value.shape)
        case Transpose(permutation=permutation):
            result = x.permute(permutation)
        case Reshape():
            result = x.reshape(value.shape)
        case Broadcast():
            result = x.expand(value.shape)
        case Slice(ranges=ranges):
            result = _sliced(x, ranges)
        case Repeat(axis=axis, times=times):
            result = x.repeat_interleave(times, axis)
        case _:
            raise TypeError(f"the reference back end cannot compute a {type(value).__name__}")
    return result


def _sliced(x: torch.Tensor, ranges: Sequence[range]) -> torch.Tensor:
    """By gathering, because torch's slices cannot step backwards."""
    for axis, taken in enumerate(ranges):
        if taken != range(x.shape[axis]):
            indices = torch.arange(taken.start, taken.stop, taken.step, device=x.device)
            x = x.index_select(axis, indices)
    return x
