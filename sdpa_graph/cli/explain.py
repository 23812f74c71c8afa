"""`sdpa-graph explain`."""

from pathlib import Path
from typing import Annotated

import typer

from sdpa_graph.cli import graph_file
from sdpa_graph.cli.exits import reporting_failures
from sdpa_graph.cli.options import GraphFile, OneTarget, ProcessorCount
from sdpa_graph.cli.outputs import claim_outputs, writing
from sdpa_graph.explain.pictures import View
from sdpa_graph.explain.tables import print_plan
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.plan import Plan
from sdpa_graph.terminal import progress, say
from sdpa_graph.whole_files import write_whole

_KERNELS = "sdpa_graph.backends.triton.kernels"


def explain(
    file: GraphFile,
    target: OneTarget = None,
    sm_count: ProcessorCount = None,
    source: Annotated[
        bool, typer.Option("--source", help="Print the generated code in place of the tables.")
    ] = False,
    svg: Annotated[
        Path | None,
        typer.Option(metavar="OUT", help="Also draw the plan to this file."),
    ] = None,
    view: Annotated[
        View | None,
        typer.Option(
            help="What --svg draws: nodes by fused region, or primitives by stage and hook.",
            show_default=View.NODES,
        ),
    ] = None,
) -> None:
    """Show a graph's stages, fused nodes, workspace, FLOP and bytes."""
    if view and not svg:
        raise typer.BadParameter(
            "it chooses what --svg draws, so give that too", param_hint="--view"
        )
    claim_outputs([svg], file)
    graph = graph_file.aimed(graph_file.load(file), target, sm_count)
    with reporting_failures(file), progress(1 + bool(svg)) as start:
        start("planning")
        plan = compilation_of(graph).plan.kernels
        if svg:
            start("drawing")
            picture = graph.to_svg(view or View.NODES).encode()
    if svg:
        with writing(svg):
            write_whole(svg, picture)
    if source:
        _print_source(plan)
    else:
        print_plan(plan)
    if svg:
        say(f"wrote {svg}", stderr=True)


def _print_source(plan: Plan) -> None:
    """Each stage's hooks are a module of their own, which its skeleton takes as `K`."""
    from sdpa_graph.backends.triton.emit import emit

    for number, stage in enumerate(plan.stages, 1):
        skeleton = stage.skeleton
        print(f"# Stage {number} of {len(plan.stages)} for {plan.target.name}: {stage.name}")
        print(f"# Skeleton: {_KERNELS}.{skeleton.family}.{skeleton.module}.{skeleton.function}\n")
        print(emit(stage).text, end="\n\n")
