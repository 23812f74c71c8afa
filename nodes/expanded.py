"""A program of primitives as plain data, which can be saved, and checked before it is built."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from sdpa_graph.nodes.checks import Check
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.primitives import Indexed, Input
from sdpa_graph.nodes.values import Constant, Pointwise, Value, constant

_OPERAND_FIELDS = ("x", "indices", "left", "right", "args")


@dataclass(frozen=True)
class Step:
    """One primitive. `operands` number earlier steps, and `origin` names the node that made it."""

    primitive: type[Value]
    operands: tuple[int, ...]
    attributes: Mapping[str, Any]
    origin: str = ""

    def build(self, operands: Sequence[Value], ports: Mapping[str, Value]) -> Value:
        """The step must have passed validation."""
        if self.primitive is Input:
            return ports[self.attributes["port"]]
        make: Any = constant if self.primitive is Constant else self.primitive
        attributes = [self.attributes[name] for name in attribute_names(self.primitive)]
        if self.primitive in (Pointwise, Check):
            arguments = [*attributes, tuple(operands)]
        elif issubclass(self.primitive, Indexed):
            arguments = [operands[0], tuple(operands[1:]), *attributes]
        else:
            arguments = [*operands, *attributes]
        value: Value = make(*arguments)
        return value


def attribute_names(primitive: Any) -> list[str]:
    """An input has only its port, since that port's tensor has its shape and type."""
    if primitive is Input:
        return ["port"]
    return [field.name for field in fields(primitive) if field.name not in _OPERAND_FIELDS]


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpandedNode(Node):
    """All that `expand` made of a graph.

    `results` has the step for each output port. For a port whose tensor is ragged, `lengths` has
    pairs of an axis and the step that says how far each sequence reaches along it.
    """

    KIND = "expanded"

    steps: tuple[Step, ...]
    results: Mapping[str, int]
    lengths: Mapping[str, tuple[tuple[int, int], ...]]

    @property
    def input_ports(self) -> tuple[str, ...]:
        read = (step.attributes["port"] for step in self.steps if step.primitive is Input)
        return (*dict.fromkeys([*self.inputs, *read]),)

    @property
    def output_ports(self) -> tuple[str, ...]:
        return tuple(self.results)
