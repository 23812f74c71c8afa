"""The `sdpa-graph` command."""

from pathlib import Path
from typing import Annotated

import typer

from sdpa_graph.bench.cases import Case, Mask, Pass, Shape

_DEFAULT_LENGTHS = (1024, 4096, 16384)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Compile attention graphs into fused Triton kernels."""


@app.command()
def bench(
    passes: Annotated[
        list[Pass] | None,
        typer.Option("--pass", help="A pass to run. Repeatable.", show_default="all"),
    ] = None,
    lengths: Annotated[
        list[int] | None,
        typer.Option(
            "--length",
            min=2,
            help="A sequence length. Repeatable.",
            show_default=", ".join(map(str, _DEFAULT_LENGTHS)),
        ),
    ] = None,
    masks: Annotated[
        list[Mask] | None,
        typer.Option("--mask", help="A mask. Repeatable.", show_default="all"),
    ] = None,
    tokens: Annotated[
        int, typer.Option(min=1, help="The batch is this over the length, and at least 1.")
    ] = 16384,
    heads: Annotated[int, typer.Option(min=1, help="Query heads.")] = 16,
    kv_heads: Annotated[
        int | None, typer.Option(min=1, help="Key and value heads.", show_default="--heads")
    ] = None,
    head_size: Annotated[int, typer.Option(min=1, help="Features in a head.")] = 128,
    rounds: Annotated[int, typer.Option(min=1, help="Readings behind each median.")] = 6,
    stages: Annotated[bool, typer.Option("--stages", help="Also time each stage.")] = False,
    json_path: Annotated[
        Path | None,
        typer.Option("--json", dir_okay=False, writable=True, help="Also write the results here."),
    ] = None,
) -> None:
    """Race the generated kernels against cuDNN, and check both against float64.

    Exits with 1 if a result is wrong or there is no GPU.
    """
    kv_heads = kv_heads or heads
    if heads % kv_heads:
        message = f"{heads} query heads cannot share {kv_heads} key heads evenly"
        raise typer.BadParameter(message, param_hint="--kv-heads")
    if json_path and not json_path.parent.is_dir():
        raise typer.BadParameter(f"{json_path.parent} is not a folder", param_hint="--json")
    shapes = [
        Shape(max(tokens // length, 1), heads, kv_heads, length, head_size, mask, head_size**-0.5)
        for length in lengths or _DEFAULT_LENGTHS
        for mask in masks or Mask
    ]
    cases = [Case(kind, shape) for shape in shapes for kind in passes or Pass]

    # Imported here so that --help does not wait for torch.
    from sdpa_graph.bench import command

    machine = command.find_machine()
    if machine is None:
        typer.echo("sdpa-graph bench needs a GPU, and torch finds none.", err=True)
        raise typer.Exit(1)
    if not command.run_benchmark(machine, cases, rounds, stages, json_path):
        raise typer.Exit(1)
