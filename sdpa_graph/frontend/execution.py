"""Launches a built graph."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sdpa_graph.backends import Executable
from sdpa_graph.frontend.dlpack import CPU
from sdpa_graph.frontend.handles import DEFAULT_STREAM, get_stream
from sdpa_graph.frontend.lifecycle import LifeCycle
from sdpa_graph.frontend.memory import locate
from sdpa_graph.frontend.overrides import Layouts, Override, Uids, overridden, read_overrides
from sdpa_graph.frontend.plans import ExecutionPlan, device_name
from sdpa_graph.frontend.signature import Pack, Signature, as_pack
from sdpa_graph.frontend.targeting import Backend
from sdpa_graph.frontend.verdicts import raise_problems
from sdpa_graph.passes.infer import infer

if TYPE_CHECKING:
    import torch

WORKSPACE_ALIGNMENT = 16
_MAX_RESHAPED_CALLS = 256

_DEVICE_ADVICE = {
    Backend.TRITON: 'move them, call build() with their GPU current, or use backend="reference"',
    Backend.INTERPRETER: "the interpreter runs on the CPU",
    Backend.REFERENCE: "move them, or call build() with their GPU current",
}


@dataclass(frozen=True)
class _Call:
    """What a call with one set of shapes binds its buffers to, and runs."""

    signature: Signature
    plan: ExecutionPlan


class Execution(LifeCycle):
    _handle: int | None

    def _changed(self) -> None:
        super()._changed()
        self._known_signature: Signature | None = None
        self._reshaped_calls: dict[tuple[ExecutionPlan, tuple[Override, ...]], _Call] = {}
        self._largest_workspace = 0  # of those that callers have been told of

    def get_workspace_size(
        self,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Layouts = None,
        override_strides: Layouts = None,
    ) -> int:
        """Bytes that the selected plan needs, for the declared shapes or for other ones."""
        overrides = override_uids, override_shapes, override_strides
        return self.get_workspace_size_plan_at_index(self._selected_index, handle, *overrides)

    def get_workspace_size_plan_at_index(
        self,
        index: int,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Layouts = None,
        override_strides: Layouts = None,
    ) -> int:
        if handle is not None:
            get_stream(handle)
        call = self._call(self._plan_at(index), override_uids, override_shapes, override_strides)
        self._largest_workspace = max(self._largest_workspace, call.plan.workspace_bytes)
        return call.plan.workspace_bytes

    def execute(
        self,
        tensor_to_device_buffer: Pack,
        workspace: object = None,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Layouts = None,
        override_strides: Layouts = None,
        tensor_uids: Uids = None,
    ) -> None:
        """Launches the built plan, without synchronising or allocating.

        Keys are tensors, uids or names. Values are torch tensors, DLPack arrays or addresses, of
        which only the start counts: layouts and types are the declared ones, or the overrides.
        """
        if not self._plans or not self._plans[self._selected_index].executables:
            raise RuntimeError(
                "the graph has no built plan: call build() first, and again after any change"
            )
        plan = self._plans[self._selected_index]
        call = self._call(plan, override_uids, override_shapes, override_strides)
        substitutes = self._plans if call.plan is plan else ()
        pack = as_pack(tensor_to_device_buffer, tensor_uids)
        self._launch(call, substitutes, pack, workspace, handle)

    def execute_plan_at_index(
        self,
        tensor_to_device_buffer: Pack,
        workspace: object = None,
        index: int = 0,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Layouts = None,
        override_strides: Layouts = None,
        tensor_uids: Uids = None,
    ) -> None:
        plan = self._plan_at(index)
        if not plan.executables:
            raise RuntimeError(
                f"plan {index} is not built: call build_plan_at_index({index}) first, "
                "and again after any change"
            )
        call = self._call(plan, override_uids, override_shapes, override_strides)
        self._launch(call, (), as_pack(tensor_to_device_buffer, tensor_uids), workspace, handle)

    def __call__(
        self, /, *, handle: int | None = None, **tensors: torch.Tensor | float
    ) -> dict[str, torch.Tensor]:
        """Runs on torch tensors given by name, and returns the outputs by name.

        Builds on first use, and allocates the workspace and the outputs that are not passed in.
        """
        from sdpa_graph.frontend import torch_call

        plan, signature = self._selected_plan(), self._signature()
        bound, device = torch_call.checked(signature, tensors, plan.backend)
        if device not in plan.executables:
            with torch_call.current(device):
                plan.build()
        if device not in plan.executables:
            raise _wrong_device(plan, device)
        handle = self._handle if handle is None else handle
        with torch_call.allocating_on(device, None if handle is None else get_stream(handle)):
            outputs = torch_call.outputs(signature, bound, device)
            workspace = torch_call.workspace(plan.workspace_bytes, device)
        self._launch(_Call(signature, plan), (), bound | outputs, workspace, handle)
        return outputs

    def _signature(self) -> Signature:
        if self._known_signature is None:
            self._known_signature = Signature(self._inferred(), self._views)
        return self._known_signature

    def _call(self, plan: ExecutionPlan, uids: Uids, shapes: Layouts, strides: Layouts) -> _Call:
        """Other shapes are validated and planned when first seen, and built where `plan` is."""
        if uids is None and shapes is None and strides is None:
            return _Call(self._signature(), plan)
        overrides = read_overrides(uids, shapes, strides)
        # Taken out and put back, so that the least recently used comes first.
        call = self._reshaped_calls.pop((plan, overrides), None) or self._reshaped(plan, overrides)
        self._reshaped_calls[plan, overrides] = call
        if len(self._reshaped_calls) > _MAX_RESHAPED_CALLS:
            for stale in list(self._reshaped_calls)[:-_MAX_RESHAPED_CALLS]:
                self._reshaped_calls.pop(stale, None)
        for device in plan.executables.keys() - call.plan.executables.keys():
            call.plan.build(device)
        return call

    def _reshaped(self, plan: ExecutionPlan, overrides: tuple[Override, ...]) -> _Call:
        graph = overridden(self._declared(), self._inferred(), overrides)
        if graph.tensors == self._declared().tensors:
            return _Call(self._signature(), plan)
        raise_problems(graph, self._targeting.target_name())
        return _Call(Signature(infer(graph), self._views), plan.reshaped(graph))

    def _launch(
        self,
        call: _Call,
        substitutes: Sequence[ExecutionPlan],
        pack: Mapping[Any, Any],
        workspace: object,
        handle: int | None,
    ) -> None:
        plan = call.plan
        addresses, device = call.signature.bind(pack)
        if device is None:
            device = next(iter(plan.executables))
        executable = plan.executables.get(device)
        if executable is None:
            raise _wrong_device(plan, device)

        needed = executable.workspace_bytes
        start, home, size = (
            (0, None, 0) if workspace is None else locate(workspace, needed, "workspace")
        )
        if size is None:  # an address can only be as large as the caller has been told to make it
            size = needed if plan in self._plans else self._largest_workspace
        if size < needed:
            executable = _fitting(plan, substitutes, device, size)
        if executable.workspace_bytes:
            _check_workspace(start, home, device)
        executable.run(addresses, start, self._stream(handle, device))

    def _stream(self, handle: int | None, device: int) -> int:
        handle = self._handle if handle is None else handle
        if handle is not None:
            return get_stream(handle)
        torch = sys.modules.get("torch")
        if device != CPU and torch and torch.cuda.is_initialized():
            return int(torch.cuda.current_stream(device).cuda_stream)
        return DEFAULT_STREAM


def _fitting(
    plan: ExecutionPlan, substitutes: Sequence[ExecutionPlan], device: int, size: int
) -> Executable:
    """For a workspace that is too small: a built substitute, or else the plan's frugal form."""
    for other in substitutes:
        if device in other.executables and other.executables[device].workspace_bytes <= size:
            return other.executables[device]
    if plan.frugal.workspace_bytes <= size < plan.kernels.workspace_bytes:
        plan.frugal.build(device)
        if plan.frugal.workspace_bytes <= size:  # building may have changed the plan
            return plan.frugal.executables[device]
    raise ValueError(
        f"the workspace has {size} bytes, but the plan needs {plan.workspace_bytes}: "
        "allocate get_workspace_size() bytes, giving it the same overrides if there are any"
    )


def _wrong_device(plan: ExecutionPlan, device: int) -> ValueError:
    built_for = " and ".join(map(device_name, plan.executables))
    return ValueError(
        f"the tensors are on {device_name(device)}, but the graph is built for {built_for}: "
        f"{_DEVICE_ADVICE[plan.backend]}"
    )


def _check_workspace(start: int, home: int | None, device: int) -> None:
    if home is not None and home != device:
        raise ValueError(
            f"the workspace is on {device_name(home)}, but the tensors are on {device_name(device)}"
        )
    if start <= 0 or start % WORKSPACE_ALIGNMENT:
        raise ValueError(
            f"the workspace starts at {start:#x}, "
            f"but needs an address that is aligned to {WORKSPACE_ALIGNMENT} bytes"
        )
