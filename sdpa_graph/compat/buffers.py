"""The torch tensors that the `Graph` wrapper allocates for a call."""

from collections.abc import Mapping, Sequence

import torch

from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.torch_interop import (
    Allocator,
    allocator,
    new_workspace,
    torch_layout,
)
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.launching.handles import get_stream
from sdpa_graph.frontend.launching.locations import locate
from sdpa_graph.frontend.launching.overridden_plans import Sized
from sdpa_graph.nodes.tensor import Tensor, span


def allocate(
    sized: Sized,
    given: Mapping[GraphTensor, object],
    outputs: Sequence[GraphTensor],
    workspace_bytes: int,
    handle: int | None,
) -> tuple[list[torch.Tensor], torch.Tensor | None]:
    """The outputs and a workspace, on the device of the given buffers and the handle's stream."""
    new = allocator(_device(sized, given), None if handle is None else get_stream(handle))
    layouts = {slot.view: slot.tensor for slot in sized.signature.slots}
    return [_empty(layouts[output], new) for output in outputs], new_workspace(workspace_bytes, new)


def _device(sized: Sized, given: Mapping[GraphTensor, object]) -> int:
    for slot in sized.signature.slots:
        if given.get(slot.view) is not None and not slot.tensor.is_pass_by_value:
            _, device, _ = locate(given[slot.view], slot.label)
            if device is not None:
                return device
    return next(iter(sized.executables), CPU)


def _empty(tensor: Tensor, new: Allocator) -> torch.Tensor:
    dim, stride, dtype = torch_layout(tensor)
    elements = span(dim, stride)
    if tensor.is_ragged:  # its batch stride is unused, and so need not leave room for anything
        sequence = max(size * step for size, step in zip(dim[1:], stride[1:], strict=True))
        elements = max(elements, dim[0] * sequence)
    memory = new((elements,), (1,), dtype)
    # A view could not be changed in place once a custom autograd function had returned it.
    return memory.set_(memory.untyped_storage(), 0, dim, stride)
