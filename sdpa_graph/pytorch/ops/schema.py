"""How a `Call` crosses a custom op, whose arguments are flat."""

from collections.abc import Callable
from typing import Any, get_type_hints

import torch

from sdpa_graph.pytorch.calls.call import Call
from sdpa_graph.pytorch.calls.deferred_checks import rechecked
from sdpa_graph.pytorch.calls.options import Options
from sdpa_graph.pytorch.ops import flops

_TYPES = {bool: "bool", int: "SymInt", float: "Scalar", str: "str", torch.dtype: "ScalarType"}
_SCHEMA_TYPES = _TYPES | {kind | None: f"{name}?" for kind, name in _TYPES.items()}


def schema_of(record: type) -> str:
    """The fields of a named tuple, as parameters of an op."""
    return ", ".join(f"{_SCHEMA_TYPES[x]} {name}" for name, x in get_type_hints(record).items())


CALL_SCHEMA = f"Tensor[] tensors, str names, SymInt[] integers, {schema_of(Options)}"


def op_arguments(call: Call) -> tuple[Any, ...]:
    return list(call.tensors.values()), " ".join(call.tensors), list(call.integers), *call.options


def as_call(tensors: list[torch.Tensor], names: str, integers: list[int], *options: Any) -> Call:
    named = dict(zip(names.split(), tensors, strict=True))
    return rechecked(Call(named, Options(*options), tuple(integers)))


def count_flops(op: object, count: Callable[[Call], int]) -> None:
    """For one of `torch.ops` whose schema ends with CALL_SCHEMA."""
    first = -len(CALL_SCHEMA.split(","))
    flops.register(op, lambda *arguments, **_: count(as_call(*arguments[first:])))
