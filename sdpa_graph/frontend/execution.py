"""Launches a built graph."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

from sdpa_graph.frontend.arguments import refuse, wrong_type
from sdpa_graph.frontend.dlpack import CPU
from sdpa_graph.frontend.handles import DEFAULT_STREAM, get_stream
from sdpa_graph.frontend.lifecycle import LifeCycle
from sdpa_graph.frontend.memory import locate
from sdpa_graph.frontend.plans import ExecutionPlan, device_name
from sdpa_graph.frontend.signature import Signature
from sdpa_graph.frontend.targeting import Backend

if TYPE_CHECKING:
    import torch

WORKSPACE_ALIGNMENT = 16

_DEVICE_ADVICE = {
    Backend.TRITON: 'move them, call build() with their GPU current, or use backend="reference"',
    Backend.INTERPRETER: "the interpreter runs on the CPU",
    Backend.REFERENCE: "move them, or call build() with their GPU current",
}


class Execution(LifeCycle):
    _handle: int | None

    def _changed(self) -> None:
        super()._changed()
        self._known_signature: Signature | None = None

    def execute(
        self,
        tensor_to_device_buffer: Mapping[Any, Any],
        workspace: object = None,
        handle: int | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Sequence[Sequence[int]] | None = None,
        override_strides: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Launches the built plan, without synchronising or allocating.

        Keys are tensors, uids or names. Values are torch tensors, DLPack arrays or addresses, of
        which only the start counts: layouts and types are the declared ones.
        """
        if override_uids is not None or override_shapes is not None or override_strides is not None:
            _refuse_overrides("execute", override_uids, override_shapes, override_strides)
        if not self._plans or not self._plans[self._selected_index].executables:
            raise RuntimeError(
                "the graph has no built plan: call build() first, and again after any change"
            )
        plans = self._plans
        self._launch(plans[self._selected_index], plans, tensor_to_device_buffer, workspace, handle)

    def execute_plan_at_index(
        self,
        tensor_to_device_buffer: Mapping[Any, Any],
        workspace: object,
        index: int,
        handle: int | None = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Sequence[Sequence[int]] | None = None,
        override_strides: Sequence[Sequence[int]] | None = None,
    ) -> None:
        _refuse_overrides("execute_plan_at_index", override_uids, override_shapes, override_strides)
        plan = self._plan_at(index)
        if not plan.executables:
            raise RuntimeError(
                f"plan {index} is not built: call build_plan_at_index({index}) first, "
                "and again after any change"
            )
        self._launch(plan, (), tensor_to_device_buffer, workspace, handle)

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
        self._launch(plan, (), bound | outputs, workspace, handle)
        return outputs

    def _signature(self) -> Signature:
        if self._known_signature is None:
            self._known_signature = Signature(self._inferred(), self._views)
        return self._known_signature

    def _launch(
        self,
        plan: ExecutionPlan,
        substitutes: Sequence[ExecutionPlan],
        pack: Mapping[Any, Any],
        workspace: object,
        handle: int | None,
    ) -> None:
        """A built substitute runs if the workspace is too small for `plan` but fits it."""
        if not isinstance(pack, Mapping):
            raise wrong_type("the first argument", "a dict from tensors to buffers", pack)
        addresses, device = self._signature().bind(pack)
        if device is None:
            device = next(iter(plan.executables))
        executable = plan.executables.get(device)
        if executable is None:
            raise _wrong_device(plan, device)

        needed = executable.workspace_bytes
        start, home, size = (
            (0, None, 0) if workspace is None else locate(workspace, needed, "workspace")
        )
        if size is not None and size < needed:
            built = (other.executables.get(device) for other in substitutes)
            executable = next((e for e in built if e and e.workspace_bytes <= size), None)
            if executable is None:
                raise ValueError(
                    f"the workspace has {size} bytes, but the plan needs {needed}: "
                    "allocate get_workspace_size() bytes"
                )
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


def _refuse_overrides(method: str, uids: object, shapes: object, strides: object) -> None:
    overrides = {"override_uids": uids, "override_shapes": shapes, "override_strides": strides}
    refuse(method, {argument: not _is_empty(value) for argument, value in overrides.items()})


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and len(value) == 0)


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
