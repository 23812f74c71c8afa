"""The FP8 custom ops and their autograd. As for `attention`, eager calls skip the dispatcher."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from sdpa_graph.backends import torch_private
from sdpa_graph.pytorch.calls import seeds
from sdpa_graph.pytorch.calls.call import Call, Results, Tensors, gradient_name
from sdpa_graph.pytorch.fp8 import launches
from sdpa_graph.pytorch.fp8.launches import MEASUREMENTS, RESULTS
from sdpa_graph.pytorch.fp8.ranks import Ranks, in_step
from sdpa_graph.pytorch.fp8.recipe import E4M3, OPERANDS, Recipe, State
from sdpa_graph.pytorch.fp8.scales import BACKWARD_NUMBERS
from sdpa_graph.pytorch.ops import autograd, dispatch, flops
from sdpa_graph.pytorch.ops.interception import define_op, needs_dispatcher, profiled
from sdpa_graph.pytorch.ops.launches import empty_gradients, empty_results
from sdpa_graph.pytorch.ops.schema import CALL_SCHEMA, as_call, count_flops, op_arguments, schema_of

_RECIPE = schema_of(Recipe)
FORWARD, BACKWARD = "sdpa_graph::fp8_attention", "sdpa_graph::fp8_attention_backward"


def attend(
    call: Call, recipe: Recipe, forward_scale: torch.Tensor, state: State, ranks: Ranks
) -> Results:
    """O and the log-sum-exp. Forward reads `forward_scale`, and backward advances `state`."""
    tensors = call.tensors.values()
    autograd.refuse_transforms(tensors)
    if ranks is None and needs_dispatcher(tensors):
        o, lse, *_ = attention_op(forward_scale, *state, *recipe, *op_arguments(call))
    else:
        forward = partial(_forward, call, recipe, forward_scale, ranks)
        apply = autograd.apply_directly if ranks is None else autograd.apply
        o, lse = apply(forward, partial(_backward, recipe, state, ranks), call, *tensors)
    return o, lse


def _unpacked(arguments: Sequence[Any]) -> tuple[Recipe, Call]:
    count = len(Recipe._fields)
    return Recipe(*arguments[:count]), as_call(*arguments[count:])


def _viewed(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """The FP8 operands cross the ops as bytes, which every tool of torch's can handle."""
    if tensors["q"].dtype == dtype:
        return tensors
    return tensors | {name: tensors[name].view(dtype) for name in OPERANDS}


def _forward(call: Call, recipe: Recipe, scale: torch.Tensor, ranks: Ranks) -> Tensors:
    with in_step(ranks):
        return launches.forward(call, recipe, scale, ranks)


def _run_forward(forward_scale: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    recipe, call = _unpacked(arguments[2:])
    found = _viewed(launches.forward(call, recipe, forward_scale), torch.uint8)
    return *dispatch.unaliased(call, found).values(), seeds.used(call)


def _fake_forward(forward_scale: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, ...]:
    _, call = _unpacked(arguments[2:])
    operands = _viewed(launches.empty_operands(call), torch.uint8)
    results = empty_results(call._replace(tensors=call.tensors | operands), for_backward=True)
    return *results.values(), *operands.values(), seeds.used(call)


def _run_backward(wanted: str, scale: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    recipe, call = _unpacked(arguments)
    call = call._replace(tensors=_viewed(call.tensors, E4M3))
    found = launches.backward(call, wanted.split(), recipe, scale)
    return [found[name] for name in _backward_results(wanted.split(), recipe)]


def _fake_backward(wanted: str, scale: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    recipe, call = _unpacked(arguments)
    found = empty_gradients(call, wanted.split())
    found |= {"backward": scale.new_empty(len(BACKWARD_NUMBERS)), "amax_dP": scale.new_empty(())}
    return [found[name] for name in _backward_results(wanted.split(), recipe)]


def _backward_results(wanted: Sequence[str], recipe: Recipe) -> list[str]:
    return [*map(gradient_name, wanted), *(MEASUREMENTS if recipe.fp8_backward else ())]


def _run_advance(*arguments: Any) -> None:
    amax_history, scale, step, backend, *recipe = arguments
    named = dict(zip(("forward", *MEASUREMENTS), step, strict=False))
    launches.advance(named, Recipe(*recipe), State(amax_history, scale), backend)


def _backward(
    recipe: Recipe, state: State, ranks: Ranks, call: Call, wanted: Sequence[str]
) -> Tensors:
    is_direct = ranks is not None or not needs_dispatcher(call.tensors.values())
    call = call._replace(tensors=_viewed(call.tensors, E4M3 if is_direct else torch.uint8))
    if is_direct:
        given = call, wanted, recipe, state.scale, ranks
        found = profiled(BACKWARD, call.tensors.values(), launches.backward, *given)
    else:
        results = backward_op(" ".join(wanted), state.scale, *recipe, *op_arguments(call))
        found = dict(zip(_backward_results(wanted, recipe), results, strict=True))
    step = {"forward": call.tensors["forward"]}
    step |= {name: found[name] for name in MEASUREMENTS if recipe.fp8_backward}
    if recipe.is_training and is_direct:
        with in_step(ranks):
            launches.advance(step, recipe, state, call.options.backend)
    elif recipe.is_training:
        advance_op(*state, list(step.values()), call.options.backend, *recipe)
    return found


def _save_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    state, (recipe, call) = State(*inputs[1:3]), _unpacked(inputs[3:])
    results = dict(zip(RESULTS, output[:-1], strict=True))
    ctx.mark_non_differentiable(*output[2:])
    # The state is not a saved tensor: it is meant to change before this backward runs.
    backward = partial(_backward, recipe, state, None)
    autograd.save(ctx, call, results | seeds.to_save(call, output[-1]), backward)
    for tensor in state:  # or a compiled backward would refuse to run after another call's
        for proxy in torch_private.proxies_of(tensor):
            torch_private.allow_changes(proxy)


def _op_gradients(ctx: Any, *incoming: torch.Tensor | None) -> tuple[Any, ...]:
    place = 1 + len(State._fields) + len(Recipe._fields)  # of the call's tensors
    gradients: list[Any] = [None] * len(ctx.needs_input_grad)
    gradients[place] = autograd.gradients(ctx, ctx.needs_input_grad[place], *incoming[:2])
    return tuple(gradients)


# The state is an argument only so that autograd can pass it on to `advance_op`. The RESULTS are
# followed by dropout's seed.
attention_op = define_op(
    FORWARD,
    _run_forward,
    _fake_forward,
    schema=f"(Tensor forward_scale, Tensor amax_history, Tensor next_scale, {_RECIPE}, "
    f"{CALL_SCHEMA}) -> ({', '.join(['Tensor'] * (len(RESULTS) + 1))})",
)
backward_op = define_op(
    BACKWARD,
    _run_backward,
    _fake_backward,
    schema=f"(str wanted, Tensor stored_scale, {_RECIPE}, {CALL_SCHEMA}) -> Tensor[]",
)
advance_op = define_op(
    "sdpa_graph::fp8_advance",
    _run_advance,
    lambda *_: None,
    mutates_args=("amax_history", "scale"),
    schema="(Tensor(a!) amax_history, Tensor(b!) scale, Tensor[] step, str backend, "
    f"{_RECIPE}) -> ()",
)
attention_op.register_autograd(_op_gradients, setup_context=_save_op)
count_flops(torch.ops.sdpa_graph.fp8_attention, flops.of_forward)
count_flops(torch.ops.sdpa_graph.fp8_attention_backward, flops.of_backward)
