"""Launches a built graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sdpa_graph.backends import Executable
from sdpa_graph.backends.devices import device_name
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.launching.handles import stream_of
from sdpa_graph.frontend.launching.locations import locate
from sdpa_graph.frontend.launching.overridden_plans import OverriddenPlans, Sized
from sdpa_graph.frontend.launching.overrides import Overrides
from sdpa_graph.frontend.launching.signature import Signature
from sdpa_graph.frontend.planning.compilation import Compilation
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Backend

if TYPE_CHECKING:
    import torch

    from sdpa_graph.frontend.launching.torch_call import TorchCall

WORKSPACE_ALIGNMENT = 16

_DEVICE_ADVICE = {
    Backend.TRITON: 'move them, call build() with their GPU current, or use backend="reference"',
    Backend.INTERPRETER: "the interpreter runs on the CPU",
    Backend.REFERENCE: "move them, or call build() with their GPU current",
}


class Executor:
    """Keeps what the launches of one graph share. `views` are the keys of its buffers."""

    def __init__(self, compilation: Compilation, views: Sequence[GraphTensor]) -> None:
        self.compilation, self._views = compilation, views
        self.largest_workspace = 0  # of those that callers have been told of

    @cached_property
    def signature(self) -> Signature:
        return Signature(self.compilation.inferred, self._views)

    @cached_property
    def _overridden(self) -> OverriddenPlans:
        return OverriddenPlans(self.compilation, self._views)

    @cached_property
    def _torch_call(self) -> TorchCall:
        from sdpa_graph.frontend.launching.torch_call import TorchCall

        return TorchCall(self.signature)

    def sized(self, plan: ExecutionPlan, overrides: Overrides) -> Sized:
        reshaped = overrides and self._overridden.sized(plan, overrides, (*plan.executables,))
        return reshaped or Sized(self.signature, plan.executables, plan.workspace_bytes)

    def workspace_bytes(self, plan: ExecutionPlan, overrides: Overrides) -> int:
        size = self.sized(plan, overrides).workspace_bytes
        self.largest_workspace = max(self.largest_workspace, size)
        return size

    def call(
        self, plan: ExecutionPlan, tensors: Mapping[str, object], handle: int | None
    ) -> dict[str, torch.Tensor]:
        """Builds if need be, allocates what `tensors` lacks, and returns the outputs."""
        torch_call = self._torch_call
        given, device = torch_call.checked(tensors, plan.backend)
        if device not in plan.executables:
            torch_call.build(plan, device)
            if device not in plan.executables:
                raise _wrong_device(plan, device)
        outputs, workspace = torch_call.allocated(
            given, plan.executables[device].workspace_bytes, device, stream_of(handle, device)
        )
        self.launch(plan, (), (), given | outputs, workspace, handle, torch_call.ends(given))
        return outputs

    def launch(
        self,
        plan: ExecutionPlan,
        overrides: Overrides,
        substitutes: Sequence[ExecutionPlan],
        pack: Mapping[Any, Any],
        workspace: object,
        handle: int | None,
        ends: Iterable[tuple[int, int]] = (),
    ) -> None:
        """`substitutes` may run if the workspace is too small. `ends` bound ragged tensors."""
        reshaped = overrides and self._overridden.sized(plan, overrides, (*plan.executables,))
        executables: Mapping[int, Executable]
        if reshaped:
            signature, executables, substitutes = reshaped.signature, reshaped.executables, ()
        else:
            signature, executables = self.signature, plan.executables
        addresses, device = signature.bind(pack)
        for position, end in ends:
            addresses[~position] = min(addresses[~position], end)
        if device is None:
            device = next(iter(executables))
        executable = executables.get(device)
        if executable is None:
            raise _wrong_device(plan, device)

        start, needed = 0, executable.workspace_bytes
        # Locating takes time, and any GPU tensor will do for a plan that needs no workspace.
        if needed or not (workspace is None or getattr(workspace, "is_cuda", False)):
            start, home, size = (
                (0, None, 0) if workspace is None else locate(workspace, "workspace")
            )
            if size is None:  # an address is only as large as the caller has been told to make it
                size = self.largest_workspace if reshaped else needed
            if size < needed:
                executable = self._fitting(plan, overrides, substitutes, device, size)
            if executable.workspace_bytes:
                _check_workspace(start, home, device)
                signature.keep_apart(addresses, start, executable.workspace_bytes)
        executable.run(addresses, start, stream_of(handle, device))

    def _fitting(
        self,
        plan: ExecutionPlan,
        overrides: Overrides,
        substitutes: Sequence[ExecutionPlan],
        device: int,
        size: int,
    ) -> Executable:
        """For a workspace that is too small: a built substitute, or else the plan's frugal form."""
        for other in substitutes:
            if device in other.executables and other.executables[device].workspace_bytes <= size:
                return other.executables[device]
        if self.sized(plan.frugal, overrides).workspace_bytes <= size:
            reshaped = (
                self._overridden.sized(plan.frugal, overrides, (device,)) if overrides else None
            )
            if reshaped is None:
                plan.frugal.build(device)
            executable = (reshaped or plan.frugal).executables[device]
            if executable.workspace_bytes <= size:  # building may have changed the plan
                return executable
        raise ValueError(
            f"the workspace has {size} bytes, but the plan needs "
            f"{self.sized(plan, overrides).workspace_bytes}: "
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
