"""Turns a program into the callbacks of a graph's attention node."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT32, INT64, DataType
from sdpa_graph.pytorch.tracing import float_formulas, integer_formulas
from sdpa_graph.pytorch.tracing.dtypes import (
    FLOATS,
    INTEGER_BITS,
    NARROW_FLOATS,
    TORCH_DTYPES,
    wrapped,
)
from sdpa_graph.pytorch.tracing.program import ARGUMENTS, COMPARISONS, Step, number_in, steps_of
from sdpa_graph.pytorch.tracing.unrolling import unrolled

Callback: TypeAlias = Callable[..., GraphTensor]

_COMPARISONS = {name: f"cmp_{name}" for name in COMPARISONS} | {"ne": "cmp_neq"}


def callbacks(
    program: str, tensors: Sequence[GraphTensor], integers: Sequence[GraphTensor]
) -> tuple[Callback | None, Callback | None]:
    """`score_mod(graph, s)` and `mask_mod(graph, b, h, i, j)`, or None for a mod not traced."""
    score_steps, mask_steps = (unrolled(steps_of(program, role)) for role in ARGUMENTS)

    def score_mod(graph: PyGraph, s: GraphTensor) -> GraphTensor:
        used = {operand for step in score_steps.values() for operand in step.operands}
        indices = enumerate(ARGUMENTS["mask_mod"])
        arguments = {name: graph.gen_index(s, axis) for axis, name in indices if name in used}
        return _Lowering(graph, score_steps, {"score": s, **arguments}, tensors, integers).run()

    def mask_mod(graph: PyGraph, *indices: GraphTensor) -> GraphTensor:
        arguments = dict(zip(ARGUMENTS["mask_mod"], indices, strict=True))
        return _Lowering(graph, mask_steps, arguments, tensors, integers).run()

    return score_mod if score_steps else None, mask_mod if mask_steps else None


def _register_type(dtype: str) -> DataType:
    """The type in which values of a torch dtype are computed."""
    if dtype in FLOATS:
        return FLOAT
    return {"bool": BOOLEAN, "int64": INT64}.get(dtype, INT32)


class _Lowering:
    def __init__(
        self,
        graph: PyGraph,
        steps: Mapping[str, Step],
        arguments: Mapping[str, GraphTensor],
        tensors: Sequence[GraphTensor],
        integers: Sequence[GraphTensor],
    ) -> None:
        self._graph = graph
        self._steps = steps
        self._tensors = tensors
        self._values = {**arguments, **{f"n{at}": each for at, each in enumerate(integers)}}
        self._types = dict.fromkeys(self._values, INT32) | {"score": FLOAT}

    def run(self) -> GraphTensor:
        for name, step in self._steps.items():
            result = self._values[name] = self._lowered(step)
            self._types[name] = _register_type(step.result_dtype)
        return result

    def _lowered(self, step: Step) -> GraphTensor:
        graph, register = self._graph, _register_type(step.dtype)
        if step.op == "read":
            return self._read(step)
        if step.op == "where":
            holds = self._tensor(step.operands[0], BOOLEAN)
            x, y = (self._tensor(name, register) for name in step.operands[1:])
            if register is BOOLEAN:  # as logic, which the analysis of masks can read
                return holds & x | ~holds & y
            return graph.binary_select(x, y, holds)
        if step.op in (*ARGUMENTS, "copy"):
            return self._tensor(step.operands[0], register)
        if step.op == "cast":
            return self._narrowed(self._tensor(step.operands[0], register), step.dtype)

        operands = [self._promoted(name, step) for name in step.operands]
        if step.op in COMPARISONS:
            return self._compared(step, operands)
        if register is FLOAT:
            return float_formulas.FORMULAS[step.op](graph, *operands)
        if register is BOOLEAN:
            return integer_formulas.LOGIC[step.op](graph, *operands)
        result = integer_formulas.apply(graph, step.op, 8 * register.itemsize, operands)
        return self._narrowed(self._converted(result, register), step.dtype)

    def _compared(self, step: Step, operands: Sequence[GraphTensor | float]) -> GraphTensor:
        """|x| < n becomes x < n and -x < n, from which a window's loop bounds can be derived."""
        compare: Callback = getattr(self._graph, _COMPARISONS[step.op])
        is_order = step.op not in ("eq", "ne") and step.dtype in ("int32", "int64", "float32")
        for side, name in enumerate(step.operands):
            source = self._steps.get(name)
            if is_order and source and source.op == "abs" and source.dtype in ("int32", "int64"):
                x = self._values[source.operands[0]]
                first, second = (
                    compare(*operands[:side], y, *operands[side + 1 :]) for y in (x, -x)
                )
                is_bounded_above = (step.op in ("lt", "le")) == (side == 0)
                return first & second if is_bounded_above else first | second
        return compare(*operands)

    def _read(self, step: Step) -> GraphTensor:
        source, *names = step.operands
        table = self._tensors[int(source[1:])]
        indices: list[Any] = [self._operand(name, self._types.get(name, INT32)) for name in names]
        element = self._graph.gather(table, indices) if indices else table
        return self._converted(element, _register_type(step.dtype))

    def _promoted(self, name: str, step: Step) -> GraphTensor | float:
        """An operand in its step's own type, but for arithmetic on floats, which is all fp32."""
        operand, source = self._operand(name, _register_type(step.dtype)), self._steps.get(name)
        if step.dtype in INTEGER_BITS and step.op != "pow":
            if not isinstance(operand, GraphTensor):
                return wrapped(int(operand), step.dtype)
            is_in_range = source is not None and source.result_dtype == step.dtype
            return operand if is_in_range else self._narrowed(operand, step.dtype)
        if step.op in COMPARISONS and step.dtype in ("float16", "bfloat16"):
            return self._narrowed(self._tensor(name, FLOAT), step.dtype)
        return operand

    def _operand(self, name: str, register: DataType) -> GraphTensor | float:
        """A number stays a number, so that a formula can take a shorter way with it."""
        if name not in self._values:
            number = number_in(name)
            if register is FLOAT:
                return float(number)
            return bool(number) if register is BOOLEAN else int(number)
        value = self._values[name]
        return value if self._types[name] is register else self._converted(value, register)

    def _tensor(self, name: str, register: DataType) -> GraphTensor:
        operand = self._operand(name, register)
        return operand if isinstance(operand, GraphTensor) else self._converted(operand, register)

    def _converted(self, x: GraphTensor | float, data_type: Any) -> GraphTensor:
        return self._graph.identity(x).set_data_type(data_type)

    def _narrowed(self, x: GraphTensor, dtype: str) -> GraphTensor:
        """Rounds or wraps a value to a dtype that is narrower than its register."""
        if dtype in NARROW_FLOATS:
            return self._converted(self._converted(x, TORCH_DTYPES[dtype]), FLOAT)
        if (bits := INTEGER_BITS.get(dtype, 32)) < 32:
            lowest = 0 if dtype == "uint8" else -(1 << bits - 1)
            return self._graph.bitwise_and(x - lowest, (1 << bits) - 1) + lowest
        return x
