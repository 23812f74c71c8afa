"""The graphs that measure, quantise and dequantise, and the one that advances the history."""

from typing import NamedTuple

import torch

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.enums import ReductionMode
from sdpa_graph.pytorch.fp8 import scales
from sdpa_graph.pytorch.fp8.liveness import four_axes, live
from sdpa_graph.pytorch.fp8.recipe import E4M3, OPERANDS, ROWS, Recipe
from sdpa_graph.pytorch.fp8.scales import BACKWARD_NUMBERS, FORWARD_NUMBERS, Number
from sdpa_graph.pytorch.graphs.declarations import Declarations

GRADIENTS = ("d_o", "d_lse")


class Casting(NamedTuple):
    recipe: Recipe
    # Whether a cast waits for its tensor's amax. One that does not is a single pass.
    measures_first: bool
    attn_scale: float
    dropout_p: float


def measure(declarations: Declarations, names: tuple[str, ...]) -> None:
    """For ranks that must agree on "amaxes" before they quantise."""
    scales.write(declarations, _amaxes(declarations, names), names)


def quantise_operands(declarations: Declarations, casting: Casting) -> None:
    graph, amaxes = declarations.graph, _amaxes(declarations, OPERANDS)
    # The largest that a weight can be, until the attention node says what it was.
    numbers: dict[str, Number] = {
        "amax_s": declarations.scalar("most", 1 / (1 - casting.dropout_p))
    }
    for name, amax in amaxes.items():
        scale = _scale(declarations, casting, name, amax)
        if not casting.recipe.fp8_backward:
            # Dequantising is then exact, so backward meets the scores that gave its statistics.
            scale = scales.power_of_two_below(graph, scale)
        _cast(declarations, name, scale)
        numbers |= {f"descale_{name}": scales.descale_for(graph, scale, amax), f"amax_{name}": amax}
    scales.write(declarations, numbers, FORWARD_NUMBERS)


def quantise_gradient(declarations: Declarations, casting: Casting) -> None:
    """Casts dO, and chooses the scales of the weights and of dS, which never reach memory."""
    graph, amaxes = declarations.graph, _amaxes(declarations, GRADIENTS)
    amaxes |= scales.read(declarations, "forward", FORWARD_NUMBERS)
    scale_d_o = _scale(declarations, casting, "d_o", amaxes["d_o"])
    _cast(declarations, "d_o", scale_d_o)
    scale_s = scales.scale_for(graph, amaxes["amax_s"], torch.finfo(E4M3).max)
    bound = _bound_on_d_s(declarations, casting, amaxes)
    scale_d_s = _scale_of_d_s(declarations, casting.recipe, bound)
    numbers = {
        "descale_dO": scales.descale_for(graph, scale_d_o, amaxes["d_o"]),
        "scale_s": scale_s,
        "descale_s": 1 / scale_s,
        "scale_dP": scale_d_s,
        "descale_dP": scales.descale_for(graph, scale_d_s, bound),
        "amax_d_o": amaxes["d_o"],
        "bound_d_s": bound,
    }
    scales.write(declarations, numbers, BACKWARD_NUMBERS)


def dequantise_operands(declarations: Declarations, _: None) -> None:
    numbers = scales.read(declarations, "forward", FORWARD_NUMBERS)
    for name in OPERANDS:
        if name in declarations.given:
            x = live(declarations, name) * numbers[f"descale_{name}"]
            declarations.output(cast_name(name), x, *four_axes(declarations, cast_name(name)))


def advance_history(declarations: Declarations, recipe: Recipe) -> None:
    """Writes "new_history" and "scale". A row takes no amax that is zero or not finite.

    None takes any from a step whose weights were NaN, as they are after bad lengths.
    """
    graph, forward = declarations.graph, scales.read(declarations, "forward", FORWARD_NUMBERS)
    amaxes: list[Number] = [forward[f"amax_{name}"] for name in OPERANDS]
    if recipe.fp8_backward:
        backward = scales.read(declarations, "backward", BACKWARD_NUMBERS)
        of_d_s = declarations.input("amax_dP")
        share = of_d_s / backward["bound_d_s"]
        # A bound that is not finite marks a step whose dS came from saturated values.
        of_d_s = graph.binary_select(of_d_s, 0.0, scales.is_usable(backward["bound_d_s"]))
        amaxes += backward["amax_d_o"], of_d_s if recipe.is_delayed else share
    amaxes += [0.0] * (len(ROWS) - len(amaxes))

    steps = int(declarations.given["amax_history"].shape[1])
    table, column = ((len(ROWS), steps), (steps, 1)), ((len(ROWS), 1), (1, 1))
    old = declarations.input("amax_history", *table)
    row, age = graph.gen_index(old, 0), graph.gen_index(old, 1)
    newest = scales.by_place(graph, row, amaxes)
    shifted = graph.binary_select(newest, old[row, age - 1], age < 1)
    new = graph.binary_select(shifted, old, scales.is_usable(newest) & (forward["amax_s"] >= 0))
    declarations.output("new_history", new, *table)

    counted = graph.binary_select(new, 0.0, age < 1) if recipe.most_recent else new
    amax = graph.reduction(counted, ReductionMode.MAX).set_dim(column[0])
    targets = [recipe.history_target(name) for name in ROWS]
    target = scales.by_place(graph, graph.gen_index(amax, 0), targets)
    declarations.output("scale", scales.scale_for(graph, amax, target, default=0), *column)


def cast_name(name: str) -> str:
    return f"cast_{name}"


def _amaxes(declarations: Declarations, names: tuple[str, ...]) -> dict[str, GraphTensor]:
    """A tensor that is empty is not given."""
    if "amaxes" in declarations.given:
        return scales.read(declarations, "amaxes", names)
    graph = declarations.graph
    return {
        name: graph.reduction(live(declarations, name), ReductionMode.AMAX).set_dim((1, 1, 1, 1))
        if name in declarations.given
        else graph.tensor_scalar(0.0)
        for name in names
    }


def _cast(declarations: Declarations, name: str, scale: GraphTensor) -> None:
    if name in declarations.given:
        scaled = live(declarations, name) * scale
        declarations.output(cast_name(name), scaled, *four_axes(declarations, cast_name(name)))


def _stored_or(declarations: Declarations, name: str, otherwise: Number) -> GraphTensor:
    stored = scales.read(declarations, "scale", ROWS)[name]
    return declarations.graph.binary_select(stored, otherwise, stored > 0)


def _scale(
    declarations: Declarations, casting: Casting, name: str, amax: GraphTensor
) -> GraphTensor:
    if not casting.measures_first:
        return _stored_or(declarations, name, 1.0)
    own = scales.scale_for(declarations.graph, amax, casting.recipe.target(name))
    return _stored_or(declarations, name, own) if casting.recipe.is_delayed else own


def _bound_on_d_s(
    declarations: Declarations, casting: Casting, amaxes: dict[str, GraphTensor]
) -> GraphTensor:
    """dS = attn_scale P (dO·V - dO·O + dLSE), and a row of O is a weighted mean of V's."""
    features = int(declarations.integers[0])
    products = declarations.scalar("terms", 2 * features / (1 - casting.dropout_p))
    bound = amaxes["d_o"] * amaxes["amax_v"] * products + amaxes["d_lse"]
    bound *= declarations.scalar("attn_scale", abs(casting.attn_scale))
    # amax_s leaves out the weights that were dropped, and those too have a gradient.
    return bound if casting.dropout_p else bound * amaxes["amax_s"]


def _scale_of_d_s(declarations: Declarations, recipe: Recipe, bound: GraphTensor) -> GraphTensor:
    """The call has an "amax_dP" once a trial run of backward has measured it."""
    graph = declarations.graph
    is_measured = "amax_dP" in declarations.given
    amax = declarations.input("amax_dP") if is_measured else bound
    own = scales.scale_for(graph, amax, recipe.target("d_s"))
    if not recipe.reads_history("d_s"):
        return own
    if recipe.is_delayed:
        return _stored_or(declarations, "d_s", own)
    # The history has dS's share of its bound, so this scale follows the sizes of this very step.
    stored = scales.read(declarations, "scale", ROWS)["d_s"]
    return graph.binary_select(scales.scale_for(graph, bound, stored), own, stored > 0)
