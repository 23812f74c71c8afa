"""`sdpa-graph compile`."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from sdpa_graph.backends import store
from sdpa_graph.backends.store import FOLDER_VARIABLE, UnwritableStoreWarning
from sdpa_graph.cli import graph_file
from sdpa_graph.cli.exits import UNUSABLE, reporting_failures, stop
from sdpa_graph.cli.options import GraphFile, ManyTargets, ProcessorCount, target_names
from sdpa_graph.cli.outputs import writing
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.terminal import add_row, new_table, print_table, progress, say


def compile_ahead(
    file: GraphFile,
    folder: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="The cache folder to make or add to."),
    ],
    targets: ManyTargets = None,
    sm_count: ProcessorCount = None,
) -> None:
    """Compile a graph ahead of time, into a cache folder that can be moved.

    A GPU machine with the same versions of sdpa_graph and Triton starts without compiling, once
    SDPA_GRAPH_CACHE_DIR names the folder there.
    """
    graph, names = graph_file.load(file), target_names(targets)
    with reporting_failures(file):
        for name in names:
            graph.check(name).raise_problems()

    table = new_table(("target", "processors", "kernels", "stages"))
    with _storing_in(folder), reporting_failures(file), progress(len(names)) as start:
        for name in names:
            start(f"compiling for {name or 'this machine'}")
            selected = graph_file.aimed(graph, name, sm_count)
            for binary in compilation_of(selected).plan.compile():
                store.write(binary)  # it may have come from the spare folder
            plan = compilation_of(selected).plan.kernels
            stages = ", ".join(stage.name for stage in plan.stages)
            add_row(table, plan.target.name, plan.target.processors, plan.family, stages)
    print_table(table, wrap=True)

    import triton

    say(f"\nCompiled with Triton {triton.__version__}. To use it, set {FOLDER_VARIABLE}={folder}")


@contextmanager
def _storing_in(folder: Path) -> Iterator[None]:
    """The store only warns when it cannot write, and here that is the whole job."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    earlier = os.environ.get(FOLDER_VARIABLE)
    os.environ[FOLDER_VARIABLE] = str(folder)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", module="sdpa_graph")
            yield
    finally:
        del os.environ[FOLDER_VARIABLE]
        if earlier is not None:
            os.environ[FOLDER_VARIABLE] = earlier
    for kind, message in dict.fromkeys((each.category, str(each.message)) for each in caught):
        if kind is UnwritableStoreWarning:
            stop(message, UNUSABLE)
        say(f"warning: {message}", "yellow", stderr=True)
