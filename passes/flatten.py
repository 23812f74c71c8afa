"""Turns a graph into its expansion: one node of primitives, between the tensors that are bound."""

from dataclasses import replace

from sdpa_graph.nodes.checks import Capacity
from sdpa_graph.nodes.expanded import ExpandedNode, Step, attribute_names
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.primitives import Input, Program
from sdpa_graph.nodes.values import Value, walk
from sdpa_graph.passes.expand import expand


def flatten(graph: Graph) -> Graph:
    """`graph` must be valid and inferred. The result expands to the same program."""
    program = expand(graph)
    inputs = {at: f"in_{number}" for number, at in enumerate(graph.inputs)}
    outputs = {at: f"out_{number}" for number, at in enumerate(graph.outputs)}
    ports = inputs | outputs
    positions = {at: position for position, at in enumerate(ports)}
    numbers = {value: number for number, value in enumerate(_in_order(program))}

    def step(value: Value) -> Step:
        if isinstance(value, Input):
            return Step(Input, (), {"port": inputs[value.position]})
        attributes = {name: getattr(value, name) for name in attribute_names(type(value))}
        if isinstance(value, Capacity):
            attributes["position"] = positions[value.position]
        operands = tuple(numbers[operand] for operand in value.operands)
        return Step(type(value), operands, attributes, program.origins.get(value, ""))

    node = ExpandedNode(
        name=graph.name,
        inputs={port: positions[at] for at, port in inputs.items()},
        outputs={port: positions[at] for at, port in outputs.items()},
        steps=tuple(map(step, numbers)),
        results={outputs[at]: numbers[value] for at, value in program.outputs.items()},
        lengths={
            ports[at]: tuple((axis, numbers[length]) for axis, length in ragged.lengths.items())
            for at, ragged in program.ragged.items()
        },
    )
    tensors = (
        x if x.ragged_offset is None else replace(x, ragged_offset=positions[x.ragged_offset])
        for x in map(graph.tensors.__getitem__, ports)
    )
    return replace(graph, tensors=tuple(tensors), nodes=(node,))


def _in_order(program: Program) -> list[Value]:
    """The live values, in the order of the nodes that made them, which `explain` follows."""
    lengths = (length for ragged in program.ragged.values() for length in ragged.lengths.values())
    live = dict.fromkeys(walk([*program.outputs.values(), *lengths]))
    computed = (value for value in (*program.origins, *live) if value in live and value.operands)
    return walk([*computed, *live])
