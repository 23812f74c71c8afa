"""Checks on what tensors hold, such as lengths and page ids, which only a kernel can see."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from sdpa_graph.nodes.dtypes import FLOAT, DataType
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import Parameter, Value

# Of a buffer that is bound by its bare address.
UNKNOWN_BYTES = 2**62


@dataclass(frozen=True, eq=False)
class Capacity(Parameter):
    """The bytes that the buffer of the tensor at `position` has. Each launch says how many.

    They lie among its addresses, under `~position`.
    """

    position: int


class Scope(Enum):
    """What a rule's operand is, and whose results it spoils."""

    OWN = auto()  # (batch, 1, entries, 1), true at a fault, which spoils that sequence
    ALL = auto()  # (batch, 1, 1, 1), true at a fault, which spoils every sequence
    TOTAL = auto()  # a SHARE, which spoils every sequence if the shares exceed their total


@dataclass(frozen=True)
class Rule:
    scope: Scope
    message: str


@dataclass(frozen=True, eq=False)
class Check(Value):
    """For each sequence, 1, or NaN where a broken rule spoils it. The first such rule is reported.

    `args` has an operand for each rule. The others are lengths and starts, to be computed once.
    """

    rules: tuple[Rule, ...]
    args: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.args

    @cached_property
    def dtype(self) -> DataType:
        return FLOAT

    @cached_property
    def shape(self) -> Shape:
        return self.args[0].shape[0], 1, 1, 1

    @property
    def tabled(self) -> tuple[Value, ...]:
        return self.args[len(self.rules) :]


def in_sequence(sequence: int | None, message: str) -> str:
    return message if sequence is None else f"{message}, at sequence {sequence}"
