"""Sums and comparisons of captured float64, such as timestamps, whose gaps fp32 would lose.

A value stands for its nearest fp32. Beside it goes its rest: what that rounding lost, as another.
"""

import math

from sdpa_graph.pytorch.tracing.dtypes import FLOATS
from sdpa_graph.pytorch.tracing.tape import Row, Tape, Value


def are_exact(tape: Tape, x: Value, y: Value) -> bool:
    """Whether both have a known rest, and one is a float64."""
    if x.name not in tape.doubles and y.name not in tape.doubles:
        return False
    return all(
        v.name in tape.doubles or v.dtype == "float" or v.dtype not in FLOATS for v in (x, y)
    )


def combined(tape: Tape, op: str, x: Value, y: Value) -> Value:
    """`op` is "add" or "sub"."""
    (x, x_rest), (y, y_rest) = _parts(tape, x), _parts(tape, y)
    if op == "sub":
        y, y_rest = [tape.unary("neg", each, "float64") for each in (y, y_rest)]
    rough, lost = _two_sum(tape, x, y)
    total, rest = _two_sum(tape, rough, _add(tape, lost, _add(tape, x_rest, y_rest)))
    tape.doubles[total.name] = rest
    return total


def compared(tape: Tape, op: str, x: Value, y: Value) -> Value:
    (x, x_rest), (y, y_rest) = _parts(tape, x), _parts(tape, y)
    choice = [tape.compare("eq", x, y), tape.compare(op, x_rest, y_rest), tape.compare(op, x, y)]
    return tape.nary("where", choice, "bool", tape.joint_shape(choice))


def _parts(tape: Tape, x: Value) -> tuple[Value, Value]:
    """Both are labelled float64, so that neither gives way to a narrower vector."""
    nearest, source = tape.unary("cast", x, "float64"), tape.doubles.get(x.name, x)
    if isinstance(source, Row):
        exact = source.tensor.detach()
        rests = (exact - exact.float()).float().nan_to_num(0.0, 0.0, 0.0)
        rest = tape.read(rests, [index for index in source.indices if index is not None])
    elif source.dtype == "float":
        number = float(source.name)
        nearest, rest = _split(tape, number) if abs(number) < 1e38 else (nearest, tape.value(0))
    elif source.dtype not in FLOATS:
        rest = tape.binary("sub", source, tape.unary("cast", nearest, "int64"), "int64")
    else:
        rest = source
    return nearest, tape.unary("cast", rest, "float64")


def _split(tape: Tape, number: float) -> tuple[Value, Value]:
    """Dynamo can trace this rounding to 24 bits."""
    fraction, exponent = math.frexp(number)
    nearest = math.ldexp(round(fraction * 2**24) / 2**24, exponent)
    return tape.fill(nearest, "float64"), tape.value(number - nearest)


def _add(tape: Tape, x: Value, y: Value) -> Value:
    return tape.binary("add", x, y, "float64")


def _two_sum(tape: Tape, x: Value, y: Value) -> tuple[Value, Value]:
    """Knuth's: the rounded sum and its exact error, or 0 where the sum is not finite."""

    def sub(left: Value, right: Value) -> Value:
        return tape.binary("sub", left, right, "float64")

    total = _add(tape, x, y)
    from_y = sub(total, x)
    error = _add(tape, sub(x, sub(total, from_y)), sub(y, from_y))
    choice = [tape.compare("eq", error, error), error, tape.value(0)]
    return total, tape.nary("where", choice, "float64", total.shape)
