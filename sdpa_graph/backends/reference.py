"""Runs a program in torch, one primitive at a time: slow, unfused, and easy to check by eye.

Every float is held in fp32, so a cast to a narrower type only rounds.
"""

import ctypes
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from types import SimpleNamespace

import torch

from sdpa_graph.backends import reference_philox
from sdpa_graph.backends.torch_interop import on_stream, torch_dtype, torch_stride
from sdpa_graph.nodes.checks import Capacity, Check, Rule, Scope, in_sequence
from sdpa_graph.nodes.dtypes import FP8_MAX, INT8, DataType
from sdpa_graph.nodes.op_table import COARSE_BIAS, EIGHTHS, Op
from sdpa_graph.nodes.primitives import (
    Amax,
    Broadcast,
    Gather,
    Index,
    Input,
    Matmul,
    Program,
    Reduce,
    Repeat,
    Reshape,
    Scatter,
    Slice,
    Transpose,
)
from sdpa_graph.nodes.tensor import Shape, Tensor
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value, walk


class ReferenceExecutable:
    """`device` is "cpu" or "cuda:N". Intermediate values come from torch's allocator."""

    workspace_bytes = 0

    def __init__(self, program: Program, device: str) -> None:
        self._program = program
        self._device = torch.device(device)
        self._checks = [value for value in program.values if isinstance(value, Check)]

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        outputs = self._program.outputs
        with nullcontext() if self._device.type == "cpu" else on_stream(stream, self._device):
            self._evaluate(self._checks, addresses)  # which raise before any work is done
            results = self._evaluate(list(outputs.values()), addresses)
            for position, fill in self._program.fills.items():
                tensor = self._program.tensors[position]
                rows = replace(tensor, dim=(1, tensor.dim[1], fill.rows, tensor.dim[3]))
                _view(addresses[position], rows, self._device).fill_(fill.number)
            for position, value in outputs.items():
                for part, memory in self._parts(position, addresses):
                    memory.copy_(results[value][part])

    def _evaluate(
        self, roots: Sequence[Value], addresses: Mapping[int, int]
    ) -> dict[Value, torch.Tensor]:
        """The values of `roots`. Every other value is dropped after its last use."""
        values = walk(roots)
        uses = Counter(operand for value in values for operand in value.operands)
        uses.update(roots)
        live: dict[Value, torch.Tensor] = {}
        for value in values:
            if isinstance(value, Input):
                live[value] = self._read(value, addresses)
            elif isinstance(value, Capacity):
                live[value] = torch.tensor(addresses[~value.position], device=self._device)
            elif value.operands:
                live[value] = _compute(value, [live[operand] for operand in value.operands])
            else:
                live[value] = _generate(value, self._device)
            for operand in value.operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del live[operand]
        return live

    def _read(self, value: Input, addresses: Mapping[int, int]) -> torch.Tensor:
        dense = torch.zeros(value.shape, dtype=_held_as(value.dtype), device=self._device)
        for part, memory in self._parts(value.position, addresses):
            dense[part] = memory.to(dense)
        return dense

    def _parts(
        self, position: int, addresses: Mapping[int, int]
    ) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
        """Which elements of a tensor exist, and their memory: all at once, or by sequence."""
        tensor, ragged = self._program.tensors[position], self._program.ragged.get(position)
        if ragged is None:
            home = torch.device("cpu") if tensor.is_pass_by_value else self._device
            yield (), _view(addresses[position], tensor, home)
            return
        numbers = self._evaluate([ragged.start, *ragged.lengths.values()], addresses)
        for b, start in enumerate(numbers[ragged.start].flatten().tolist()):
            dim = [1, *tensor.dim[1:]]
            for axis, length in ragged.lengths.items():
                dim[axis] = min(dim[axis], int(numbers[length][b]))
            if min(dim) < 1:
                continue
            start -= start % tensor.offset_unit  # as in a kernel, while a check looks at it
            address = addresses[position] + start * tensor.data_type.itemsize
            sequence = replace(tensor, dim=tuple(dim), stride=(0, *tensor.stride[1:]))
            yield (slice(b, b + 1), *map(slice, dim[1:])), _view(address, sequence, self._device)


def _view(address: int, tensor: Tensor, device: torch.device) -> torch.Tensor:
    """The caller's memory, under the declared type and layout."""
    size = tensor.span_bytes
    if device.type == "cpu":
        raw = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    else:
        interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    stride = torch_stride(tensor.stride)
    return raw.view(torch_dtype(tensor.data_type)).as_strided(tensor.dim, stride)


def _held_as(dtype: DataType) -> torch.dtype:
    return torch.float32 if dtype.is_float else torch_dtype(dtype)


def _cast(x: torch.Tensor, dtype: DataType) -> torch.Tensor:
    if dtype in FP8_MAX:
        x = x.clamp(-FP8_MAX[dtype], FP8_MAX[dtype])
    elif dtype is INT8 and x.is_floating_point():
        x = x.nan_to_num(0.0).round().clamp(-128, 127)
    return x.to(torch_dtype(dtype)).to(_held_as(dtype))


def _from_eighths(eighths: torch.Tensor) -> torch.Tensor:
    """The float whose bits begin with that number."""
    return (eighths.nan_to_num(0.0).clamp(0, 255 * 8).int() << 20).view(torch.float32)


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
        case Pointwise(op=Op.COARSE_EXP):
            eighths = (x.double() * EIGHTHS + COARSE_BIAS).round() + 127 * 8
            result = torch.where(x.isnan(), x, _from_eighths(eighths))
        case Pointwise(op=Op.POW2_CEIL):
            fraction = torch.frexp(x.double().abs()).mantissa
            is_rounded = (fraction > 0.5) & x.isfinite()
            result = torch.where(is_rounded, x / fraction, x).abs().float()
        case Pointwise(op=Op.FROM_BINADES):
            result = _from_eighths((x * 2048).round())
        case Pointwise(op=Op.RANDOM_KEY):
            result = reference_philox.head_key(*operands)
        case Pointwise(op=Op.RANDOM_BITS):
            result = reference_philox.bits(*operands)
        case Pointwise(op=op):
            result = getattr(torch, op.torch_name)(*operands)
        case Check(rules=rules):
            for rule, operand, found in zip(rules, value.args, operands, strict=False):
                _enforce(rule, operand, found)
            result = x.new_ones(value.shape, dtype=torch.float32)
        case Matmul():
            # In float64, which neither TF32 nor autocast can narrow, whatever the caller has set.
            result = (x.double() @ operands[1].double()).float()
        case Reduce(kind=kind, axis=axis, size=size):
            groups = x.reshape(*x.shape[:axis], size, value.group, *x.shape[axis + 1 :])
            result = getattr(torch, kind.torch_name)(groups, axis + 1)
        case Amax():
            sizes = zip(x.shape, value.shape, strict=True)
            groups = x.reshape([n for whole, size in sizes for n in (size, whole // size)])
            result = groups.abs().amax(tuple(range(1, groups.ndim, 2)))
        case Gather():
            place, exists = _place(operands[1:], tuple(x.shape))
            result = torch.where(exists, x[place], x.new_zeros(()))
        case Scatter():
            place, exists = _place([index.expand(x.shape) for index in operands[1:]], value.shape)
            terms = torch.where(exists, x, 0).to(
                torch.float64 if x.is_floating_point() else x.dtype
            )
            result = (
                terms.new_zeros(value.shape).index_put_(place, terms, accumulate=True).to(x.dtype)
            )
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


def _enforce(rule: Rule, operand: Value, found: torch.Tensor) -> None:
    if rule.scope is Scope.TOTAL:
        total = operand.operands[1]
        assert isinstance(total, Parameter)
        if found.sum() > total.number:
            raise ValueError(rule.message)
    elif found.any():
        sequence = int(found.nonzero()[-1, 0]) if len(found) > 1 else None
        raise ValueError(in_sequence(sequence, rule.message))


def _place(
    indices: Sequence[torch.Tensor], shape: Shape
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
    """Indices that are all in range, and where those given were."""
    sized = zip(indices, shape, strict=True)
    place = tuple(index.long().clamp(0, size - 1) for index, size in sized)
    matches = (near == index for near, index in zip(place, indices, strict=True))
    return place, reduce(torch.logical_and, matches)


def _sliced(x: torch.Tensor, ranges: Sequence[range]) -> torch.Tensor:
    """By gathering, because torch's slices cannot step backwards."""
    for axis, taken in enumerate(ranges):
        if taken != range(x.shape[axis]):
            indices = torch.arange(taken.start, taken.stop, taken.step, device=x.device)
            x = x.index_select(axis, indices)
    return x
