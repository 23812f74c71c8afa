"""Runs a mod under `torch.compile`, where Dynamo knows every operator only for real tensors.

So each traced value is an empty tensor, and a mode records the ops that touch one. Nothing reads
those tensors, and the compiler drops them. This module runs only inside Dynamo.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sdpa_graph.backends.torch_private import call_allowing_side_effects
from sdpa_graph.pytorch.tracing.dtypes import TORCH_DTYPES
from sdpa_graph.pytorch.tracing.errors import NO_NUMBER, NO_TRUTH, UntraceableError
from sdpa_graph.pytorch.tracing.origins import assignments_since, origin
from sdpa_graph.pytorch.tracing.reductions import Extreme
from sdpa_graph.pytorch.tracing.table import may_write, name_of, record, unknown
from sdpa_graph.pytorch.tracing.tape import GRADIENT, Row, Tape, Value

# An empty tensor answers these as the value would.
_QUERIES = "__get__", "dim", "size", "__len__", "is_floating_point"
_TO_PYTHON = "item", "__index__", "__int__", "__float__"


def run_on_stand_ins(tape: Tape, mod: Callable[..., Any], arguments: list[Value]) -> Any:
    # Inside a checkpoint, Dynamo takes entering a mode for a side effect, although it is undone.
    return call_allowing_side_effects(_run, tape, mod, arguments)


def _run(tape: Tape, mod: Callable[..., Any], arguments: list[Value]) -> Any:
    mode = _StandIns(tape)
    stand_ins = [mode.wrapped(argument) for argument in arguments]
    with mode:
        result = mod(*stand_ins)
    if assignments_since(stand_ins[0]) > mode.assignments:
        raise UntraceableError("t[...] = x cannot be traced under torch.compile; use torch.where")
    return mode.unwrapped(result, [])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _with_gradient(stand_in: torch.Tensor) -> torch.Tensor:
    """Or Dynamo would inline an `autograd.Function`'s forward, and drop its backward unseen."""
    return torch.empty_like(stand_in, requires_grad=True)


class _StandIns(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.traced: dict[torch.Tensor, Value | Row] = {}
        self.assignments = 0

    def wrapped(self, traced: Value | Row) -> torch.Tensor:
        dtype = TORCH_DTYPES[traced.dtype]
        stand_in = torch.empty((), dtype=dtype, device=self.tape.state.device)
        if traced.shape:
            stand_in = stand_in.expand(traced.shape)
        if traced.depends & GRADIENT:
            stand_in = _with_gradient(stand_in)
        self.traced[stand_in] = traced
        return stand_in

    def unwrapped(self, arg: Any, found: list[torch.Tensor]) -> Any:
        if isinstance(arg, torch.Tensor) and self._is_traced(arg):
            found.append(arg)
            return self.traced[arg]
        if type(arg) is tuple or type(arg) is list:
            return type(arg)([self.unwrapped(entry, found) for entry in arg])
        if isinstance(arg, slice):
            for bound in (arg.start, arg.stop, arg.step):
                if isinstance(bound, torch.Tensor) and self._is_traced(bound):
                    raise UntraceableError(NO_NUMBER)
        return arg

    def _is_traced(self, tensor: torch.Tensor) -> bool:
        if tensor in self.traced:
            return True
        stand_ins = list(self.traced)
        source = origin(tensor, stand_ins)
        if source is None:
            return False
        if isinstance(source, str):
            raise unknown(source)
        self.traced[tensor], _ = record(self.tape, "abs", [self.traced[stand_ins[source]]], {})
        return True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        found: list[torch.Tensor] = []
        operands = [self.unwrapped(arg, found) for arg in args]
        options = {key: self.unwrapped(arg, found) for key, arg in kwargs.items()}
        name = name_of(function)
        if not found and may_write(name, kwargs):
            self.tape.state.before_a_write()
            self.assignments += int(name == "__setitem__")
        if not found or name in _QUERIES:
            return function(*args, **kwargs)
        if name == "__bool__" or name in _TO_PYTHON:
            raise UntraceableError(NO_TRUTH if name == "__bool__" else NO_NUMBER)
        result, is_in_place = record(self.tape, name, operands, options)
        if is_in_place:
            self.traced[torch.empty_like(args[0])] = operands[0]  # the old value, for `origin`
            self.traced[args[0]] = result
            return args[0]
        if operands and result is operands[0]:
            return args[0]
        if isinstance(result, Extreme):
            return Extreme(self.wrapped(result.values), self.wrapped(result.indices))
        return self.wrapped(result) if isinstance(result, (Value, Row)) else result
