"""Immutable values and the pointwise algebra on them.

The same algebra serves whole tensors (`primitives`) and single elements (`elements`).
Values are interned: two that are built alike are one object, so `is` compares structure.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import zip_longest
from typing import Any, TypeAlias

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT8, INT32, INT64, DataType
from sdpa_graph.nodes.op_table import Op, TypeRule
from sdpa_graph.nodes.sizes import Size
from sdpa_graph.nodes.tensor import Shape

Operand: TypeAlias = "Value | float"

_interned: weakref.WeakValueDictionary[tuple[object, ...], Value] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_FIXED_TYPES = {TypeRule.FLOATING: FLOAT, TypeRule.LOGICAL: BOOLEAN}


def _identity(field: object) -> object:
    if isinstance(field, float):
        return repr(field)  # because 0.0 == -0.0 and NaN != NaN
    if isinstance(field, Size):
        return field.tape, field  # which keeps it out of other plans
    if isinstance(field, tuple) and field and not isinstance(field[0], Value):
        return tuple(map(_identity, field))
    return field


class _Interned(type):
    def __call__(cls, *fields: object) -> Any:
        key = (cls, *map(_identity, fields))
        with _interning:
            value = _interned.get(key)
            if value is None:
                value = _interned[key] = super().__call__(*fields)
                # Cached now, while the operands' are, so that a long chain never recurses.
                _ = value.dtype, value.shape, value.axes
        return value


class Value(metaclass=_Interned):
    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    def with_operands(self, operands: Sequence[Value]) -> Value:
        """The same operation on other operands. Rewrites run on element expressions only."""
        raise TypeError(f"{type(self).__name__} cannot be rewritten")

    @cached_property
    def dtype(self) -> DataType:
        return self.operands[0].dtype

    @cached_property
    def shape(self) -> Shape:
        return ()

    @cached_property
    def axes(self) -> frozenset[Value]:
        """The loop axes along which an element expression varies."""
        return frozenset().union(*(operand.axes for operand in self.operands))

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth until it is computed")

    def __add__(self, other: Operand) -> Value:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: float) -> Value:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: float) -> Value:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: float) -> Value:
        return apply(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply(Op.DIV, other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return apply(Op.FLOORDIV, self, other)

    def __mod__(self, other: Operand) -> Value:
        return apply(Op.FLOORMOD, self, other)

    def __neg__(self) -> Value:
        return apply(Op.NEG, self)

    def __abs__(self) -> Value:
        return apply(Op.ABS, self)

    def __lt__(self, other: Operand) -> Value:
        return apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Value:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply(Op.LE, other, self)

    def __and__(self, other: Value) -> Value:
        return apply(Op.AND, self, other)

    def __or__(self, other: Value) -> Value:
        return apply(Op.OR, self, other)

    def __invert__(self) -> Value:
        return apply(Op.NOT, self)


@dataclass(frozen=True, eq=False)
class Constant(Value):
    """A number that is compiled into the kernel."""

    number: float
    type: DataType

    @cached_property
    def dtype(self) -> DataType:
        return self.type


@dataclass(frozen=True, eq=False)
class Parameter(Value):
    """A number that is known when planning but passed at launch, so kernels do not depend on it."""

    name: str
    number: float
    type: DataType

    @cached_property
    def dtype(self) -> DataType:
        return self.type


@dataclass(frozen=True, eq=False)
class Pointwise(Value):
    op: Op
    type: DataType
    args: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.args

    def with_operands(self, operands: Sequence[Value]) -> Value:
        return Pointwise(self.op, self.type, tuple(operands))

    @cached_property
    def dtype(self) -> DataType:
        return self.type

    @cached_property
    def shape(self) -> Shape:
        return broadcast_shapes(*(arg.shape for arg in self.args))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Aligned at the last axis. The caller has checked that the sizes agree."""
    if not any(shapes):  # as with every element expression
        return ()
    return tuple(map(max, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))[::-1]


def constant(number: float, dtype: DataType | None = None) -> Constant:
    if dtype is None:
        if isinstance(number, bool):
            dtype = BOOLEAN
        elif isinstance(number, int | Size):
            dtype = INT32 if -(2**31) <= number < 2**31 else INT64
        else:
            dtype = FLOAT
    if dtype.is_float:
        return Constant(ctypes.c_float(number).value, dtype)
    return Constant(bool(number) if dtype is BOOLEAN else int(number), dtype)


TRUE, FALSE = constant(True), constant(False)
ZERO, ONE = constant(0), constant(1.0)
INFINITY = float("inf")


def is_constant(value: Value, number: float) -> bool:
    return isinstance(value, Constant) and value.number == number


def as_value(operand: Operand) -> Value:
    return operand if isinstance(operand, Value) else constant(operand)


def cast(operand: Operand, dtype: DataType) -> Value:
    """Casts to FP8 saturate. Floats also round to INT8 that way. Any nonzero number is true."""
    value = as_value(operand)
    if value.dtype is dtype:
        return value
    if isinstance(value, Constant) and (dtype in (FLOAT, BOOLEAN) or value.number == 0):
        if value.dtype.is_float or abs(value.number) <= 2**53:  # or it would be rounded twice
            return constant(value.number, dtype)
    if dtype is BOOLEAN:
        return apply(Op.NE, value, 0)
    if FLOAT not in (value.dtype, dtype) and (value.dtype.is_float or dtype.is_float):
        value = cast(value, FLOAT)  # the one conversion that every target has for every type
    return Pointwise(Op.CAST, dtype, (value,))


def _common_type(values: Sequence[Value]) -> DataType:
    dtypes = {value.dtype for value in values}
    if any(dtype.is_float for dtype in dtypes):
        return FLOAT
    return INT64 if INT64 in dtypes else INT32


def apply(op: Op, *operands: Operand) -> Value:
    """Applies `op`, with every conversion that its type rule asks for made explicit."""
    values = [as_value(operand) for operand in operands]
    if op.rule is TypeRule.SELECTION:
        return where(*values)
    dtype = _FIXED_TYPES.get(op.rule) or _common_type(values)
    result_type = BOOLEAN if op.rule is TypeRule.COMPARISON else dtype
    return Pointwise(op, result_type, tuple(cast(value, dtype) for value in values))


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    """Selecting computes nothing, so a narrow type beside itself or a zero stays narrow."""
    choices = [as_value(if_true), as_value(if_false)]
    first, second = choices
    is_operand = first.dtype.is_float or first.dtype is INT8
    keeps_type = first.dtype is second.dtype or (is_operand and is_constant(second, 0))
    dtype = first.dtype if keeps_type else _common_type(choices)
    operands = (cast(condition, BOOLEAN), cast(first, dtype), cast(second, dtype))
    return Pointwise(Op.SELECT, dtype, operands)


def equal(left: Operand, right: Operand) -> Value:
    return apply(Op.EQ, left, right)


def maximum(left: Operand, right: Operand) -> Value:
    return apply(Op.MAX, left, right)


def minimum(left: Operand, right: Operand) -> Value:
    return apply(Op.MIN, left, right)


def exp(value: Value) -> Value:
    return apply(Op.EXP, value)


def log(value: Value) -> Value:
    return apply(Op.LOG, value)


def ceil_div(count: Operand, size: Operand) -> Value:
    return (as_value(count) + (as_value(size) - 1)) // size


def random_bits(seed: Value, offset: Value, at: Sequence[Value]) -> Value:
    """32 uniform bits that depend only on the seed, the offset and (batch, head, row, column)."""
    b, h, i, j = at
    key = Pointwise(Op.RANDOM_KEY, INT64, (cast(seed, INT64), cast(offset, INT64), b, h))
    return Pointwise(Op.RANDOM_BITS, INT32, (key, i, j))


def all_of(conditions: Iterable[Value]) -> Value:
    needed = [condition for condition in dict.fromkeys(conditions) if condition is not TRUE]
    return reduce(Value.__and__, needed) if needed else TRUE


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Every value under `roots`, operands first. Where `stop` holds, the walk goes no deeper."""
    order: list[Value] = []
    seen: set[Value] = set()
    # The values that are waiting for their operands, and what is left of each level above.
    waiting: list[tuple[Value, Iterator[Value]]] = []
    level = iter(roots)
    while True:
        for value in level:
            if value in seen:
                continue
            seen.add(value)
            if not stop(value) and (operands := value.operands):
                waiting.append((value, level))
                level = iter(operands)
                break
            order.append(value)
        else:
            if not waiting:
                return order
            value, level = waiting.pop()
            order.append(value)


def rewrite(
    root: Value,
    rule: Callable[[Value], Value] = lambda value: value,
    replacements: Mapping[Value, Value] | None = None,
) -> Value:
    """Rebuilds `root` from the leaves up, swapping in `replacements` and applying `rule`."""
    done = dict(replacements or {})
    for value in walk([root], stop=done.__contains__):
        if value not in done:
            old = value.operands
            new = old and tuple(map(done.__getitem__, old))
            done[value] = rule(value if new == old else value.with_operands(new))
    provenance.rewritten(done)
    return done[root]


def substitute(root: Value, replacements: Mapping[Value, Value]) -> Value:
    return rewrite(root, replacements=replacements) if replacements else root


def extract(
    root: Value, wanted: Callable[[Value], bool], stand_in: Callable[[Value], Value]
) -> Value:
    """Swaps each largest wanted subexpression for a stand-in."""
    found = [value for value in walk([root], stop=wanted) if wanted(value)]
    return substitute(root, {value: stand_in(value) for value in found})
