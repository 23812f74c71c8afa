"""The custom ops of block scaling, and their autograd. Eager calls skip the dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from sdpa_graph.nodes.int8_attention import BLOCK_PORTS, KEY_BLOCK
from sdpa_graph.pytorch.calls import seeds
from sdpa_graph.pytorch.calls.call import (
    OF_KEYS,
    SAVED_RESULTS,
    SHIFTS,
    Call,
    Tensors,
    gradient_name,
)
from sdpa_graph.pytorch.fp8 import quantisers
from sdpa_graph.pytorch.fp8.block import launches
from sdpa_graph.pytorch.fp8.launches import empty_cast
from sdpa_graph.pytorch.fp8.ranks import Ranks
from sdpa_graph.pytorch.fp8.recipe import E4M3
from sdpa_graph.pytorch.ops import autograd, dispatch, flops
from sdpa_graph.pytorch.ops.interception import define_op, needs_dispatcher, profiled
from sdpa_graph.pytorch.ops.launches import empty_gradients, empty_results
from sdpa_graph.pytorch.ops.schema import CALL_SCHEMA, as_call, count_flops, op_arguments
from sdpa_graph.pytorch.runtime.replay import replayed

FORWARD, BACKWARD = "sdpa_graph::block_attention", "sdpa_graph::block_attention_backward"
_OPERANDS = ("q", "q_descale", "score_offset", *OF_KEYS, "key_mean")


def attend(
    call: Call, fp8_backward: bool, ranks: Ranks = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """O, and the log-sum-exp if the call returns it."""
    tensors = call.tensors.values()
    if ranks is None and needs_dispatcher(tensors):
        autograd.refuse_transforms(tensors)
        o, lse, *_ = attention_op(fp8_backward, *op_arguments(call))
        return o, lse if call.options.return_lse else None
    forward = partial(_forward, call, ranks=ranks)
    if not autograd.needs_grad(tensors):
        results = forward(False)
        return results["o"], results.get("lse")
    apply = autograd.apply_directly if ranks is None else autograd.apply
    gradients = partial(backward_of(fp8_backward), ranks=ranks)
    return apply(partial(forward, fp8_backward), gradients, call, *tensors)


def backward_of(fp8_backward: bool) -> Callable[..., Tensors]:
    return _backward if fp8_backward else launches.wide_backward


def _forward(call: Call, for_backward: bool, ranks: Ranks = None) -> Tensors:
    if ranks is None:
        return replayed(launches.forward, call, for_backward)
    return launches.forward(call, for_backward, ranks)


def _with_values_as(dtype: torch.dtype, tensors: Tensors) -> Tensors:
    """V in e4m3 crosses the ops as bytes, which every tool of torch's can handle."""
    if "v" not in tensors or tensors["v"].dtype == dtype:
        return tensors
    return tensors | {"v": tensors["v"].view(dtype)}


def _result_names(call: Call, fp8_backward: bool) -> tuple[str, ...]:
    names = SAVED_RESULTS if call.options.return_lse else ("o",)
    return (*names, *SHIFTS, *_OPERANDS) if fp8_backward else names


def _listed(call: Call, fp8_backward: bool, results: Tensors) -> list[torch.Tensor]:
    named = {name: results[name] for name in _result_names(call, fp8_backward)}
    return [*_with_values_as(torch.uint8, named).values(), seeds.used(call)]


def _run_forward(fp8_backward: bool, *arguments: Any) -> list[torch.Tensor]:
    """A program that was traced without gradients may be run with them, so this saves all."""
    call = as_call(*arguments)
    results = dispatch.unaliased(call, _forward(call, fp8_backward))
    # With a spare descale, no trace asks whether there is one block, which would tie it to a size.
    results |= {name: F.pad(results[name], (0, 0, 0, 1)) for name in BLOCK_PORTS if fp8_backward}
    return _listed(call, fp8_backward, results)


def _fake_forward(fp8_backward: bool, *arguments: Any) -> list[torch.Tensor]:
    call = as_call(*arguments)
    operands = quantisers.empty_quantised_operands(_with_spare_block(call))
    operands |= {name: empty_cast(call.tensors[name], operands[name].dtype) for name in "kv"}
    results = empty_results(call.with_tensors(operands), for_backward=True)
    return _listed(call, fp8_backward, results | operands)


def _with_spare_block(call: Call) -> Call:
    tensors, options, (most_queries, most_keys, *others) = call
    longer = {name: F.pad(tensors[name], (0, 0, 0, KEY_BLOCK)) for name in "kv"}
    return Call(tensors | longer, options, (most_queries, most_keys + KEY_BLOCK, *others))


def _run_backward(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    call = as_call(*arguments)
    call = call._replace(tensors=_with_values_as(E4M3, call.tensors))
    return list(_direct_backward(call, wanted.split()).values())


def _fake_backward(wanted: str, *arguments: Any) -> list[torch.Tensor]:
    return list(empty_gradients(as_call(*arguments), wanted.split()).values())


def _direct_backward(call: Call, wanted: Sequence[str], ranks: Ranks = None) -> Tensors:
    if ranks is None:
        return replayed(launches.backward, call, tuple(wanted))
    return launches.backward(call, wanted, ranks)


def _backward(call: Call, wanted: Sequence[str], ranks: Ranks = None) -> Tensors:
    is_direct = ranks is not None or not needs_dispatcher(call.tensors.values())
    call = call._replace(tensors=_with_values_as(E4M3 if is_direct else torch.uint8, call.tensors))
    if is_direct:
        return profiled(BACKWARD, call.tensors.values(), _direct_backward, call, wanted, ranks)
    gradients = backward_op(" ".join(wanted), *op_arguments(call))
    return dict(zip(map(gradient_name, wanted), gradients, strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    fp8_backward, call = inputs[0], as_call(*inputs[1:])
    results = dict(zip(_result_names(call, fp8_backward), output[:-1], strict=True))
    ctx.has_lse = call.options.return_lse
    ctx.mark_non_differentiable(*output[2 if ctx.has_lse else 1 :])
    autograd.save(ctx, call, results | seeds.to_save(call, output[-1]), backward_of(fp8_backward))


def _gradients(ctx: Any, incoming: list[torch.Tensor | None]) -> tuple[Any, ...]:
    _, needs, *others = ctx.needs_input_grad
    d_o, d_lse = incoming[0], incoming[1] if ctx.has_lse else None
    return None, autograd.gradients(ctx, needs, d_o, d_lse), *[None] * len(others)


# The results of `_result_names` are followed by dropout's seed.
attention_op = define_op(
    FORWARD, _run_forward, _fake_forward, schema=f"(bool fp8_backward, {CALL_SCHEMA}) -> Tensor[]"
)
backward_op = define_op(
    BACKWARD, _run_backward, _fake_backward, schema=f"(str wanted, {CALL_SCHEMA}) -> Tensor[]"
)
attention_op.register_autograd(_gradients, setup_context=_save)
count_flops(torch.ops.sdpa_graph.block_attention, flops.of_forward)
count_flops(torch.ops.sdpa_graph.block_attention_backward, flops.of_backward)
