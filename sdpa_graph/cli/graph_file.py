"""Reads the graph that a command is given."""

import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from sdpa_graph.cli.exits import UNUSABLE, stop
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.pygraph import PyGraph, builder_of, from_json, pygraph_of
from sdpa_graph.nodes.errors import GraphFormatError, LossyDumpWarning
from sdpa_graph.serialization.limits import MAX_FILE_SIZE
from sdpa_graph.terminal import say

STANDARD_INPUT = Path("-")


@dataclass(frozen=True)
class LoadedFile:
    graph: PyGraph
    losses: list[str]  # what a cuDNN dump left out


def read(path: Path, backend: str = "auto") -> LoadedFile:
    """Raises GraphFormatError, whatever keeps the file from being read."""
    if path == STANDARD_INPUT and sys.stdin is None:
        raise GraphFormatError("standard input is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
            contents = file.read(MAX_FILE_SIZE + 1)  # enough for the reader to refuse it
    except OSError as error:
        raise GraphFormatError(error.strerror or str(error)) from None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LossyDumpWarning)
        graph = from_json(contents, backend=backend)
    return LoadedFile(graph, [str(warning.message) for warning in caught])


def load(path: Path, backend: str = "auto") -> PyGraph:
    """Shows what the file has lost, and ends the command if it cannot be read."""
    try:
        loaded = read(path, backend)
    except GraphFormatError as error:
        stop(f"{path}: {error}", UNUSABLE)
    for loss in loaded.losses:
        say(f"warning: {path}: {loss}", "yellow", stderr=True)
    return loaded.graph


def aimed(graph: PyGraph, target: str | None, sm_count: int | None) -> PyGraph:
    """A copy that plans kernels for the given card."""
    targeting = Targeting.from_arguments(target and str(target), "triton", sm_count)
    return pygraph_of(builder_of(graph).graph, targeting)
