"""Torch's arithmetic, comparisons and logic, with its signatures and its type promotion."""

from collections.abc import Callable
from typing import Any, TypeAlias

from sdpa_graph.pytorch.tracing import doubles
from sdpa_graph.pytorch.tracing.dtypes import FLOATS, PROMOTED, wrapped
from sdpa_graph.pytorch.tracing.errors import UntraceableError
from sdpa_graph.pytorch.tracing.tape import POSITION, Row, Tape, Value

Binary: TypeAlias = Callable[[Tape, Any, Any], Value]


def add(tape: Tape, input: Any, other: Any, *, alpha: Any = None) -> Value:
    x, y = tape.value(input), tape.value(other if alpha is None else mul(tape, other, alpha))
    if tape.doubles and doubles.are_exact(tape, x, y):
        return doubles.combined(tape, "add", x, y)
    return tape.binary("add", x, y, PROMOTED[x.dtype][y.dtype])


def sub(tape: Tape, input: Any, other: Any, *, alpha: Any = None) -> Value:
    x, y = tape.value(input), tape.value(other if alpha is None else mul(tape, other, alpha))
    if x.dtype == "bool" or y.dtype == "bool":
        raise UntraceableError("torch does not subtract bools; use ~ or ^, or convert with .int()")
    if tape.doubles and doubles.are_exact(tape, x, y):
        return doubles.combined(tape, "sub", x, y)
    return tape.binary("sub", x, y, PROMOTED[x.dtype][y.dtype])


def rsub(tape: Tape, input: Any, other: Any, *, alpha: Any = None) -> Value:
    return sub(tape, other, input, alpha=alpha)


def mul(tape: Tape, input: Any, other: Any) -> Value:
    if not isinstance(input, Value):
        input, other = other, input
    x = tape.value(input)
    # Loop bounds come only from a mask whose positions have known factors.
    y = tape.value(other, constant=tape.is_mask and x.depends & POSITION != 0)
    return tape.binary("mul", x, y, PROMOTED[x.dtype][y.dtype])


def div(tape: Tape, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        x, y = tape.value(input), tape.value(other)
        return tape.binary("div", x, y, PROMOTED[PROMOTED[x.dtype][y.dtype]]["float"])
    if rounding_mode not in ("floor", "trunc"):
        raise UntraceableError(f"rounding_mode is {rounding_mode!r}, not None, 'floor' or 'trunc'")
    return division(f"{rounding_mode}_divide")(tape, input, other)


def division(op: str) -> Binary:
    """A whole quotient or a remainder. It is far quicker with a divisor that is compiled in."""

    def record(tape: Tape, input: Any, other: Any) -> Value:
        x, y = tape.value(input), tape.value(other, constant=True)
        dtype = PROMOTED[x.dtype][y.dtype]
        if dtype == "bool":
            raise UntraceableError(f"{op} takes numbers, not bools")
        if dtype not in FLOATS and y.name.lstrip("-").isdigit() and not wrapped(int(y.name), dtype):
            raise UntraceableError("an integer is divided by zero")
        return tape.binary(op, x, y, dtype)

    return record


def power(tape: Tape, input: Any, exponent: Any) -> Value:
    x, y = tape.value(input, constant=True), tape.value(exponent, constant=True)
    dtype = PROMOTED[x.dtype][y.dtype]
    if dtype == "bool":
        raise UntraceableError("pow takes numbers, not bools")
    if dtype not in FLOATS and y.name.startswith("-"):
        raise UntraceableError("torch does not raise an integer to a negative integer power")
    return tape.binary("pow", x, y, dtype)


def _holding(x: Value, y: Value) -> str:
    """The type of a choice. Torch refuses a number that would wrap, and here it widens the type."""
    dtype = PROMOTED[x.dtype][y.dtype]
    return "int64" if x.overflows(dtype) or y.overflows(dtype) else dtype


def extreme(op: str) -> Binary:
    def record(tape: Tape, input: Any, other: Any) -> Value:
        x, y = tape.value(input), tape.value(other)
        return tape.binary(op, x, y, _holding(x, y))

    return record


def comparison(op: str) -> Binary:
    def record(tape: Tape, input: Any, other: Any) -> Value:
        if tape.doubles:
            input, other = tape.value(input), tape.value(other)
            if doubles.are_exact(tape, input, other):
                return doubles.compared(tape, op, input, other)
        return tape.compare(op, input, other)

    return record


def bitwise(op: str) -> Binary:
    def record(tape: Tape, input: Any, other: Any) -> Value:
        x, y = tape.value(input, constant=True), tape.value(other, constant=True)
        dtype = PROMOTED[x.dtype][y.dtype]
        if dtype == "bool" and op.endswith("shift"):
            raise UntraceableError("a shift takes integers, not bools")
        if dtype in FLOATS:
            raise UntraceableError(
                f"bitwise {op} takes bools or integers, not {dtype}; & and | bind more tightly "
                "than a comparison, so write (a < b) & (c < d)"
            )
        return tape.binary(op, x, y, dtype)

    return record


def bitwise_not(tape: Tape, input: Any) -> Value:
    x = tape.value(input)
    if x.dtype in FLOATS:
        raise UntraceableError(f"~ takes a bool or an integer, not {x.dtype}")
    return tape.unary("not", x, x.dtype)


def logical(op: str) -> Binary:
    def record(tape: Tape, input: Any, other: Any) -> Value:
        return tape.binary(op, tape.value(input), tape.value(other), "bool")

    return record


def logical_not(tape: Tape, input: Any) -> Value:
    return tape.unary("not", tape.value(input), "bool")


def where(tape: Tape, condition: Any, input: Any, other: Any) -> Value:
    x, y = tape.value(input), tape.value(other)
    return _select(tape, condition, x, y, _holding(x, y))


def where_method(tape: Tape, input: Any, condition: Any, other: Any) -> Value:
    return where(tape, condition, input, other)


def masked_fill(tape: Tape, input: Any, mask: Any, value: Any) -> Value:
    x = tape.value(input)
    return _select(tape, mask, tape.fill(value, x.dtype), x, x.dtype)


def _select(tape: Tape, condition: Any, x: Value, y: Value, dtype: str) -> Value:
    holds = tape.value(condition)
    if holds.dtype != "bool":
        raise UntraceableError(f"a condition must be bool, not {holds.dtype}")
    operands = holds, x, y
    return tape.nary("where", operands, dtype, tape.joint_shape(operands))


def clamp(tape: Tape, input: Any, min: Any = None, max: Any = None) -> Value | Row:
    if min is None and max is None:
        raise UntraceableError("clamp needs min or max")
    x = input if min is None else clamp_min(tape, input, min)
    return x if max is None else clamp_max(tape, x, max)


def clamp_min(tape: Tape, input: Any, min: Any) -> Value:
    return extreme("clamp_min")(tape, input, min)


def clamp_max(tape: Tape, input: Any, max: Any) -> Value:
    return extreme("clamp_max")(tape, input, max)


def addcmul(tape: Tape, input: Any, tensor1: Any, tensor2: Any, *, value: Any = None) -> Value:
    return add(tape, input, mul(tape, tensor1, tensor2), alpha=value)


def addcdiv(tape: Tape, input: Any, tensor1: Any, tensor2: Any, *, value: Any = None) -> Value:
    return add(tape, input, div(tape, tensor1, tensor2), alpha=value)


def lerp(tape: Tape, input: Any, end: Any, weight: Any) -> Value:
    return addcmul(tape, input, sub(tape, end, input), weight)
