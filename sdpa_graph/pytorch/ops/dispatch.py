"""Runs a `Call`, directly or through the custom ops, which this defines with their autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from sdpa_graph.pytorch.calls import seeds
from sdpa_graph.pytorch.calls.call import (
    SAVED_RESULTS,
    Call,
    Results,
    Tensors,
    gradient_name,
    has_int8_scores,
)
from sdpa_graph.pytorch.ops import autograd, flops, launches
from sdpa_graph.pytorch.ops.incoming_gradients import run_backward
from sdpa_graph.pytorch.ops.interception import define_op, needs_dispatcher, profiled
from sdpa_graph.pytorch.ops.schema import CALL_SCHEMA, as_call, count_flops, op_arguments

Outputs = tuple[torch.Tensor, ...]

FORWARD, BACKWARD = "sdpa_graph::attention", "sdpa_graph::attention_backward"


def attend(call: Call) -> Results:
    """O and the log-sum-exp, which autograd can differentiate."""
    tensors = call.tensors.values()
    if needs_dispatcher(tensors):
        autograd.refuse_transforms(tensors)
        o, lse, *_ = attention_op(*op_arguments(call))
    elif autograd.needs_grad(tensors):
        run = partial(launches.forward, call, for_backward=True)
        o, lse = autograd.apply_directly(run, backward, call, *tensors)
    else:
        o, lse, *_ = launches.forward(call).values()
    return o, lse


def forward(call: Call) -> Tensors:
    """Returns what backward needs, unseen by autograd, for a caller that has its own function."""
    if not needs_dispatcher(call.tensors.values()):
        return profiled(FORWARD, call.tensors.values(), launches.forward, call, True)
    op = int8_attention_op if has_int8_scores(call.tensors) else attention_op
    return dict(zip(launches.result_names(call, True), op(*op_arguments(call)), strict=False))


def backward(call: Call, wanted: Sequence[str]) -> Tensors:
    """Returns "d_<name>" for each name that is wanted, and in FP8 "amax_dP"."""
    if not needs_dispatcher(call.tensors.values()):
        return profiled(BACKWARD, call.tensors.values(), launches.backward, call, wanted)
    names = [gradient_name(name) for name in wanted] + ["amax_dP"]
    return dict(zip(names, backward_op(" ".join(wanted), *op_arguments(call)), strict=False))


def unaliased(call: Call, results: Tensors) -> Tensors:
    """An op's results must not share a storage."""
    if not call.options.return_lse:
        return results
    return results | {"lse_residual": results["lse_residual"].clone()}


def _run_forward(*arguments: Any) -> Outputs:
    """A program that was traced without gradients may be run with them, so this saves all."""
    call = as_call(*arguments)
    results = launches.forward(call, for_backward=True)
    return *unaliased(call, results).values(), seeds.used(call)


def _fake_forward(*arguments: Any) -> Outputs:
    call = as_call(*arguments)
    return *launches.empty_results(call, for_backward=True).values(), seeds.used(call)


def _run_int8_forward(*arguments: Any) -> list[torch.Tensor]:
    call = as_call(*arguments)
    return list(unaliased(call, launches.forward(call, for_backward=True)).values())


def _fake_int8_forward(*arguments: Any) -> list[torch.Tensor]:
    return list(launches.empty_results(as_call(*arguments), for_backward=True).values())


def _run_backward(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    return list(launches.backward(as_call(*arguments), wanted.split()).values())


def _fake_backward(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    return list(launches.empty_gradients(as_call(*arguments), wanted.split()).values())


def _batched_backward(
    wanted: str, tensors: list[torch.Tensor], *arguments: Any
) -> list[torch.Tensor | None]:
    """A compiled backward hands the op the batch of `is_grads_batched` as it is."""
    return list(run_backward(lambda *x: backward_op(wanted, x, *arguments), *tensors))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    call = as_call(*inputs)
    ctx.mark_non_differentiable(*output[2:])
    results = dict(zip(SAVED_RESULTS, output[:-1], strict=True))
    autograd.save(ctx, call, results | seeds.to_save(call, output[-1]), backward)


def _gradients(ctx: Any, *d_results: torch.Tensor | None) -> tuple[Any, ...]:
    needs, *others = ctx.needs_input_grad
    return autograd.gradients(ctx, needs, *d_results[:2]), *[None] * len(others)


attention_op = define_op(
    FORWARD,
    _run_forward,
    _fake_forward,
    schema=f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
int8_attention_op = define_op(
    "sdpa_graph::int8_attention",
    _run_int8_forward,
    _fake_int8_forward,
    schema=f"({CALL_SCHEMA}) -> Tensor[]",
)
backward_op = define_op(
    BACKWARD, _run_backward, _fake_backward, schema=f"(str wanted, {CALL_SCHEMA}) -> Tensor[]"
)
attention_op.register_autograd(_gradients, setup_context=_save)
torch.library.impl(BACKWARD, "Batched", _batched_backward)
count_flops(torch.ops.sdpa_graph.attention, flops.of_forward)
count_flops(torch.ops.sdpa_graph.int8_attention, flops.of_forward)
count_flops(torch.ops.sdpa_graph.attention_backward, flops.of_backward)
