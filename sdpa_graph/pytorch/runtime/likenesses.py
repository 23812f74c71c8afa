"""How to allocate tensors that lie in memory as some others do."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from sdpa_graph.backends.torch_interop import Allocator
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.calls.call import Tensors

_Layout = tuple[Shape, Shape, int]  # shape, strides and offset


class Likeness(NamedTuple):
    name: str
    shape: Shape
    stride: Shape
    dtype: torch.dtype
    # For one that is not simply its storage: makes it, given the tensors before it.
    within: Callable[[Allocator, Tensors], torch.Tensor] | None


def likenesses_of(tensors: Tensors) -> list[Likeness]:
    """Tensors that share a storage will share one, which has the same attributes."""
    likenesses = []
    owners: dict[int, str] = {}
    for name, x in tensors.items():
        storage, shape, stride = x.untyped_storage(), tuple(x.shape), x.stride()
        within, size, layout = None, storage.nbytes(), (shape, stride, int(x.storage_offset()))
        if (owner := owners.setdefault(storage.data_ptr(), name)) != name:
            within = partial(_beside, owner, x.dtype, layout)
        elif x.nbytes != size or 0 in stride or vars(storage):
            within = partial(_in_new, size // x.itemsize, dict(vars(storage)), x.dtype, layout)
        likenesses.append(Likeness(name, shape, stride, x.dtype, within))
    return likenesses


def _in_new(
    size: int,
    attributes: dict[str, Any],
    dtype: torch.dtype,
    layout: _Layout,
    allocate: Allocator,
    _earlier: Tensors,
) -> torch.Tensor:
    whole = allocate((size,), (1,), dtype)
    vars(whole.untyped_storage()).update(attributes)
    return whole.as_strided_(*layout)


def _beside(
    owner: str, dtype: torch.dtype, layout: _Layout, _allocate: Allocator, earlier: Tensors
) -> torch.Tensor:
    """It is no view, or autograd would make a cycle in saving a view of its own result."""
    first = earlier[owner]
    if first.dtype != dtype:
        return first.new_empty(0, dtype=dtype).set_(first.untyped_storage(), layout[2], *layout[:2])
    return first.as_strided(*layout).detach()
