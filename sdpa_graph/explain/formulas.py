"""Writes primitives as formulas, with each that is used once inside the one that reads it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from sdpa_graph.explain.diagram import Ink, Word
from sdpa_graph.explain.landing import VIEWS, Fate, Landings
from sdpa_graph.explain.sites import Site
from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.elements import Axis, Slot
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import (
    Broadcast,
    Gather,
    Index,
    Input,
    Matmul,
    Reduce,
    Slice,
    Transpose,
    last_two_swapped,
)
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value, is_constant, walk

# Operators, from those that bind loosest to those that bind tightest.
_LEVELS = (
    {Op.OR: "or"},
    {Op.AND: "and"},
    {Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<="},
    {Op.ADD: "+", Op.SUB: "-"},
    {Op.MUL: "*", Op.DIV: "/", Op.FLOORDIV: "//", Op.FLOORMOD: "%"},
)
_INFIX = {op: (sign, level) for level, signs in enumerate(_LEVELS) for op, sign in signs.items()}
_PRODUCT, _ATOM = len(_LEVELS) - 1, len(_LEVELS)
_NEUTRAL = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1, Op.FLOORDIV: 1}
_FUNCTIONS = {Op.SELECT: "where", Op.SHARE: "min"}
_TYPES = {DataType.FP8_E4M3: "e4m3", DataType.FP8_E5M2: "e5m2", DataType.BOOLEAN: "bool"}
_INKS = {Fate.KEPT: Ink.PLAIN, Fate.FOLDED: Ink.FOLDED, Fate.DROPPED: Ink.DROPPED}
_MOST_INLINED = 8  # primitives in one formula
_LONGEST_NAME = 32
_DEFAULT_NODE_NAME = re.compile(r"\w+\.\d+")


@dataclass(frozen=True)
class Formula:
    """`reads` are the inputs and the other formulas that it names."""

    words: tuple[Word, ...]
    reads: tuple[Value, ...] = ()
    level: int = _ATOM

    def within(self, level: int) -> tuple[Word, ...]:
        return self.words if self.level >= level else (Word("("), *self.words, Word(")"))


class Formulas:
    """`names` has the primitives that get a line of their own, and `tensors` names by position."""

    def __init__(self, graph: Graph, landings: Landings) -> None:
        self._fates = landings.fates
        self._taken: set[str] = set()
        self._graph = graph
        self.tensors = {at: self._claim(name) for at, name in _tensor_names(graph).items()}
        self._results: dict[Value, list[int]] = defaultdict(list)
        for position, value in landings.program.outputs.items():
            self._results[value].append(position)
        self.names = self._named(_labels(graph, landings))

    def _claim(self, name: str) -> str:
        name = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
        candidates = (f"{name}#{number}" if number > 1 else name for number in count(1))
        self._taken.add(free := next(each for each in candidates if each not in self._taken))
        return free

    def _named(self, labels: Mapping[Value, str]) -> dict[Value, str]:
        readers: dict[Value, list[Value]] = defaultdict(list)
        for value in self._fates:
            for operand in value.operands:
                readers[operand].append(value)
        names: dict[Value, str] = {}
        sizes: dict[Value, int] = {}
        unnamed = []
        for value, sites in self._fates.items():
            size = 1 + sum(sizes.get(operand, 0) for operand in value.operands)
            is_beside = sites.keys() == {at for x in readers[value] for at in self._fates[x]}
            is_trivial = (isinstance(value, VIEWS) or _is_cast(value)) and size <= 2
            fits = is_trivial or (len(readers[value]) == 1 and size < _MOST_INLINED)
            if value in self._results:
                names[value] = ", ".join(self.tensors[at] for at in self._results[value])
            elif value in labels:
                names[value] = self._claim(labels[value])
            elif is_beside and fits:
                sizes[value] = size
            else:
                unnamed.append(value)
        unnamed.sort(key=lambda value: min((site.stage for site in self._fates[value]), default=0))
        return names | {x: self._claim(f"t{number}") for number, x in enumerate(unnamed, 1)}

    def at(self, site: Site, primitives: Sequence[Value]) -> Iterator[tuple[Value, Formula]]:
        """The lines of the `primitives` that landed at `site`. Operands come first."""
        inlined: dict[Value, Formula] = {}
        for value in primitives:
            operands = [inlined.get(x) or self._mention(x) for x in value.operands]
            words, level = _spelled(value, operands, _INKS[self._fates[value][site]])
            formula = Formula(words, tuple(x for each in operands for x in each.reads), level)
            if value in self.names:
                words = (*self._mention(value).words, Word(" = "), *words)
                yield value, Formula(words, formula.reads)
            else:
                inlined[value] = formula

    def of_element(self, root: Value) -> str | None:
        """A hook's own arithmetic, if it is short and reads no memory."""
        steps = [x for x in walk([root]) if x.operands]
        if not 0 < len(steps) < _MOST_INLINED or not all(isinstance(x, Pointwise) for x in steps):
            return None
        spelled: dict[Value, Formula] = {}
        for x in steps:
            words, level = _spelled(x, [spelled.get(y) or self._mention(y) for y in x.operands])
            spelled[x] = Formula(words, level=level)
        return "".join(word.text for word in spelled[root].words)

    def _mention(self, value: Value) -> Formula:
        match value:
            case Input(position=position):
                return Formula((self.tensor(position),), (value,))
            case Constant(number=number):
                return Formula((Word(f"{number:.4g}" if value.dtype.is_float else str(number)),))
            case Parameter(name=name):
                return Formula((Word(name, Ink.SCALE),))
            case Slot(name=name) | Axis(name=name):
                return Formula((Word(name),))
            case Index(rank=rank, axis=axis):
                axes = ("batch", "head", "row", "column")
                return Formula((Word(axes[axis - rank] if rank <= 4 else f"index{axis}"),))
        ink = Ink.RESULT if value in self._results else Ink.PLAIN
        return Formula((Word(self.names[value], ink),), (value,))

    def tensor(self, position: int) -> Word:
        ink = Ink.SCALE if math.prod(self._graph.tensors[position].dim[-2:]) == 1 else Ink.TENSOR
        return Word(
            self.tensors[position], Ink.RESULT if position in self._graph.producers else ink
        )


def _tensor_names(graph: Graph) -> dict[int, str]:
    """One that the user has not named goes by its port."""
    ports = {
        position: port
        for node in reversed(graph.nodes)
        for port, position in (*node.inputs.items(), *node.outputs.items())
        if isinstance(node, AttentionNode)
    }
    names = {}
    for position in (*graph.inputs, *graph.outputs):
        name, producer = graph.tensors[position].name, graph.producers.get(position)
        if producer and name.startswith(f"{producer.name}::"):
            name = ports.get(position, producer.name)
        names[position] = name or ports.get(position, f"tensor{position}")
    return names


def _labels(graph: Graph, landings: Landings) -> dict[Value, str]:
    """The user's name for a node's result or for the node comes before any of the compiler's."""
    names: dict[Value, str] = {
        value: element.name
        for value, elements in landings.record.elements.items()
        for element in elements
        if isinstance(value, Matmul) and isinstance(element, Slot) and element.name != "acc"
    }
    names |= landings.record.names
    for position, value in landings.record.tensors.items():
        name, node = graph.tensors[position].name, graph.producers.get(position)
        if node and name and not name.startswith(f"{node.name}::"):
            names[value] = name
        elif node and len(node.outputs) == 1 and not _DEFAULT_NODE_NAME.fullmatch(node.name):
            names[value] = node.name
    return names


def _is_cast(value: Value) -> bool:
    return isinstance(value, Pointwise) and value.op is Op.CAST


def _spelled(
    value: Value, operands: list[Formula], ink: Ink = Ink.PLAIN
) -> tuple[tuple[Word, ...], int]:
    """Its words, with its own sign or name in `ink`, and how tightly they bind."""
    first = operands[0]
    match value:
        case Broadcast():
            return first.words, first.level
        case Transpose(permutation=order) if order == last_two_swapped(len(order)):
            return (*first.within(_ATOM), Word(".T")), _ATOM
        case Slice(x=x, ranges=ranges):
            spans = (_span(span, size) for span, size in zip(ranges, x.shape, strict=True))
            return (*first.within(_ATOM), Word(f"[{', '.join(spans).rstrip(':, ') or ':'}]")), _ATOM
        case Gather():
            return (*first.within(_ATOM), Word("["), *_listed(operands[1:]), Word("]")), _ATOM
        case Matmul():
            return (*first.within(_ATOM), Word(" @ "), *operands[1].within(_ATOM)), _PRODUCT
        case Pointwise(op=Op.FMA):  # its addend comes first, and is written last
            operands = [*operands[1:], first]
        case Pointwise(op=op) if op in _INFIX:
            sign, level = _INFIX[op]
            left, right = first.within(level), operands[1].within(level + 1)
            if ink is Ink.DROPPED and is_constant(value.args[1], _NEUTRAL.get(op, math.nan)):
                return (*left, Word(" "), Word(f"{sign} {right[0].text}", ink)), level
            return (*left, Word(" "), Word(sign, ink), Word(" "), *right), level
    name = Word(_function_name(value), Ink.PLAIN if isinstance(value, VIEWS) else ink)
    return (name, Word("("), *_listed(operands), Word(")")), _ATOM


def _span(span: range, size: int) -> str:
    stop = "None" if span.stop < 0 else span.stop
    return (
        ":" if span == range(size) else f"{span.start}:{stop}" + f":{span.step}" * (span.step != 1)
    )


def _listed(operands: Sequence[Formula]) -> list[Word]:
    return [word for operand in operands for word in (Word(", "), *operand.words)][1:]


def _function_name(value: Value) -> str:
    match value:
        case Pointwise(op=Op.CAST):
            return _TYPES.get(value.dtype, value.dtype.triton_name)
        case Pointwise(op=op):
            return _FUNCTIONS.get(op, op.name.lower())
        case Reduce(kind=kind, axis=axis):
            over = {1: "row_", 2: "column_", 3: "head_", 4: "batch_"}
            return over.get(len(value.shape) - axis, f"axis{axis}_") + kind.name.lower()
    return type(value).__name__.lower()
