"""Finds everything that is wrong with a graph, at once and without a GPU."""

from collections.abc import Iterator

from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.errors import Problem, Report
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.infer import infer
from sdpa_graph.passes.validate.attention import attention_problems
from sdpa_graph.passes.validate.block_scales import block_scale_problems
from sdpa_graph.passes.validate.callbacks import scope_problems
from sdpa_graph.passes.validate.expanded import expanded_problems
from sdpa_graph.passes.validate.matrix_units import matrix_unit_problems
from sdpa_graph.passes.validate.node_view import NodeView
from sdpa_graph.passes.validate.operations import common_problems, operation_problems
from sdpa_graph.passes.validate.structure import structure_problems
from sdpa_graph.passes.validate.tensors import tensor_problems


def validate(graph: Graph, target: Target) -> Report:
    # Shapes cannot be inferred through a broken structure, so those problems come alone.
    problems = tuple(structure_problems(graph)) or tuple(_problems(infer(graph), target))
    return Report(target.name, problems)


def _problems(graph: Graph, target: Target) -> Iterator[Problem]:
    yield from tensor_problems(graph)
    yield from scope_problems(graph)
    for node in graph.ordered_nodes:
        view = NodeView(graph, node)
        if not view.inputs_have_shapes:
            continue  # the tensor or the node that caused this has been reported
        if isinstance(node, AttentionNode):
            yield from attention_problems(view, node)
        elif isinstance(node, ExpandedNode):
            yield from expanded_problems(view, node, target)
        else:
            yield from operation_problems(view)
        yield from block_scale_problems(view)
        yield from matrix_unit_problems(view, target)
        yield from common_problems(view)
