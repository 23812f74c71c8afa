"""Lowers a valid, inferred graph to primitives. Nothing later knows that a composite existed."""

from sdpa_graph.nodes.attention import Sdpa, SdpaBackward
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.primitives import Input, Program, broadcast_to
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.nodes.values import Parameter, Value, cast, constant, walk
from sdpa_graph.passes.expand import attention
from sdpa_graph.passes.expand.operations import expand_operation


def expand(graph: Graph) -> Program:
    values: dict[int, Value] = {}
    origins: dict[Value, str] = {}
    for node in graph.ordered_nodes:
        for position in node.inputs.values():
            if position not in values:
                values[position] = _source(position, graph.tensors[position])
        inputs = {port: values[position] for port, position in node.inputs.items()}

        if isinstance(node, Sdpa):
            results = attention.forward(node, inputs)
        elif isinstance(node, SdpaBackward):
            results = attention.backward(node, inputs)
        else:
            results = {"output": expand_operation(graph, node, inputs)}

        for port, position in node.outputs.items():
            tensor = graph.tensors[position]
            values[position] = broadcast_to(cast(results[port], tensor.data_type), tensor.dim)
            for value in walk([values[position]], stop=origins.__contains__):
                if value.operands:
                    origins.setdefault(value, node.name)
    outputs = {position: values[position] for position in graph.outputs}
    return Program(graph.tensors, outputs, origins)


def _source(position: int, tensor: Tensor) -> Value:
    if tensor.value is None:
        return Input(position, tensor.dim, tensor.data_type)
    scalar: Value = constant(tensor.value, tensor.data_type)
    if tensor.scalar_type is ScalarType.RUNTIME_PARAM:
        scalar = Parameter(tensor.name or "scalar", tensor.value, tensor.data_type)
    return broadcast_to(scalar, tensor.dim)
