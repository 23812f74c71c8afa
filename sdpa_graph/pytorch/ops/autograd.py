"""What every kind of attention does for autograd: saving, gathering gradients, and refusing."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from sdpa_graph.backends.torch_private import (
    any_requires_grad,
    apply_without_functorch,
    has_dual_level,
    has_func_transform,
    is_batched,
    is_grad_tracking,
)
from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.call import Call, Results, Tensors, captured_name, gradient_name
from sdpa_graph.pytorch.calls.options import DIFFERENTIABLE, Options
from sdpa_graph.pytorch.ops import incoming_gradients

Forward = Callable[[], Tensors]  # gives "o", perhaps "lse", and whatever else backward needs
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


def needs_grad(tensors: Collection[torch.Tensor]) -> bool:
    """For a call that nothing intercepts, which leaves forward mode as the only transform."""
    if has_dual_level():
        refuse_transforms(tensors)
    return torch.is_grad_enabled() and any_requires_grad(*tensors)


def wanted_by(call: Call) -> list[str]:
    """The tensors whose gradients a backward through all of the call would ask for."""
    tensors, options, _ = call
    return [name for name, x in tensors.items() if x.requires_grad and _has_gradient(name, options)]


def _has_gradient(name: str, options: Options) -> bool:
    """A tensor that only `mask_mod` reads has none."""
    if name in DIFFERENTIABLE:
        return True
    return bool(options.mods) and name in map(captured_name, tracing.differentiable(options.mods))


def save(ctx: Any, call: Call, results: Tensors, backward: Backward) -> None:
    """A result replaces the input of its name, as an FP8 operand does the 16-bit one."""
    saved = call.tensors | results
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)
    ctx.saved_call = tuple(call.tensors), tuple(saved), call.options, call.integers, backward


def gradients(
    ctx: Any,
    needs: Sequence[bool],
    d_o: torch.Tensor | None,
    d_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    """One for each tensor of the call that was saved."""
    # Checkpointing lets these be read only once.
    backward = partial(_gradients, ctx.saved_call, ctx.saved_tensors, needs)
    return list(incoming_gradients.run_backward(backward, d_o, d_lse))


def _gradients(
    saved_call: tuple[Any, ...],
    saved_tensors: Sequence[torch.Tensor],
    needs: Sequence[bool],
    d_o: torch.Tensor | None,
    d_lse: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    inputs, saved, options, integers, run = saved_call
    tensors = dict(zip(saved, saved_tensors, strict=True))
    tensors["d_o"] = torch.zeros_like(tensors["o"]) if d_o is None else d_o
    if d_lse is not None:
        tensors["d_lse"] = d_lse
    wanted = [
        n for n, need in zip(inputs, needs, strict=True) if need and _has_gradient(n, options)
    ]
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


class _Attention(torch.autograd.Function):
    """Of every call that crosses no custom op: plain, in FP8, or in a ring."""

    @staticmethod
    def forward(
        ctx: Any, forward: Forward, backward: Backward, call: Call, *_tensors: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        results = forward()
        save(ctx, call, results, backward)
        return results["o"], results.get("lse")

    @staticmethod
    def backward(ctx: Any, *d_results: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *gradients(ctx, ctx.needs_input_grad[3:], *d_results)


# Each takes (forward, backward, call, *the call's tensors). The second may run under no transform.
apply: Callable[..., Results] = _Attention.apply
apply_directly: Callable[..., Results] = apply_without_functorch(_Attention)
