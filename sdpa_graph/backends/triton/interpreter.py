"""Runs a portable plan's generated kernels on the CPU, in Triton's interpreter."""

import copy
import ctypes
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from sdpa_graph.backends import mailbox
from sdpa_graph.backends.triton import language_lock
from sdpa_graph.backends.triton.arguments import Argument
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.backends.triton.hook_module import SpecView, load_hooks, load_skeleton
from sdpa_graph.backends.triton.interpreter_bounds import Extent, confined
from sdpa_graph.backends.triton.interpreter_patches import interpreted, run_grid
from sdpa_graph.nodes.checks import Capacity
from sdpa_graph.nodes.elements import Buffer, Store
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.nodes.reports import MAILBOX_POSITION
from sdpa_graph.nodes.sizes import Valuation, as_traced
from sdpa_graph.nodes.values import Parameter

_NUMPY_TYPES = {"fp32": np.float32, "i32": np.int32, "i64": np.int64}


class InterpretedExecutable:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._sources = [emit(replace(stage, has_ptx=False)) for stage in plan.stages]
        self._value_of: Valuation = as_traced
        self._workspace = plan.workspace_offsets, plan.workspace_bytes
        self._spans = {buffer: buffer.span_bytes for buffer in plan.buffers}
        mailbox.expect(plan.messages)

    @property
    def workspace_bytes(self) -> int:
        return int(self._value_of(self._workspace[1]))

    def resized(self, value_of: Valuation) -> Self:
        other = copy.copy(self)
        other._value_of = value_of
        return other

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        value_of, (offsets, _) = self._value_of, self._workspace
        report = ctypes.c_int64()
        addresses = {**addresses, MAILBOX_POSITION: ctypes.addressof(report)}
        located = {
            x: workspace + value_of(offsets[x]) if x.position is None else addresses[x.position]
            for x in self._plan.buffers
        }

        def number(parameter: Parameter) -> Any:
            if isinstance(parameter, Capacity):
                return addresses[~parameter.position]
            return value_of(parameter.number)

        def extent(x: Buffer) -> Extent:
            size = value_of(self._spans[x]) if x.capacity is None else number(x.capacity)
            return Extent(x.name, located[x], located[x] + size)

        extents = {buffer: extent(buffer) for buffer in located}
        # Importing a kernel's module while `triton.language` is patched would bind the patches.
        with language_lock.compiling():
            kernels = [
                (stage, source, load_skeleton(stage.skeleton), _plain(load_hooks(source.text)))
                for stage, source in zip(self._plan.stages, self._sources, strict=True)
            ]
        with language_lock.interpreting(), interpreted():
            for stage, source, skeleton, hooks in kernels:
                args = tuple(_bound(argument, located, number) for argument in source.arguments)
                read = [extents[buffer] for buffer in stage.buffers]
                written = [extents[x.buffer] for x in stage.accesses if isinstance(x, Store)]
                with confined(stage.name, read, written):
                    self._launch(stage, skeleton, extents, args, hooks)
        if report.value:
            raise ValueError(mailbox.message_of(report.value))

    def _launch(self, stage: Stage, skeleton: Any, _extents: object, *arguments: object) -> None:
        run_grid(skeleton, self._value_of(stage.programs), *arguments)


def _plain(member: object) -> object:
    """Interpreted, a `constexpr` plus a tensor would be a `constexpr`, and PTX cannot run."""
    member = member.value if isinstance(member, tl.constexpr) else member
    if not isinstance(member, SpecView):
        return member
    members = {name: _plain(each) for name, each in vars(member).items()}
    return SimpleNamespace(**members | {"has_ptx": False})


def _scalar(number: float, type_name: str) -> Any:
    dtype = tl.str_to_ty(type_name, None)
    data = np.array([number], _NUMPY_TYPES.get(type_name, np.uint64))
    return tl.tensor(TensorHandle(data, dtype), dtype)


def _bound(
    argument: Argument, located: Mapping[Buffer, int], number: Callable[[Parameter], Any]
) -> Any:
    source = argument.source
    if not isinstance(source, Buffer):
        return _scalar(number(source), argument.type)
    if not source.on_host:
        return _scalar(located[source], argument.type)
    raw = ctypes.string_at(located[source], source.dtype.itemsize)
    return _scalar(np.frombuffer(raw, _NUMPY_TYPES[argument.type]).item(), argument.type)
