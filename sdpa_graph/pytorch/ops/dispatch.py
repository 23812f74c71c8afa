"""The custom ops and their autograd. Plain eager calls skip the dispatcher to save time."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from sdpa_graph.backends.torch_private import (
    any_requires_grad,
    has_dispatch_mode,
    has_func_transform,
    has_function_mode,
    has_jit_trace,
    has_profiler,
    profiler_event,
)
from sdpa_graph.pytorch.calls import seeds
from sdpa_graph.pytorch.calls.call import (
    Call,
    Options,
    Results,
    Tensors,
    gradient_name,
)
from sdpa_graph.pytorch.calls.deferred_checks import settled
from sdpa_graph.pytorch.ops import flops, incoming_gradients, launches
from sdpa_graph.pytorch.ops.autograd import gradients, refuse_transforms, save
from sdpa_graph.pytorch.ops.launches import Outputs
from sdpa_graph.pytorch.runtime.storage import PLAIN_TENSORS, has_memory

CALL_SCHEMA = (
    "Tensor[] tensors, str names, SymInt[] integers, ScalarType dtype, Scalar? scale, "
    "Scalar dropout_p, SymInt? left, SymInt? right, bool bottom_right, Scalar? softcap, "
    "bool alibi, bool deterministic, str mods, str backend, bool returns_lse"
)
FORWARD, BACKWARD = "sdpa_graph::attention", "sdpa_graph::attention_backward"

Result = TypeVar("Result")


def is_intercepted() -> bool:
    """Whether a compiler, a tracer or a mode is watching torch's ops."""
    return bool(
        torch.compiler.is_compiling()
        or has_dispatch_mode()
        or has_function_mode()
        or has_func_transform()
        or has_jit_trace()
    )


def needs_dispatcher(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether anything could tell a direct launch from a call of the op."""
    if is_intercepted():
        if not torch.compiler.is_compiling():
            flops.inform_running_counters()
        return True
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_neg():  # whose memory holds the negatives
            return True
        if not has_memory(tensor):
            return True
    return tensor.is_meta


def profiled(
    op: str, tensors: Iterable[torch.Tensor], run: Callable[..., Result], *arguments: Any
) -> Result:
    """`run(*arguments)`, which skips the dispatcher, with the event that `op` would have had."""
    if not has_profiler():
        return run(*arguments)
    with profiler_event(op, list(tensors)):
        return run(*arguments)


def attend(call: Call) -> Results:
    """O and the log-sum-exp, recorded for autograd."""
    tensors = call.tensors.values()
    if needs_dispatcher(tensors):
        refuse_transforms(tensors)
        o, lse, *_ = attention_op(*op_arguments(call))
    elif is_recorded(tensors):
        o, lse = record(partial(launches.forward, call, for_backward=True), call, *tensors)
    else:
        o, lse, *_ = launches.forward(call)
    return o, lse


def is_recorded(tensors: Collection[torch.Tensor]) -> bool:
    refuse_transforms(tensors)
    return torch.is_grad_enabled() and any_requires_grad(*tensors)


def forward(call: Call) -> Tensors:
    """Returns the SAVED_RESULTS. Call it where autograd does not record."""
    if needs_dispatcher(call.tensors.values()):
        return launches.named(attention_op(*op_arguments(call))[:-1])
    return launches.named(profiled(FORWARD, call.tensors.values(), launches.forward, call, True))


def backward(call: Call, wanted: Sequence[str]) -> Tensors:
    """Returns "d_<name>" for each name that is wanted, and in FP8 "amax_dP"."""
    if not needs_dispatcher(call.tensors.values()):
        return profiled(BACKWARD, call.tensors.values(), launches.backward, call, wanted)
    names = [gradient_name(name) for name in wanted] + ["amax_dP"]
    return dict(zip(names, backward_op(" ".join(wanted), *op_arguments(call)), strict=False))


def op_arguments(call: Call) -> tuple[Any, ...]:
    return list(call.tensors.values()), " ".join(call.tensors), list(call.integers), *call.options


def as_call(tensors: list[torch.Tensor], names: str, integers: list[int], *options: Any) -> Call:
    named = dict(zip(names.split(), tensors, strict=True))
    return settled(Call(named, Options(*options), tuple(integers)))


def unaliased(call: Call, o: torch.Tensor, lse: torch.Tensor, residual: torch.Tensor) -> Outputs:
    """An op's results must not share a storage."""
    return o, lse, residual.clone() if call.options.returns_lse else residual


def count_flops(op: object, count: Callable[[Call], int]) -> None:
    """For one of `torch.ops` whose schema ends with CALL_SCHEMA."""
    first = -len(CALL_SCHEMA.split(","))
    flops.register(op, lambda *arguments, **_: count(as_call(*arguments[first:])))


# A program that was traced without gradients may be run with them, so it always saves everything.
@torch.library.custom_op(
    FORWARD, mutates_args=(), schema=f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def attention_op(*arguments: Any) -> Outputs:
    call = as_call(*arguments)
    return *unaliased(call, *launches.forward(call, for_backward=True)), seeds.used(call)


@attention_op.register_fake
def _(*arguments: Any) -> Outputs:
    call = as_call(*arguments)
    return *launches.empty_results(call, for_backward=True), seeds.used(call)


@torch.library.custom_op(
    BACKWARD, mutates_args=(), schema=f"(str wanted, {CALL_SCHEMA}) -> Tensor[]"
)
def backward_op(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    return list(launches.backward(as_call(*arguments), wanted.split()).values())


@backward_op.register_fake
def _(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    return list(launches.empty_gradients(as_call(*arguments), wanted.split()).values())


@torch.library.impl(BACKWARD, "Batched")
def _(wanted: str, tensors: list[torch.Tensor], *arguments: Any) -> list[torch.Tensor | None]:
    """A compiled backward hands the op the batch of `is_grads_batched` as it is."""
    return list(
        incoming_gradients.run_backward(lambda *x: backward_op(wanted, x, *arguments), *tensors)
    )


def _save_op(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    call = as_call(*inputs)
    ctx.mark_non_differentiable(*output[2:])
    save(ctx, call, launches.named(output[:-1]) | seeds.to_save(call, output[-1]))


def _op_gradients(ctx: Any, *d_results: torch.Tensor | None) -> tuple[Any, ...]:
    needs, *others = ctx.needs_input_grad
    return gradients(ctx, backward, needs, *d_results[:2]), *[None] * len(others)


attention_op.register_autograd(_op_gradients, setup_context=_save_op)
count_flops(torch.ops.sdpa_graph.attention, flops.of_forward)
count_flops(torch.ops.sdpa_graph.attention_backward, flops.of_backward)


class _DirectAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: Callable[[], Outputs], call: Call, *_tensors: torch.Tensor
    ) -> Results:
        o, lse, residual = run()
        save(ctx, call, {"o": o, "lse": lse, "lse_residual": residual})
        return o, lse

    @staticmethod
    def backward(ctx: Any, *d_results: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *gradients(ctx, backward, ctx.needs_input_grad[2:], *d_results)


# `apply` less its Python wrapper, which is there for functorch and takes several microseconds.
record: Callable[..., Results] = super(torch.autograd.Function, _DirectAttention).apply
