"""Runs causal bf16 and FP8 attention, forward and backward, on a file from capture_attention.py.

The nodes' errors are against float64 on the same rounded inputs, and stand beside cuDNN's where it
is present. Those of `Fp8Attention` are against float64 on the bf16 inputs, so quantising counts.
"""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
import typer
from safetensors import SafetensorError, safe_open

import sdpa_graph
from sdpa_graph.bench.data.inputs import OPERANDS, Inputs
from sdpa_graph.bench.data.oracle import Oracle
from sdpa_graph.bench.entrants import PEERS, graph
from sdpa_graph.bench.measure.race import adapter_of
from sdpa_graph.bench.report.results import reason_of
from sdpa_graph.bench.rows.drawing import shape
from sdpa_graph.bench.rows.problem import Pass
from sdpa_graph.terminal import ABSENT, new_table, print_table

CUDNN_FP8_BACKWARD_HEAD_SIZE = 128
RESULTS = {Pass.FORWARD: ["o"], Pass.BACKWARD: ["dQ", "dK", "dV"]}
SCALINGS = ("block", "current")


def read_layers(path, device):
    """The problem of each layer, and its operands as (tokens, heads, features)."""
    layers = {}
    with safe_open(path, "pt") as file:
        for key, attn_scale in (file.metadata() or {}).items():
            if key.endswith(".attn_scale"):
                layer = int(key.partition(".")[0])
                operands = {x: file.get_tensor(f"{layer}.{x}").to(device) for x in OPERANDS}
                batch, heads, length, size = operands["q"].shape
                options = {"causal": True, "layout": "bhsd", "attn_scale": float(attn_scale)}
                problem = shape((heads, operands["k"].shape[1], size), batch, length, **options)
                tokens = {port: x.transpose(1, 2).flatten(0, 1) for port, x in operands.items()}
                layers[layer] = problem, tokens
    return dict(sorted(layers.items()))


def padded_for_cudnn(problem, timed, operands):
    """cuDNN's FP8 backward takes one head size on Hopper. Zero features change no result."""
    size = CUDNN_FP8_BACKWARD_HEAD_SIZE
    if not (problem.fp8 and timed is Pass.BACKWARD and problem.head_size < size):
        return problem, timed, operands
    padded = {port: F.pad(x, (0, size - problem.head_size)) for port, x in operands.items()}
    return replace(problem, head_size=size, value_size=size), timed, padded


def measure(library, backend, problem, timed, operands):
    """Backward is given the rounded float64 O and Stats, so both libraries read the same bytes."""
    inputs = Inputs(problem, operands["q"].device.type, backend, operands)
    oracle = Oracle(inputs, timed is Pass.BACKWARD, stride=1)
    inputs.tensors |= {port: inputs.stored(port, oracle.exact[port]) for port in ("o", "stats")}
    launch = library.bind(inputs, timed)
    return launch, oracle.errors(launch.run())


def find_cudnn(device):
    if device.type == "cpu":
        raise RuntimeError("it needs a GPU")
    return adapter_of(PEERS["cudnn"])


def compare(layers, backend, find_peer=find_cudnn):
    """Prints the table, and returns whether all of our results were finite."""
    table = new_table(("layer", "pass", "kernels", "result"), ("error", "cuDNN's error", "ratio"))
    refusals, all_finite = set(), True
    for (layer, (problem, operands)), fp8, timed in product(layers.items(), (False, True), RESULTS):
        case, name = (replace(problem, fp8=fp8), timed, operands), "fp8" if fp8 else "bf16"
        try:
            launch, errors = measure(graph, backend, *case)
        except (sdpa_graph.cudnnGraphNotSupportedError, ValueError) as error:
            raise SystemExit(f"layer {layer}, {name}-{timed}: {error}") from error
        all_finite &= all(map(math.isfinite, errors.values()))
        try:
            peer = find_peer(operands["q"].device)
            _, their_errors = measure(peer, backend, *padded_for_cudnn(*case))
        except Exception as error:
            their_errors = {}
            refusals.add(reason_of(error))

        family = launch.graphs[0].get_plan_name_at_index(0)
        for port in RESULTS[timed]:
            error, other = errors[port.lower()], their_errors.get(port.lower())
            beside = (f"{other:.5f}", f"{error / other:.3f}") if other else (ABSENT, ABSENT)
            table.add_row(str(layer), f"{name}-{timed}", family, port, f"{error:.5f}", *beside)
    print_table(table)
    for reason in sorted(refusals):
        print(f"cuDNN did not run: {reason}")
    return all_finite


def key_heads(problem, operands):
    """Q, K, V and dO of each key head, as (batch, heads, tokens, features)."""
    tensors = (operands[port].unflatten(0, (problem.batch, -1)) for port in OPERANDS)
    return zip(*(x.transpose(1, 2).chunk(problem.kv_heads, 1) for x in tensors), strict=True)


def step(attend, scale, q, k, v, do, bias=None):
    """O, dQ, dK and dV. The gradient of a bias of zeros is dS, and follows if there is one."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v, bias) if x is not None]
    o = attend(*leaves, is_causal=True, scale=scale, enable_gqa=True)
    return o.detach(), *torch.autograd.grad(o, leaves, do)


def recipe_errors(problem, operands, backend):
    """(key heads, SCALINGS, 5): the errors of O, dQ, dK and dV, and the drift of dS's rows."""
    device, rows = operands["q"].device, []
    for head in key_heads(problem, operands):
        exact = step(F.scaled_dot_product_attention, problem.scale, *(x.double() for x in head))
        zeros = torch.zeros(*head[0].shape[:3], head[1].shape[2], device=device)
        for scaling in SCALINGS:
            attend = sdpa_graph.Fp8Attention(scaling, backend=backend, device=device)
            found = step(attend, problem.scale, *head)
            *_, ds = step(attend, problem.scale, *head, zeros)
            errors = [(x - want).norm() / want.norm() for x, want in zip(found, exact, strict=True)]
            rows.append([*map(float, errors), float(ds.sum(-1).norm() / ds.norm())])
    return torch.tensor(rows).unflatten(0, (-1, len(SCALINGS)))


def compare_recipes(layers, backend):
    """Prints the table of means over the key heads, and returns whether all are finite."""
    means = {str(n): recipe_errors(*layer, backend).mean(0) for n, layer in layers.items()}
    means["all"] = torch.stack(list(means.values())).mean(0)
    table = new_table(("layer", "Fp8Attention"), ("O", "dQ", "dK", "dV", "drift"))
    for layer, (block, current) in means.items():
        for name, row in zip((*SCALINGS, "ratio"), (block, current, block / current), strict=True):
            table.add_row(layer, name, *(f"{x:.4f}" for x in row))
    print_table(table)
    return bool(means["all"].isfinite().all())


def main(
    capture: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    backend: Annotated[
        Literal["auto", "interpreter", "reference"],
        typer.Option(help="auto is the generated kernels on a GPU, and reference without one."),
    ] = "auto",
):
    """Print the relative error of each result on captured tensors."""
    on_gpu = torch.cuda.is_available() and backend != "interpreter"
    try:
        layers = read_layers(capture, "cuda" if on_gpu else "cpu")
    except SafetensorError as error:
        raise typer.BadParameter(f"{capture}: {error}") from error
    if not layers:
        raise typer.BadParameter(f"{capture} holds no captured layer")

    print("on", torch.cuda.get_device_name() if on_gpu else "the CPU")
    if not compare(layers, backend) & compare_recipes(layers, backend):
        raise SystemExit("a result is not finite")


if __name__ == "__main__":
    typer.run(main)
