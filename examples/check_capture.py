"""Runs causal bf16 and FP8 attention, forward and backward, on a file from capture_attention.py.

Errors are against float64 on the same rounded inputs, and stand beside cuDNN's where it is present.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
import typer
from safetensors import SafetensorError, safe_open

import sdpa_graph
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape
from sdpa_graph.bench.graph_entrants import GraphEntrant
from sdpa_graph.bench.machine import find_cudnn
from sdpa_graph.bench.results import Refusal
from sdpa_graph.bench.workload import OPERANDS, Workload
from sdpa_graph.terminal import ABSENT, new_table, print_table

CUDNN_FP8_BACKWARD_HEAD_SIZE = 128


def read_layers(path, device):
    """The shape and operands of each layer."""
    layers = {}
    with safe_open(path, "pt") as file:
        for key, attn_scale in (file.metadata() or {}).items():
            if key.endswith(".attn_scale"):
                layer = int(key.partition(".")[0])
                operands = {x: file.get_tensor(f"{layer}.{x}").to(device) for x in OPERANDS}
                batch, heads, length, size = operands["q"].shape
                kv_heads = operands["k"].shape[1]
                shape = Shape(batch, heads, kv_heads, length, size, Mask.CAUSAL, float(attn_scale))
                layers[layer] = shape, operands
    return dict(sorted(layers.items()))


def padded_for_cudnn(case, operands):
    """cuDNN's FP8 backward takes one head size on Hopper. Zero features change no result."""
    padding = CUDNN_FP8_BACKWARD_HEAD_SIZE - case.shape.head_size
    if case.kind is not Pass.FP8_BACKWARD or padding <= 0:
        return case, operands
    shape = replace(case.shape, head_size=CUDNN_FP8_BACKWARD_HEAD_SIZE)
    return Case(case.kind, shape), {port: F.pad(x, (0, padding)) for port, x in operands.items()}


def measure(plans, operands):
    built = plans[0]
    kind, shape = built.case.kind, built.case.shape
    workload = Workload(shape, kind.dtype, operands)
    return workload.errors(built(workload.inputs(kind)).fresh_outputs())


def compare(layers, ours, cudnn):
    """Prints the table, and returns whether all of our results were finite."""
    table = new_table(("layer", "pass", "kernels", "result"), ("error", "cuDNN's error", "ratio"))
    refusals, all_finite = set(), True
    for layer, (shape, operands) in layers.items():
        for kind in Pass:
            case = Case(kind, shape)
            built = ours.build(case)
            if isinstance(built, Refusal):
                raise SystemExit(f"layer {layer}, {case}: {built.reason}")
            family, errors = built[0].graph.get_plan_name_at_index(0), measure(built, operands)
            all_finite &= all(map(math.isfinite, errors.values()))

            their_case, their_operands = padded_for_cudnn(case, operands)
            theirs = cudnn if isinstance(cudnn, Refusal) else cudnn.build(their_case)
            if isinstance(theirs, Refusal):
                refusals.add(theirs.reason)
            their_errors = {} if isinstance(theirs, Refusal) else measure(theirs, their_operands)

            for port in kind.results:
                error, other = errors[port], their_errors.get(port)
                beside = (f"{other:.5f}", f"{error / other:.3f}") if other else (ABSENT, ABSENT)
                table.add_row(str(layer), kind, family, port, f"{error:.5f}", *beside)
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
    cudnn = find_cudnn() if on_gpu else Refusal("it needs a GPU")
    if not compare(layers, GraphEntrant(sdpa_graph, backend=backend), cudnn):
        raise SystemExit("a result is not finite")


if __name__ == "__main__":
    typer.run(main)
