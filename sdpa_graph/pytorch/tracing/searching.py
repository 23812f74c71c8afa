"""`searchsorted` and `bucketize`, by bisection: a sorted sequence may have any length."""

from typing import Any

from sdpa_graph.pytorch.symbolic import holds
from sdpa_graph.pytorch.tracing.arithmetic import add, logical_not, where
from sdpa_graph.pytorch.tracing.errors import UntraceableError
from sdpa_graph.pytorch.tracing.indexing import getitem
from sdpa_graph.pytorch.tracing.tape import Tape, Value


def searchsorted(
    tape: Tape,
    sorted_sequence: Any,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Value:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise UntraceableError(f"side cannot be {side!r} when right is {right}")
    if len(sorted_sequence.shape) != 1:
        raise UntraceableError(
            f"the sorted sequence has shape {tuple(sorted_sequence.shape)}; "
            "index it down to one axis, as in boundaries[h]"
        )
    x, length = tape.value(input), sorted_sequence.shape[0]
    limit, strides = tape.value(length), [1]
    # A symbolic length is tied to its power of two if it may be, or else takes every step.
    while len(strides) < 31 and not holds(length < strides[0] * 2):
        strides.insert(0, strides[0] * 2)

    count = tape.fill(0, "int32", x.shape)
    for stride in strides:
        last = add(tape, count, tape.value(stride - 1, constant=True))
        entry = getitem(
            tape, sorted_sequence, last if sorter is None else getitem(tape, sorter, last)
        )
        # Negated, so that NaN sorts last.
        is_before = logical_not(
            tape, tape.compare("gt" if right or side == "right" else "ge", entry, x)
        )
        passes = tape.binary("and", is_before, tape.compare("lt", last, limit), "bool")
        count = where(tape, passes, add(tape, last, 1), count)
    return count if out_int32 else tape.unary("cast", count, "int64")


def bucketize(
    tape: Tape, input: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False
) -> Value:
    return searchsorted(tape, boundaries, input, out_int32=out_int32, right=right)
