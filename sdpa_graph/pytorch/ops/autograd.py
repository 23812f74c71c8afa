"""What every kind of attention does for autograd: saving, gathering gradients, and refusing."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from sdpa_graph.backends.torch_private import (
    has_dual_level,
    has_func_transform,
    is_batched,
    is_grad_tracking,
)
from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.call import (
    DIFFERENTIABLE,
    Call,
    Options,
    Tensors,
    captured_name,
    gradient_name,
)
from sdpa_graph.pytorch.ops import incoming_gradients

Backward = Callable[[Call, Sequence[str]], Tensors]


def refuse_transforms(tensors: Collection[torch.Tensor]) -> None:
    """A custom op would drop tangents in silence, and fail obscurely under the others."""
    if has_dual_level():
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise NotImplementedError("attention has no derivative for forward mode AD")
    if torch.compiler.is_compiling() or not has_func_transform():
        return
    for x in tensors:
        if is_batched(x):
            raise NotImplementedError(
                "attention cannot go under torch.vmap: make the mapped axis a batch axis instead"
            )
        if is_grad_tracking(x) and x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                "attention cannot be differentiated by torch.func: use torch.autograd.grad instead"
            )


def has_gradient(name: str, options: Options) -> bool:
    """A tensor that only `mask_mod` reads has none."""
    if name in DIFFERENTIABLE:
        return True
    return bool(options.mods) and name in map(captured_name, tracing.differentiable(options.mods))


def save(ctx: Any, call: Call, results: Tensors) -> None:
    """A result replaces the input of its name, as an FP8 operand does the 16-bit one."""
    saved = call.tensors | results
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    ctx.saved_call = tuple(call.tensors), tuple(saved), call.options, call.integers


def gradients(
    ctx: Any,
    run: Backward,
    needs: Sequence[bool],
    d_o: torch.Tensor | None,
    d_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    """One for each tensor of the call that was saved."""
    # Checkpointing lets these be read only once.
    backward = partial(_gradients, ctx.saved_call, ctx.saved_tensors, run, needs)
    return list(incoming_gradients.run_backward(backward, d_o, d_lse))


def _gradients(
    saved_call: tuple[Any, ...],
    saved_tensors: Sequence[torch.Tensor],
    run: Backward,
    needs: Sequence[bool],
    d_o: torch.Tensor | None,
    d_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    inputs, saved, options, integers = saved_call
    tensors = dict(zip(saved, saved_tensors, strict=True))
    tensors["d_o"] = torch.zeros_like(tensors["o"]) if d_o is None else d_o
    if d_lse is not None:
        tensors["d_lse"] = d_lse
    wanted = [n for n, need in zip(inputs, needs, strict=True) if need and has_gradient(n, options)]
    found = _run_backward(run, Call(tensors, options, integers), wanted)
    return [found.get(gradient_name(name)) for name in inputs]


def _run_backward(run: Backward, call: Call, wanted: Sequence[str]) -> Tensors:
    """Gradients that raise if they are differentiated.

    Torch's `once_differentiable` takes them for constants unless the incoming ones require a
    gradient, which would drop a gradient penalty in silence.
    """
    if not wanted:
        return {}
    if not torch.is_grad_enabled():
        return run(call, wanted)
    results = _LastDerivative.apply(run, call, wanted, *call.tensors.values())  # type: ignore[no-untyped-call]
    return dict(zip(map(gradient_name, wanted), results, strict=True))


class _LastDerivative(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Backward, call: Call, wanted: Sequence[str], *_tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        found = run(call, wanted)
        return tuple(found[gradient_name(name)] for name in wanted)

    @staticmethod
    def backward(ctx: Any, *_incoming: torch.Tensor) -> None:
        raise RuntimeError("cannot differentiate twice: attention has no second derivative")
