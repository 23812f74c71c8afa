"""Torch's reductions and products, of the short vectors that a mod has for each score."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sdpa_graph.pytorch.tracing import arithmetic
from sdpa_graph.pytorch.tracing.arithmetic import add, div, mul, power, sub, where
from sdpa_graph.pytorch.tracing.dtypes import FLOATS, PROMOTED
from sdpa_graph.pytorch.tracing.errors import UntraceableError
from sdpa_graph.pytorch.tracing.functions import isfinite, isnan
from sdpa_graph.pytorch.tracing.indexing import unsqueeze
from sdpa_graph.pytorch.tracing.shapes import axes_of
from sdpa_graph.pytorch.tracing.tape import GRADIENT, Tape, Value, dtype_name


class Extreme(NamedTuple):
    values: Any
    indices: Any


def _vector(tape: Tape, name: str, input: Any, dtype: Any = None) -> Value:
    x = tape.value(input)
    if not x.shape:  # torch would return it, but the user means a row of scores
        raise UntraceableError(
            f"{name} cannot be traced as a reduction of a value with no axes; a mod sees one "
            "score at a time, and may reduce only a short vector, such as table[q_idx]"
        )
    return x if dtype is None else tape.unary("cast", x, dtype_name(dtype))


def _folded(tape: Tape, op: str, x: Value, dtype: str, dim: Any, keepdim: bool) -> Value:
    axes = axes_of(dim, len(x.shape))
    kept = [(axis, size) for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    shape = tuple([1 if axis in axes else size for axis, size in kept])
    operands = [x, *[tape.value(axis, constant=True) for axis in axes]]
    return tape.nary(f"fold_{op}", operands, dtype, shape)


def accumulation(name: str, op: str) -> Callable[..., Value]:
    def record(
        tape: Tape, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Value:
        x = _vector(tape, name, input, dtype)
        widens = dtype is None and x.dtype not in FLOATS
        return _folded(tape, op, x, "int64" if widens else x.dtype, dim, keepdim)

    return record


def mean(
    tape: Tape, input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    x = _vector(tape, "mean", input, dtype)
    if x.dtype not in FLOATS:
        raise UntraceableError(f"mean takes floats, not {x.dtype}; convert it with .float()")
    total = _folded(tape, "add", x, x.dtype, dim, keepdim)
    return div(tape, total, math.prod(x.shape) / math.prod(total.shape))


def count_nonzero(tape: Tape, input: Any, dim: Any = None) -> Value:
    x = tape.unary("cast", _vector(tape, "count_nonzero", input), "bool")
    return _folded(tape, "add", x, "int64", dim, False)


def quantifier(name: str, op: str) -> Callable[..., Value]:
    def record(tape: Tape, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
        x = _vector(tape, name, input)
        holds = _folded(tape, op, x, "bool", dim, keepdim)
        return tape.unary("cast", holds, "uint8") if x.dtype == "uint8" else holds

    return record


def extreme(name: str) -> Callable[..., Value]:
    """`amax` or `amin`, whose gradient is shared equally by all that tie."""

    def record(tape: Tape, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
        x, op = _vector(tape, f"a{name}", input), f"{name}imum"
        result = _folded(tape, op, x, x.dtype, dim, keepdim)
        if not x.depends & GRADIENT:
            return result
        extreme = _folded(tape, op, x, x.dtype, dim, True)
        ties = tape.compare("eq", x, extreme)
        # These add up to zero, and their gradient cancels the uneven one of `result`.
        gaps = where(tape, ties, sub(tape, x, extreme), 0)
        total, count = [_folded(tape, "add", each, x.dtype, dim, keepdim) for each in (gaps, ties)]
        return where(
            tape, isfinite(tape, result), add(tape, result, div(tape, total, count)), result
        )

    return record


def _first_extreme(tape: Tape, name: str, x: Value, dim: Any, keepdim: bool) -> Extreme:
    """A NaN counts as the extreme."""
    axes = axes_of(dim, len(x.shape))
    if len(axes) > 1:
        raise UntraceableError(f"the place of a {name} cannot be traced along several axes")
    size, extreme = x.shape[axes[0]], _folded(tape, f"{name}imum", x, x.dtype, dim, True)
    ties = tape.binary("or", tape.compare("eq", x, extreme), isnan(tape, x), "bool")
    lanes = tape.lanes(range(size), len(x.shape) - 1 - axes[0])
    places = where(tape, ties, lanes, tape.value(size, constant=True))
    is_first = tape.compare("eq", lanes, _folded(tape, "minimum", places, "int32", dim, True))
    only = where(tape, is_first, x, tape.fill(0, x.dtype))
    return Extreme(
        _folded(tape, "add", only, x.dtype, dim, keepdim),
        _folded(tape, "minimum", places, "int64", dim, keepdim),
    )


def place_of_extreme(name: str) -> Callable[..., Value]:
    def record(tape: Tape, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        return _first_extreme(tape, name, _vector(tape, f"arg{name}", input), dim, keepdim).indices

    return record


def extreme_of_any_form(name: str) -> Callable[..., Any]:
    """`max` and `min` compare two tensors, or reduce one, or do so along an axis with indices."""

    def record(
        tape: Tape, input: Any, other: Any = None, keepdim: bool = False, *, dim: Any = None
    ) -> Any:
        if other is not None and not isinstance(other, int | float):
            return arithmetic.extreme(f"{name}imum")(tape, input, other)
        x, dim = _vector(tape, name, input), dim if other is None else other
        return (
            extreme(name)(tape, x) if dim is None else _first_extreme(tape, name, x, dim, keepdim)
        )

    return record


def norm(
    tape: Tape,
    input: Any,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    ord: Any = None,
) -> Value:
    x, p = _vector(tape, "norm", input, dtype), p if ord is None else ord
    is_euclidean = p is None or p == "fro"
    if x.dtype not in FLOATS or not (is_euclidean or len(axes_of(dim, len(x.shape))) == 1):
        raise UntraceableError("norm takes floats, and an order only along one axis")
    if not is_euclidean and p not in (1, 2, math.inf):
        raise UntraceableError(f"norm cannot be traced with order {p}, but with 1, 2 or inf")
    if p == math.inf:
        return extreme("max")(tape, tape.unary("abs", x, x.dtype), dim, keepdim)
    terms = tape.unary("abs", x, x.dtype) if p == 1 else power(tape, x, 2)
    total = _folded(tape, "add", terms, x.dtype, dim, keepdim)
    if p == 1:
        return total
    # At zero the root's slope is infinite, and torch's norm has none.
    return where(tape, tape.compare("eq", total, 0), 0, tape.unary("sqrt", total, x.dtype))


def matmul(tape: Tape, input: Any, other: Any) -> Value:
    x, y = _vector(tape, "matmul", input), _vector(tape, "matmul", other)
    axis = -1 if len(y.shape) == 1 else -2
    if x.shape[-1] != y.shape[axis] or "bool" in (x.dtype, y.dtype):
        raise UntraceableError(f"{x.dtype} {x.shape} and {y.dtype} {y.shape} have no product")
    left = x if axis == -1 else unsqueeze(tape, x, -1)
    right = unsqueeze(tape, y, -3) if axis == -2 and len(x.shape) > 1 else y
    return _folded(tape, "add", mul(tape, left, right), PROMOTED[x.dtype][y.dtype], axis, False)


def dot(tape: Tape, input: Any, tensor: Any) -> Value:
    x, y = _vector(tape, "dot", input), _vector(tape, "dot", tensor)
    if len(x.shape) > 1 or len(y.shape) > 1:
        raise UntraceableError(f"dot takes two vectors, not shapes {x.shape} and {y.shape}")
    return matmul(tape, x, y)
