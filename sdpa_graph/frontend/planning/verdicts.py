"""Finds a graph's problems, and raises them in a class that scripts for cuDNN frontend catch."""

from sdpa_graph.frontend.planning.targeting import DEFAULT_TARGET, KNOWN_TARGETS
from sdpa_graph.nodes.errors import (
    Code,
    InvalidGraphError,
    Report,
    Subject,
    cudnnGraphNotSupportedError,
)
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.passes.validate import validate
from sdpa_graph.passes.validate.cudnn_rules import validate_as_cudnn


class InvalidAndUnsupportedError(InvalidGraphError, cudnnGraphNotSupportedError):
    """An invalid graph that cuDNN calls unsupported."""


class InvalidValueError(InvalidGraphError, RuntimeError):
    """An invalid graph for which cuDNN raises RuntimeError."""


def check(graph: Graph, target_name: str, rules: str = "native") -> Report:
    if rules == "cudnn":
        return validate_as_cudnn(graph, target_name)
    if target_name in TARGETS:
        return validate(graph, TARGETS[target_name])
    unknown = Subject(f"graph {graph.name!r}").unsupported(
        Code.TARGET,
        f"there are no kernels for {target_name!r}",
        f'use one of the targets {KNOWN_TARGETS}, or backend="reference"',
    )
    return Report(target_name, (unknown, *validate(graph, TARGETS[DEFAULT_TARGET]).problems))


def raise_problems(graph: Graph, target_name: str) -> None:
    report = check(graph, target_name)
    is_invalid = not all(problem.unsupported for problem in report.problems)
    if is_invalid and (kind := _class_in_cudnn(graph, report)):
        error = kind(str(report))
        error.problems = report.problems
        raise error
    report.raise_problems()


def _class_in_cudnn(graph: Graph, native: Report) -> type[InvalidGraphError] | None:
    if any(problem.code in (Code.DUPLICATE_UID, Code.BOUND) for problem in native.problems):
        return InvalidValueError
    is_nvidia = native.target.startswith("sm_")
    problems = validate_as_cudnn(graph, native.target).problems if is_nvidia else ()
    if problems and all(problem.unsupported for problem in problems):
        return InvalidAndUnsupportedError
    return None
