"""One FP8 forward and one FP8 backward, on real tensors.

Both only read the state, and `advance` follows backward with the whole step. So a forward that is
recomputed, or that no backward follows, leaves no trace.
"""

from collections.abc import Sequence

import torch

from sdpa_graph.pytorch.calls.call import SAVED_RESULTS, Call, Tensors
from sdpa_graph.pytorch.fp8 import calibration, graphs
from sdpa_graph.pytorch.fp8.graphs import GRADIENTS, Casting, cast_name
from sdpa_graph.pytorch.fp8.liveness import locators
from sdpa_graph.pytorch.fp8.ranks import Ranks, in_step, largest_of
from sdpa_graph.pytorch.fp8.recipe import E4M3, OPERANDS, ROWS, Recipe, State
from sdpa_graph.pytorch.fp8.scales import (
    BACKWARD_NUMBERS,
    BACKWARD_PORTS,
    FORWARD_NUMBERS,
    FORWARD_PORTS,
    vector_output,
)
from sdpa_graph.pytorch.ops import launches
from sdpa_graph.pytorch.runtime.cache import CachedGraph
from sdpa_graph.pytorch.runtime.storage import in_memory
from sdpa_graph.pytorch.symbolic import presently

# What forward returns. The operands are in FP8, and "forward" holds the FORWARD_NUMBERS.
RESULTS = (*SAVED_RESULTS, *OPERANDS, "forward")
# What an FP8 backward returns after the gradients. "backward" holds the BACKWARD_NUMBERS.
MEASUREMENTS = ("backward", "amax_dP")

_MEASURE = CachedGraph("fp8_measure", graphs.measure)
_QUANTISE_OPERANDS = CachedGraph("fp8_quantise_operands", graphs.quantise_operands)
_QUANTISE_GRADIENT = CachedGraph("fp8_quantise_gradient", graphs.quantise_gradient)
_DEQUANTISE_OPERANDS = CachedGraph("fp8_dequantise_operands", graphs.dequantise_operands)
_ADVANCE_HISTORY = CachedGraph("fp8_advance_history", graphs.advance_history)


def empty_cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the same order of axes, which results and gradients then take too."""
    layout = torch.preserve_format if presently(x.stride(3) == 1) else torch.contiguous_format
    return torch.empty_like(x, dtype=dtype, memory_format=layout)


def empty_operands(call: Call) -> Tensors:
    casts = {name: empty_cast(call.tensors[name], E4M3) for name in OPERANDS}
    return casts | {"forward": _empty_vector(casts["q"], FORWARD_NUMBERS)}


def forward(call: Call, recipe: Recipe, scale: torch.Tensor, ranks: Ranks = None) -> Tensors:
    results = empty_operands(call)
    casting, inputs = _measured(call, OPERANDS, recipe, scale, ranks)
    outputs = _casts(results, inputs) | vector_output(results["forward"])
    _QUANTISE_OPERANDS(casting, inputs | outputs, (), call.options.backend)

    numbers = results["forward"].unbind()
    tensors = call.tensors | {name: results[name] for name in OPERANDS}
    tensors |= zip(FORWARD_PORTS, numbers, strict=False)
    if ranks is not None:
        return ranks.forward(call._replace(tensors=tensors)) | results
    if recipe.fp8_backward:
        tensors["amax_s"] = numbers[FORWARD_NUMBERS.index("amax_s")]
    found = launches.forward(call._replace(tensors=tensors), for_backward=True)
    has_lengths = not tensors.keys().isdisjoint(("cu_seqlens_q", "seqlens_q", "seqlens_kv"))
    if has_lengths and recipe.is_training and recipe.reads_history("d_s"):
        # Bad lengths give NaN, and may have let dead rows into the amaxes.
        numbers[FORWARD_NUMBERS.index("amax_s")].add_(_nan_or_zero(found["lse"]))
    return found | results


def backward(
    call: Call, wanted: Sequence[str], recipe: Recipe, scale: torch.Tensor, ranks: Ranks = None
) -> Tensors:
    """The call has the RESULTS of forward in place of its own operands, and their gradients."""
    tensors = dict(call.tensors)
    numbers, call = tensors.pop("forward"), call._replace(tensors=tensors)
    needs_trial = recipe.fp8_backward and recipe.reads_history("d_s")
    # A trial run takes all the ranks.
    needs_trial = needs_trial and not calibration.has_history(scale, ["d_s"], ranks is not None)
    if ranks is not None:
        ranks.agree_on_backward(call, wanted, {"whether dS lacks a history": needs_trial})
    with in_step(ranks):
        if recipe.fp8_backward:
            return _backward_in_fp8(call, numbers, wanted, recipe, scale, ranks, needs_trial)
        return _attend_backward(_dequantised(call, numbers), wanted, ranks)


def advance(step: Tensors, recipe: Recipe, state: State, backend: str) -> None:
    """Advances the state. `step` has "forward", and the MEASUREMENTS if there are any."""
    new_history = torch.empty_like(state.amax_history)
    _ADVANCE_HISTORY(recipe, step | state._asdict() | {"new_history": new_history}, (), backend)
    # Unseen by autograd, as a checkpoint that Dynamo has traced saves the buffers as its inputs.
    state.amax_history.data.copy_(new_history)
    calibration.note_step(state.scale, ROWS if recipe.fp8_backward else OPERANDS)


def _backward_in_fp8(
    call: Call,
    forward_numbers: torch.Tensor,
    wanted: Sequence[str],
    recipe: Recipe,
    scale: torch.Tensor,
    ranks: Ranks,
    needs_trial: bool,
) -> Tensors:
    casting, inputs = _measured(call, GRADIENTS, recipe, scale, ranks)
    cast = {"d_o": empty_cast(call.tensors["d_o"], recipe.dtype("d_o"))}
    numbers = _empty_vector(scale, BACKWARD_NUMBERS)
    given = inputs | {"forward": forward_numbers} | _casts(cast, inputs) | vector_output(numbers)
    ports = dict(zip(BACKWARD_PORTS, numbers.unbind(), strict=False))
    ports |= zip(FORWARD_PORTS, forward_numbers.unbind(), strict=False)
    call = call._replace(tensors=call.tensors | cast | ports)

    def run() -> Tensors:
        _QUANTISE_GRADIENT(casting, given, (call.tensors["v"].shape[3],), call.options.backend)
        found = _attend_backward(call, wanted, ranks)
        return found | {"backward": numbers, "amax_dP": largest_of(ranks, found["amax_dP"])}

    if needs_trial:
        given["amax_dP"] = run()["amax_dP"]  # which is right whatever dS's scale was
    return run()


def _attend_backward(call: Call, wanted: Sequence[str], ranks: Ranks) -> Tensors:
    return launches.backward(call, wanted) if ranks is None else ranks.backward(call, wanted)


def _measured(
    call: Call, names: tuple[str, ...], recipe: Recipe, scale: torch.Tensor, ranks: Ranks
) -> tuple[Casting, Tensors]:
    """The settings and the inputs of the graph that quantises these tensors."""
    tensors, options, _ = call
    inputs = {n: in_memory(tensors[n]) for n in names if n in tensors and tensors[n].numel()}
    if inputs:
        inputs |= locators(call, ranks, ("q", "kv") if names is OPERANDS else ("q",))
    if ranks is not None:
        amaxes = _empty_vector(scale, names)
        _MEASURE(names, inputs | vector_output(amaxes), (), options.backend)
        inputs["amaxes"] = largest_of(ranks, amaxes)
    rows = OPERANDS if names is OPERANDS else ("d_o",)
    is_one_pass = recipe.is_delayed and ranks is None and calibration.has_history(scale, rows)
    attn_scale = tensors["q"].shape[3] ** -0.5 if options.scale is None else options.scale
    casting = Casting(recipe, not is_one_pass, attn_scale, options.dropout_p)
    return casting, inputs | {"scale": scale}


def _dequantised(call: Call, numbers: torch.Tensor) -> Call:
    tensors, options, _ = call
    operands = {name: empty_cast(tensors[name], options.dtype) for name in OPERANDS}
    if inputs := {name: tensors[name] for name in OPERANDS if tensors[name].numel()}:
        given = inputs | {"forward": numbers} | _casts(operands, inputs)
        _DEQUANTISE_OPERANDS(None, given, (), options.backend)
    return call._replace(tensors=tensors | operands)


def _nan_or_zero(x: torch.Tensor) -> torch.Tensor | float:
    return x.amax().clamp(0, 0) if x.numel() else 0.0


def _casts(results: Tensors, inputs: Tensors) -> Tensors:
    return {cast_name(n): x for n, x in results.items() if n in inputs}


def _empty_vector(beside: torch.Tensor, names: Sequence[str]) -> torch.Tensor:
    return beside.new_empty(len(names), dtype=torch.float32)
