"""Raises a graph's problems, in a class that a script written for cuDNN frontend also catches."""

from sdpa_graph.frontend.planning import targeting
from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.errors import InvalidGraphError, cudnnGraphNotSupportedError
from sdpa_graph.nodes.graph import Graph


class InvalidAndUnsupportedError(InvalidGraphError, cudnnGraphNotSupportedError):
    """An invalid graph that cuDNN calls unsupported."""


class InvalidValueError(InvalidGraphError, RuntimeError):
    """An invalid graph for which cuDNN raises RuntimeError."""


def raise_problems(graph: Graph, target_name: str) -> None:
    report = targeting.check(graph, target_name)
    is_invalid = not all(problem.unsupported for problem in report.problems)
    if is_invalid and (kind := _class_in_cudnn(graph, target_name)):
        error = kind(str(report))
        error.problems = report.problems
        raise error
    report.raise_problems()


def _class_in_cudnn(graph: Graph, target_name: str) -> type[InvalidGraphError] | None:
    uids = [tensor.uid for tensor in graph.tensors if tensor.uid is not None]
    nodes = (node for node in graph.nodes if isinstance(node, AttentionNode))
    bounds = [bound or 0 for node in nodes for bound in (node.left_bound, node.right_bound)]
    if len(set(uids)) < len(uids) or min(bounds, default=0) < 0:
        return InvalidValueError
    is_nvidia = target_name.startswith("sm_")
    problems = targeting.check(graph, target_name, "cudnn").problems if is_nvidia else ()
    if problems and all(problem.unsupported for problem in problems):
        return InvalidAndUnsupportedError
    return None
