"""Runs causal bf16 and FP8 attention, forward and backward, on a file from capture_attention.py.

Errors are against float64 on the same rounded inputs, and stand beside cuDNN's where it is present.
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
    if not compare(layers, backend):
        raise SystemExit("a result is not finite")


if __name__ == "__main__":
    typer.run(main)
