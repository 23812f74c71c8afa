"""Brings the gradients that reach a backward to the form that kernels read: dense and unbatched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from sdpa_graph.backends.torch_private import (
    add_legacy_batch_axis,
    is_batched,
    is_legacy_batched,
    remove_legacy_batch_axis,
)
from sdpa_graph.pytorch.runtime.storage import PLAIN_TENSORS, has_memory, is_freed, no_memory

Gradients = Sequence[torch.Tensor | None]
Backward = Callable[..., Gradients]

# `is_grads_batched` uses torch's earlier vmap, whose tensors do not say which of these they have.
_LEGACY_LEVELS = range(63, 0, -1)


def run_backward(backward: Backward, *incoming: torch.Tensor | None) -> Gradients:
    """`backward(*incoming)`, once for each example if they are batched, as for a Jacobian."""
    if torch.compiler.is_compiling():
        return backward(*incoming)
    for x in incoming:
        if _is_unreadable(x):
            break
    else:
        return backward(*incoming)
    given = [x for x in incoming if x is not None]
    if any(map(is_batched, given)):
        return _Mapped.apply(backward, *incoming)  # type: ignore[no-any-return, no-untyped-call]
    if any(map(is_legacy_batched, given)):
        return _over_legacy_batch(backward, incoming)
    return backward(*(_dense(x) if x is not None and _is_unreadable(x) else x for x in incoming))


def _is_unreadable(x: torch.Tensor | None) -> bool:
    """A subclass answers for itself, through the dispatcher."""
    return x is not None and type(x) in PLAIN_TENSORS and not (has_memory(x) or x.is_meta)


def _dense(x: torch.Tensor) -> torch.Tensor:
    if x.layout is not torch.strided:
        return x.to_dense()
    if is_freed(x):
        raise no_memory("the incoming gradient", x)
    return x.clone()


def _stacked(backward: Backward, count: int, batches: Sequence[Gradients]) -> Gradients:
    if count == 0:
        raise ValueError("the batch of incoming gradients is empty")
    examples = [run_backward(backward, *example) for example in zip(*batches, strict=True)]
    return [None if each[0] is None else torch.stack(each) for each in zip(*examples, strict=True)]


def _over_legacy_batch(backward: Backward, incoming: Gradients) -> Gradients:
    """Takes off the innermost level. A tensor that lacks it gets an axis of the size asked for."""
    given = [x for x in incoming if x is not None]
    sizes = (
        (level, len(remove_legacy_batch_axis(x, level, 0, 0)))
        for level in _LEGACY_LEVELS
        for x in given
    )
    level, count = next((size for size in sizes if size[1]), (1, 0))
    batches = [
        [None] * count if x is None else remove_legacy_batch_axis(x, level, count, 0).unbind()
        for x in incoming
    ]
    results = _stacked(backward, count, batches)
    return [None if x is None else add_legacy_batch_axis(x, 0, level) for x in results]


class _Mapped(torch.autograd.Function):
    """Only its rule for `torch.vmap` is run, which is the public way to see through that."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], backward: Backward, *incoming: torch.Tensor | None
    ) -> tuple[Gradients, Sequence[int | None]]:
        batches = [
            [x] * info.batch_size if x is None or axis is None else x.unbind(axis)
            for x, axis in zip(incoming, axes[1:], strict=True)
        ]
        results = _stacked(backward, info.batch_size, batches)
        return tuple(results), tuple(None if x is None else 0 for x in results)
