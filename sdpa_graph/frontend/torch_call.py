"""What `graph(...)` needs torch for: checking tensors against declarations, and allocating."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

from sdpa_graph.backends.torch_interop import on_stream, torch_dtype, torch_stride
from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.frontend.dlpack import CPU
from sdpa_graph.frontend.plans import device_name
from sdpa_graph.frontend.signature import Signature, Slot
from sdpa_graph.frontend.targeting import Backend
from sdpa_graph.nodes.tensor import Shape, Tensor, matches_dim

Tensors = dict[str, torch.Tensor]


def checked(
    signature: Signature, arguments: Mapping[str, object], backend: Backend
) -> tuple[Tensors, int]:
    """The arguments as tensors, and the device to run on. One error lists every mismatch."""
    if signature.nameless:
        listed = ", ".join(f"{s.label} (uid {s.tensor.uid})" for s in signature.nameless)
        raise ValueError(f"graph(...) needs a name of its own for each of {listed}: call set_name")
    slots = signature.by_name
    tensors = {
        name: _as_tensor(slots[name], value) for name, value in arguments.items() if name in slots
    }
    resident = (t for name, t in tensors.items() if not slots[name].tensor.is_pass_by_value)
    first = next(resident, None)
    device = _default_device(backend) if first is None else first.get_device()

    mismatches = [
        f"the graph has no input or output {name!r}; it has {', '.join(slots)}"
        for name in arguments
        if name not in slots
    ]
    for name, slot in slots.items():
        if name in tensors:
            mismatches += _mismatches(slot, tensors[name], device)
        elif slot.is_output and slot.tensor.is_ragged:
            mismatches.append(
                f"the output {name!r} is ragged, so its size is not known: pass it in"
            )
        elif not slot.is_output:
            mismatches.append(f"the input {name!r} is missing")
    if mismatches:
        raise ValueError("\n".join(mismatches))
    return tensors, device


def outputs(signature: Signature, given: Tensors, device: int) -> Tensors:
    return {
        slot.name: given[slot.name] if slot.name in given else _empty(slot, device)
        for slot in signature.slots
        if slot.is_output
    }


def workspace(size: int, device: int) -> torch.Tensor | None:
    return torch.empty(size, dtype=torch.uint8, device=device_name(device)) if size else None


def current(device: int) -> AbstractContextManager[object]:
    return nullcontext() if device == CPU else torch.cuda.device(device)


def allocating_on(device: int, stream: int | None) -> AbstractContextManager[object]:
    """Torch reuses freed memory in the order of the stream that allocated it."""
    return nullcontext() if device == CPU or stream is None else on_stream(stream, device)


def _default_device(backend: Backend) -> int:
    on_gpu = backend is Backend.TRITON and torch.cuda.is_available()
    return torch.cuda.current_device() if on_gpu else CPU


def _empty(slot: Slot, device: int) -> torch.Tensor:
    return torch.empty_strided(
        slot.tensor.dim,
        torch_stride(slot.tensor.stride),
        dtype=torch_dtype(slot.tensor.data_type),
        device=device_name(device),
    )


def _as_tensor(slot: Slot, value: object) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not slot.tensor.is_pass_by_value:
        raise wrong_type(slot.name, "a torch tensor", value)
    is_float = slot.tensor.data_type.is_float
    if not isinstance(value, int | float if is_float else int):
        raise wrong_type(
            slot.name, f"a CPU tensor or {'a number' if is_float else 'an int'}", value
        )
    return torch.tensor(value, dtype=torch_dtype(slot.tensor.data_type), device="cpu")


def _mismatches(slot: Slot, tensor: torch.Tensor, device: int) -> Iterator[str]:
    declared, name = slot.tensor, slot.name
    dtype = torch_dtype(declared.data_type)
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
