"""Launches a built graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sdpa_graph.backends import Executable
from sdpa_graph.backends.devices import current_stream, device_name
from sdpa_graph.frontend.launching.handles import get_stream
from sdpa_graph.frontend.launching.memory import locate
from sdpa_graph.frontend.launching.overrides import Layouts, Overrides, Uids, read_overrides
from sdpa_graph.frontend.launching.reshaping import Reshaper, Sized
from sdpa_graph.frontend.launching.signature import Pack, Signature, as_pack
from sdpa_graph.frontend.planning.compilation import LifeCycle
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Backend
from sdpa_graph.nodes.tensor import Shape

if TYPE_CHECKING:
    import torch

    from sdpa_graph.frontend.launching.torch_call import TorchCall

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
        self._reshaper: Reshaper | None = None
        self._torch_call: TorchCall | None = None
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
        overrides = read_overrides(override_uids, override_shapes, override_strides)
        size = self._sized(self._plan_at(index), overrides).workspace_bytes
        self._largest_workspace = max(self._largest_workspace, size)
        return size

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
        which only the start counts: layouts are the declared ones, or the overrides.
        """
        if not self._plans or not self._plans[self._selected_index].executables:
            raise RuntimeError(
                "the graph has no built plan: call build() first, and again after any change"
            )
        overrides = read_overrides(override_uids, override_shapes, override_strides)
        pack = as_pack(tensor_to_device_buffer, tensor_uids)
        plan = self._plans[self._selected_index]
        self._launch(plan, overrides, self._plans, pack, workspace, handle)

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
        overrides = read_overrides(override_uids, override_shapes, override_strides)
        pack = as_pack(tensor_to_device_buffer, tensor_uids)
        self._launch(plan, overrides, (), pack, workspace, handle)

    def __call__(
        self, /, *, handle: int | None = None, **tensors: torch.Tensor | float
    ) -> dict[str, torch.Tensor]:
        """Runs on torch tensors given by name, and returns the outputs by name.

        Builds on first use, and allocates the workspace and the outputs that are not passed in.
        """
        plan = self._selected_plan()
        if self._torch_call is None:
            from sdpa_graph.frontend.launching.torch_call import TorchCall

            self._torch_call = TorchCall(self._signature())
        given, device = self._torch_call.checked(tensors, plan.backend)
        if device not in plan.executables:
            self._torch_call.build(plan, device)
            if device not in plan.executables:
                raise _wrong_device(plan, device)
        outputs, workspace = self._torch_call.allocated(
            given, plan.executables[device].workspace_bytes, device, self._stream(handle, device)
        )
        self._launch(plan, (), (), given | outputs, workspace, handle, self._torch_call.ends(given))
        return outputs

    def _signature(self) -> Signature:
        if self._known_signature is None:
            self._known_signature = Signature(self._inferred(), self._views)
        return self._known_signature

    def _sized(self, plan: ExecutionPlan, overrides: Overrides) -> Sized:
        reshaped = self._reshaped(plan, overrides, (*plan.executables,)) if overrides else None
        return reshaped or Sized(self._signature(), plan.executables, plan.workspace_bytes)

    def _reshaped(self, plan: ExecutionPlan, overrides: Overrides, devices: Shape) -> Sized | None:
        if self._reshaper is None:
            self._reshaper = Reshaper(self._declared(), self._views, self._targeting.target_name())
        return self._reshaper.sized(plan, overrides, devices)

    def _launch(
        self,
        plan: ExecutionPlan,
        overrides: Overrides,
        substitutes: Sequence[ExecutionPlan],
        pack: Mapping[Any, Any],
        workspace: object,
        handle: int | None,
        ends: Iterable[tuple[int, int]] = (),
    ) -> None:
        reshaped = self._reshaped(plan, overrides, (*plan.executables,)) if overrides else None
        executables: Mapping[int, Executable]
        if reshaped is None:
            signature, executables = self._known_signature or self._signature(), plan.executables
        else:
            signature, executables, substitutes = reshaped.signature, reshaped.executables, ()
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
                size = self._largest_workspace if reshaped else needed
            if size < needed:
                executable = self._fitting(plan, overrides, substitutes, device, size)
            if executable.workspace_bytes:
                _check_workspace(start, home, device)
                signature.keep_apart(addresses, start, executable.workspace_bytes)
        executable.run(addresses, start, self._stream(handle, device))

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
        if self._sized(plan.frugal, overrides).workspace_bytes <= size:
            reshaped = self._reshaped(plan.frugal, overrides, (device,)) if overrides else None
            if reshaped is None:
                plan.frugal.build(device)
            executable = (reshaped or plan.frugal).executables[device]
            if executable.workspace_bytes <= size:  # building may have changed the plan
                return executable
        raise ValueError(
            f"the workspace has {size} bytes, but the plan needs "
            f"{self._sized(plan, overrides).workspace_bytes}: "
            "allocate get_workspace_size() bytes, giving it the same overrides if there are any"
        )

    def _stream(self, handle: int | None, device: int) -> int:
        handle = self._handle if handle is None else handle
        return current_stream(device) if handle is None else get_stream(handle)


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
