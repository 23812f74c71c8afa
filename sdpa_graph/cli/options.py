"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sdpa_graph.cli.exits import FAILED, stop
from sdpa_graph.frontend.planning.targeting import Backend
from sdpa_graph.nodes.targets import TARGETS

ALL = "all"

if TYPE_CHECKING:
    TargetName = str
    TargetOrAll = str
    BackendName = str
else:
    TargetName = StrEnum("TargetName", [*TARGETS])
    TargetOrAll = StrEnum("TargetOrAll", [*TARGETS, ALL])
    BackendName = StrEnum("BackendName", [backend.value for backend in Backend])

_TARGET_DEFAULT = "the GPU present, or sm_90"

GraphFile = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        readable=False,
        help="A saved graph, a cuDNN dump or a line of cuDNN's log. A dash reads standard input.",
    ),
]
OneTarget = Annotated[
    TargetName | None,
    typer.Option(
        metavar="TARGET", help=f"One of {', '.join(TARGETS)}.", show_default=_TARGET_DEFAULT
    ),
]
ManyTargets = Annotated[
    list[TargetOrAll] | None,
    typer.Option(
        "--target",
        metavar="TARGET",
        help=f"One of {', '.join(TARGETS)}, or {ALL}. Repeatable.",
        show_default=_TARGET_DEFAULT,
    ),
]
ProcessorCount = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="The processors (SMs or CUs) of the card to plan for, which decide how work is split.",
        show_default="the GPU's, or a typical card's",
    ),
]


def target_names(targets: list[TargetOrAll] | None) -> list[str | None]:
    """None stands for the machine's own."""
    names = [str(target) for target in targets or ()]
    return [*dict.fromkeys(TARGETS if ALL in names else names)] or [None]


def chosen_backend(backend: BackendName | None, without_gpu: str) -> str:
    import torch  # which holds the tensors, so it is the one that must see the GPU

    if backend == "triton" and not torch.cuda.is_available():
        stop("the triton back end needs a GPU, and torch finds none", FAILED)
    return str(backend or ("triton" if torch.cuda.is_available() else without_gpu))
