"""The custom ops and their autograd. Plain eager calls skip the dispatcher to save time."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch

from sdpa_graph.pytorch import launches
from sdpa_graph.pytorch.autograd import gradients, refuse_transforms, save
from sdpa_graph.pytorch.call import (
    Call,
    Options,
    Results,
    Tensors,
    gradient_name,
)

CALL_SCHEMA = (
    "Tensor[] tensors, str names, SymInt[] integers, ScalarType dtype, float? scale, "
    "float dropout_p, int? left, int? right, bool bottom_right, float? softcap, bool alibi, "
    "bool deterministic, str mods, str backend"
)
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_intercepted() -> bool:
    """Whether a compiler, a tracer or a mode is watching torch's ops."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def needs_dispatcher(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether anything could tell a direct launch from a call of the op."""
    if is_intercepted():
        return True
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_neg():  # whose memory holds the negatives
            return True
    return tensor.is_meta


def attend(call: Call, run: Callable[[Call], Results] = launches.forward) -> Results:
    """O and the log-sum-exp, recorded for autograd. `run` computes them where no op is needed."""
    tensors = call.tensors.values()
    if needs_dispatcher(tensors):
        refuse_transforms(tensors)
        return attention_op(*op_arguments(call))  # type: ignore[no-any-return]
    return record(run, call, *tensors) if is_recorded(tensors) else run(call)


def is_recorded(tensors: Collection[torch.Tensor]) -> bool:
    refuse_transforms(tensors)
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def forward(call: Call) -> Tensors:
    """Returns "o" and "lse". Call it where autograd does not record."""
    is_direct = not needs_dispatcher(call.tensors.values())
    o, lse = launches.forward(call) if is_direct else attention_op(*op_arguments(call))
    return {"o": o, "lse": lse}


def backward(call: Call, wanted: Sequence[str]) -> Tensors:
    """Returns "d_<name>" for each name that is wanted, and in FP8 "amax_dP"."""
    if not needs_dispatcher(call.tensors.values()):
        return launches.backward(call, wanted)
    names = [gradient_name(name) for name in wanted] + ["amax_dP"]
    return dict(zip(names, backward_op(" ".join(wanted), *op_arguments(call)), strict=False))


def op_arguments(call: Call) -> tuple[Any, ...]:
    return list(call.tensors.values()), " ".join(call.tensors), list(call.integers), *call.options


def as_call(tensors: list[torch.Tensor], names: str, integers: list[int], *options: Any) -> Call:
    return Call(dict(zip(names.split(), tensors, strict=True)), Options(*options), tuple(integers))


@torch.library.custom_op(
    "sdpa_graph::attention", mutates_args=(), schema=f"({CALL_SCHEMA}) -> (Tensor, Tensor)"
)
def attention_op(*arguments: Any) -> Results:
    return launches.forward(as_call(*arguments))


@attention_op.register_fake
def _(*arguments: Any) -> Results:
    return launches.empty_results(as_call(*arguments))


@torch.library.custom_op(
    "sdpa_graph::attention_backward",
    mutates_args=(),
    schema=f"(str wanted, {CALL_SCHEMA}) -> Tensor[]",
)
def backward_op(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    return list(launches.backward(as_call(*arguments), wanted.split()).values())


@backward_op.register_fake
def _(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    return list(launches.empty_gradients(as_call(*arguments), wanted.split()).values())


def _save_op(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    save(ctx, as_call(*inputs), {"o": output[0], "lse": output[1]})


def _op_gradients(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
    needs, *others = ctx.needs_input_grad
    return gradients(ctx, backward, needs, *incoming), *[None] * len(others)


attention_op.register_autograd(_op_gradients, setup_context=_save_op)


class _DirectAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[[Call], Results], call: Call, *_tensors: torch.Tensor
    ) -> Results:
        o, lse = run(call)
        save(ctx, call, {"o": o, "lse": lse})
        return o, lse

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *gradients(ctx, backward, ctx.needs_input_grad[2:], *incoming)


# `apply` less its Python wrapper, which is there for functorch and takes several microseconds.
record: Callable[..., Results] = super(torch.autograd.Function, _DirectAttention).apply
