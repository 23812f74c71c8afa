"""The words in the boxes of the picture of nodes."""

import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import fields
from enum import Enum

from sdpa_graph.explain.diagram import Caption
from sdpa_graph.explain.text import addressed_bytes, counted, quantity, type_and_shape
from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import BlockAmaxNode, IndexNode, Node, PointwiseNode, ReductionNode
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.tensor import Tensor

_LIST_WIDTH = 34
_COMMON_FIELDS = {field.name for field in fields(Node)}


def is_scalar(tensor: Tensor) -> bool:
    return math.prod(tensor.dim) == 1


def of_tensor(name: str, tensor: Tensor) -> Caption:
    return name, type_and_shape(tensor.data_type, tensor.dim) + ", ragged" * tensor.is_ragged


def of_scalars(names: list[str]) -> Caption:
    listed = textwrap.wrap(", ".join(names), _LIST_WIDTH, break_long_words=False)
    return counted(len(names), "scalar"), *listed


def of_node(graph: Graph, node: Node) -> Caption:
    if isinstance(node, AttentionNode):
        return node.KIND, node.name, *_options(graph, node)
    if isinstance(node, ExpandedNode):
        return node.KIND, node.name, counted(len(node.steps), "primitive")
    result = graph.tensors[node.outputs[node.OUTPUTS[0]]]
    return _operation(graph, node), node.name, type_and_shape(result.data_type, result.dim)


def of_stages(stages: Mapping[int, Stage]) -> list[Caption]:
    return [
        (
            f"{number}. {stage.name}",
            f"{stage.skeleton.family} kernel, {counted(stage.programs, 'program')}",
            f"{quantity(stage.flop, 'FLOP')}, " * bool(stage.flop)
            + quantity(addressed_bytes(stage), "B"),
        )
        for number, stage in stages.items()
    ]


def _operation(graph: Graph, node: Node) -> str:
    """Embedded numbers have no box, so they are written among the operands."""
    title = node.KIND
    if isinstance(node, IndexNode):
        return f"index along axis {node.axis}"
    if isinstance(node, BlockAmaxNode):
        return f"amax of each {node.block_size} along axis {node.axis}"
    if isinstance(node, ReductionNode):
        title = f"reduce {node.mode.name.lower()}"
    elif isinstance(node, PointwiseNode):
        title = node.mode.method
    numbers = [graph.tensors[node.inputs[port]].value for port in node.input_ports]
    if all(number is None for number in numbers):
        return title
    return f"{title}({', '.join('·' if n is None else f'{n:.4g}' for n in numbers)})"


def _options(graph: Graph, node: AttentionNode) -> Iterator[str]:
    """Those that are not at their defaults."""
    for field in fields(node):
        value = getattr(node, field.name)
        if field.name in _COMMON_FIELDS or value == field.default:
            continue
        if isinstance(value, float):
            value = f"{value:.4g}"
        shown = value.name if isinstance(value, Enum) else value
        yield field.name if value is True else f"{field.name} = {shown}"
    for port, position in node.inputs.items():
        if (number := graph.tensors[position].value) is not None:
            yield f"{port} = {number:.4g}"
