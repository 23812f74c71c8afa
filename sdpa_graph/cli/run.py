"""`sdpa-graph run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sdpa_graph.cli import graph_file
from sdpa_graph.cli.exits import FAILED, UNUSABLE, reporting_failures, stop
from sdpa_graph.cli.options import BackendName, GraphFile, chosen_backend
from sdpa_graph.cli.outputs import claim_outputs, writing
from sdpa_graph.frontend.pygraph import compilation_of, executor_of
from sdpa_graph.nodes.dtypes import INTEGERS
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.terminal import print_table, progress, say

if TYPE_CHECKING:
    from sdpa_graph.harness.memory import Memory


def run(
    file: GraphFile,
    inputs_path: Annotated[
        Path | None,
        typer.Option(
            "--inputs",
            metavar="X.safetensors",
            readable=False,
            help="Inputs by name. Any that it lacks are drawn from the seed.",
        ),
    ] = None,
    outputs_path: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="Y.safetensors", help="Write the outputs here."),
    ] = None,
    saved_inputs_path: Annotated[
        Path | None,
        typer.Option("--save-inputs", metavar="X.safetensors", help="Write the inputs here."),
    ] = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Of the random inputs.")
    ] = 0,
    check: Annotated[
        bool, typer.Option("--check", help="Compare the outputs with the reference back end's.")
    ] = False,
    backend: Annotated[
        BackendName | None,
        typer.Option(
            metavar="NAME",
            help="What runs it: triton, interpreter (the kernels, on the CPU) or reference.",
            show_default="triton on a GPU; else reference, or interpreter for --check",
        ),
    ] = None,
) -> None:
    """Run a graph, on tensors from a file or on seeded random ones.

    Exits with 1 if the graph is invalid or fails --check, and 2 if a file cannot be used.
    """
    if check and backend == "reference":
        stop("--check would compare the reference back end with itself: use another", UNUSABLE)
    claim_outputs([outputs_path, saved_inputs_path], file, inputs_path)
    chosen = chosen_backend(backend, "interpreter" if check else "reference")
    loaded = graph_file.load(file, chosen)

    from sdpa_graph.harness import comparison, derived, files, report
    from sdpa_graph.harness.launch import Engine

    engine = Engine.named(chosen)
    reference = Engine("reference", engine.device)
    with reporting_failures(file), progress(3 + check) as start:
        start("building")
        loaded.build()
        graph, names = (
            compilation_of(loaded).inferred,
            files.tensor_names(executor_of(loaded).signature),
        )

        start("making inputs")
        inputs, drawn = _inputs(graph, names, inputs_path, seed)
        derived.derive(graph, inputs, drawn, reference if engine.device == "cpu" else engine)

        start("running")
        outputs, differences = engine.run(graph, inputs), {}
        if check:
            start("running the reference")
            differences = comparison.compare(graph, outputs, reference.run(graph, inputs))

    # The files come first, since a reader of the tables may stop early.
    for path, memory in ((outputs_path, outputs), (saved_inputs_path, inputs)):
        if path:
            with writing(path):
                files.write_tensors(path, graph, memory, names)
            say(f"wrote {path}", stderr=True)
    say(f"{file}: ran with {engine}\n", "bold")
    print_table(report.inputs_table(graph, inputs, names, drawn))
    say()
    print_table(report.outputs_table(graph, outputs, names, differences))
    if not all(difference.ok for difference in differences.values()):
        raise typer.Exit(FAILED)


def _inputs(
    graph: Graph, names: dict[int, str], path: Path | None, seed: int
) -> tuple["Memory", set[int]]:
    """A buffer for each input, and the positions of those that were drawn."""
    from sdpa_graph.harness import checks, files, samples

    try:
        given = files.read_inputs(path, graph, names) if path else {}
    except files.TensorFileError as error:
        stop(f"{path}: {error}", UNUSABLE)
    if guessed := [at for at in samples.of_unknown_use(graph) if at not in given]:
        cause = "an expanded graph does not say what its inputs are for"
        if integers := [names[at] for at in guessed if graph.tensors[at].data_type in INTEGERS]:
            advice = "--save-inputs on the original graph writes them"
            stop(f"{cause}, so give {', '.join(integers)} in --inputs: {advice}", UNUSABLE)
        say(f"warning: {cause}, so scales and Stats are only noise", "yellow", stderr=True)
    inputs = samples.with_samples(graph, given, seed)
    if faults := checks.input_faults(graph, inputs, names):
        stop(f"{path or 'the drawn inputs'}: " + "\n".join(faults), UNUSABLE)
    return inputs, inputs.keys() - given.keys()
