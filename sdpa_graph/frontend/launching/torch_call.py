"""What `graph(...)` needs torch for: checking tensors against declarations, and allocating."""

from collections.abc import Iterator, Mapping

import torch

from sdpa_graph.backends.devices import CPU, device_name
from sdpa_graph.backends.torch_interop import (
    allocator,
    made_current,
    new_workspace,
    torch_dtype,
    torch_layout,
)
from sdpa_graph.escaping import printable
from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.frontend.launching.signature import Signature, Slot, listed
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Backend
from sdpa_graph.nodes.tensor import Shape, Tensor, matches_dim, span

Tensors = dict[str, torch.Tensor]


class TorchCall:
    def __init__(self, signature: Signature) -> None:
        if nameless := [slot for slot in signature.slots if not slot.has_own_name]:
            raise ValueError(
                f"graph(...) needs a name of its own for each of {listed(nameless)}: call set_name"
            )
        self._slots = signature.by_name
        self._layouts = {name: torch_layout(x.tensor) for name, x in self._slots.items()}
        self._ragged = {name: slot for name, slot in self._slots.items() if slot.is_ragged}
        self._required = {n: x for n, x in self._slots.items() if x.is_ragged or not x.is_output}
        self._outputs = [name for name, slot in self._slots.items() if slot.is_output]

    def checked(self, arguments: Mapping[str, object], backend: Backend) -> tuple[Tensors, int]:
        """The arguments as tensors, and the device to run on. One error lists every mismatch."""
        tensors, mismatches = {}, []
        home = device = None
        for name, value in arguments.items():
            if (slot := self._slots.get(name)) is None:
                known = ", ".join(self._slots)
                mismatches.append(f"the graph has no input or output {name!r}; it has {known}")
                continue
            tensors[name] = x = value if isinstance(value, torch.Tensor) else _scalar(slot, value)
            if slot.is_by_value:
                mismatches += _mismatches(slot, x, CPU)
                continue
            if device is None:
                device, home = x.get_device(), x.device if x.is_cuda or x.is_cpu else None
            if x.device != home or (x.shape, x.stride(), x.dtype) != self._layouts[name]:
                mismatches += _mismatches(slot, x, device)  # not every difference matters

        for name, slot in self._required.items():
            if name in tensors:
                continue
            if not slot.is_output:
                mismatches.append(f"the input {name!r} is missing")
            else:
                mismatches.append(
                    f"the output {name!r} is ragged, so its size is not known: pass it in"
                )
        if mismatches:
            raise ValueError("\n".join(map(printable, mismatches)))
        return tensors, _default_device(backend) if device is None else device

    def ends(self, given: Tensors) -> Iterator[tuple[int, int]]:
        """Each ragged tensor's position and bytes. It may be a view of a larger buffer."""
        for name, slot in self._ragged.items():
            x = given[name]
            yield slot.position, x.numel() and span(tuple(x.shape), x.stride()) * x.itemsize

    def allocated(
        self, given: Tensors, workspace_bytes: int, device: int, stream: int
    ) -> tuple[Tensors, torch.Tensor | None]:
        """Every output, and a workspace."""
        allocate = allocator(device, stream)
        outputs = {
            name: given[name] if name in given else allocate(*self._layouts[name])
            for name in self._outputs
        }
        return outputs, new_workspace(workspace_bytes, allocate)

    @staticmethod
    def build(plan: ExecutionPlan, device: int) -> None:
        with made_current(device):
            plan.build()


def _default_device(backend: Backend) -> int:
    on_gpu = backend is Backend.TRITON and torch.cuda.is_available()
    return torch.cuda.current_device() if on_gpu else CPU


def _scalar(slot: Slot, value: object) -> torch.Tensor:
    if not slot.tensor.is_pass_by_value:
        raise wrong_type(slot.name, "a torch tensor", value)
    is_float = slot.tensor.data_type.is_float
    if not isinstance(value, int | float if is_float else int):
        raise wrong_type(
            slot.name, f"a CPU tensor or {'a number' if is_float else 'an int'}", value
        )
    return torch.tensor(value, dtype=torch_dtype(slot.tensor.data_type), device="cpu")


def _mismatches(slot: Slot, tensor: torch.Tensor, device: int) -> Iterator[str]:
    declared, name = slot.tensor.in_bytes, slot.name
    dtype = torch_dtype(slot.tensor.data_type)
    if tensor.dtype is not dtype:
        yield f"{name} has dtype {tensor.dtype}, but is declared as {dtype}"

    shape, stride = tuple(tensor.shape), tensor.stride()
    if declared.is_ragged:
        if not _has_rows_of(tensor, declared):
            yield (
                f"{name} has shape {shape} and strides {stride}, "
                f"which is not how stride {declared.stride} lays out dim {declared.dim}"
            )
    elif not matches_dim(shape, declared.dim):
        yield f"{name} has shape {shape}, but is declared with dim {declared.dim}"
    elif stride != declared.stride:
        if _steps(shape, stride) != _steps(declared.dim, declared.stride):
            yield f"{name} has strides {stride}, but is declared with stride {declared.stride}"

    if declared.is_pass_by_value:
        if not tensor.is_cpu:
            yield f"{name} is on {tensor.device}, but is passed by value from the CPU"
    elif not (tensor.is_cuda or tensor.is_cpu):
        yield f"{name} is on {tensor.device}, which is neither a GPU nor the CPU"
    elif tensor.get_device() != device:
        yield f"{name} is on {tensor.device}, but the first tensor is on {device_name(device)}"


def _has_rows_of(tensor: torch.Tensor, declared: Tensor) -> bool:
    """A flat buffer will do for a ragged tensor. Any other must have the declared strides."""
    steps = {step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1}
    return steps <= {1} or steps <= set(declared.stride)


def _steps(shape: Shape, stride: Shape) -> list[int]:
    return [step for size, step in zip(shape, stride, strict=True) if size != 1]
