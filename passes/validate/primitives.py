"""What each primitive asks of its operands: all that the later passes take for granted."""

import math
from collections.abc import Callable, Sequence
from itertools import starmap, zip_longest

from sdpa_graph.nodes.checks import Capacity, Check, Rule, Scope
from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT32, INT64, INTEGERS, DataType
from sdpa_graph.nodes.expanded import Step
from sdpa_graph.nodes.op_table import Op, TypeRule
from sdpa_graph.nodes.primitives import (
    MAX_PARTS,
    Amax,
    Broadcast,
    Gather,
    Index,
    Input,
    Matmul,
    Reduce,
    Repeat,
    Reshape,
    Scatter,
    Slice,
    Summation,
    Transpose,
    are_multiplied,
)
from sdpa_graph.nodes.tensor import Shape, broadcast_together, broadcasts_to
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value, apply, cast
from sdpa_graph.passes.validate.tensors import FLOAT_MAX, MAX_AXES, MAX_AXIS_SIZE

_FIXED_TYPES = {
    Op.RANDOM_KEY: (INT64, (INT64, INT64, INT32, INT32)),
    Op.RANDOM_BITS: (INT32, (INT64, INT32, INT32)),
}
_DIVISIONS = (Op.FLOORDIV, Op.FLOORMOD)
_ON_BITS = (Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR, Op.BIT_NOT, Op.SHIFT_LEFT, Op.SHIFT_RIGHT)
_LEAVES = (Input, Constant, Parameter, Capacity, Index)


def unmet_need(step: Step, operands: Sequence[Value]) -> str:
    """What the step needs and lacks, or "" if it can be built."""
    count = _operand_count(step, operands)
    if len(operands) != count:
        return f"{count} operand{'s' * (count != 1)}"
    takes_scalars = step.primitive in (Pointwise, Broadcast, *_LEAVES)
    if not takes_scalars and not operands[0].shape:
        return "an operand that has an axis"
    if step.primitive is Input:
        return ""
    return _RULES[step.primitive](*operands, **step.attributes)


def _operand_count(step: Step, operands: Sequence[Value]) -> int:
    if step.primitive in _LEAVES:
        return 0
    if step.primitive is Pointwise:
        return sum(f"{{{number}}}" in step.attributes["op"].source for number in range(4))
    if step.primitive is Check:
        return max(len(step.attributes["rules"]), len(operands), 1)
    if step.primitive is Gather:
        return 1 + len(operands[0].shape) if operands else 2
    if step.primitive is Scatter:
        return 1 + len(step.attributes["dim"])
    return 2 if step.primitive is Matmul else 1


def _unless(holds: bool, need: str) -> str:
    return "" if holds else need


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _is_integer(number: float, dtype: DataType) -> bool:
    limit = 2 ** (8 * dtype.itemsize - 1)
    return -limit <= number < limit and number == int(number)


def _parameter(number: float, type: DataType, name: str = "") -> str:
    if type is FLOAT:
        return _unless(not FLOAT_MAX < abs(number) < math.inf, "a number that fits FLOAT")
    is_integer = type in INTEGERS and _is_integer(number, type)
    return _unless(is_integer, "a number of its type, which is FLOAT, INT32 or INT64")


def _constant(number: float, type: DataType) -> str:
    is_plain = number == 0 or (number == 1 and type is BOOLEAN)
    return "" if is_plain else _parameter(number, type)


def _index(rank: int, axis: int, size: int) -> str:
    return _unless(0 <= axis < rank <= MAX_AXES, f"an axis below a rank of at most {MAX_AXES}")


def _pointwise(*args: Value, op: Op, type: DataType) -> str:
    if not broadcast_together(*(arg.shape for arg in args)):
        return "operands that broadcast"
    if not _is_typed(op, type, tuple(arg.dtype for arg in args)):
        return f"the types that {op.name} takes and gives, with each cast a step of its own"
    second = args[-1]
    if op is Op.SHARE:
        is_total = isinstance(second, Parameter) and second.number >= 0 and type is INT32
        return _unless(is_total, "an INT32 parameter of 0 or more as its second operand")
    if op in _DIVISIONS and isinstance(second, Constant):
        return _unless(second.number > 0, "a constant that is positive")
    return ""


def _is_typed(op: Op, result: DataType, dtypes: tuple[DataType, ...]) -> bool:
    """Whether the algebra of values would make this very operation of such operands."""
    if op.rule is TypeRule.FIXED:
        return (result, dtypes) == _FIXED_TYPES[op]
    if op in (*_DIVISIONS, *_ON_BITS) and result not in INTEGERS:
        return False
    args = tuple(Input(number, (), dtype) for number, dtype in enumerate(dtypes))
    made = cast(args[0], result) if op is Op.CAST else apply(op, *args)
    return made is Pointwise(op, result, args)


def _matmul(left: Value, right: Value, summation: Summation) -> str:
    if not are_multiplied(left.dtype, right.dtype):
        return "operands of one float type, of FP8's two, or of INT8"
    a, b = left.shape, right.shape
    if not (len(a) == len(b) >= 2 and a[-1] == b[-2] and broadcast_together(a[:-2], b[:-2])):
        return "matrices of one rank that can be multiplied, in batches that broadcast"
    parts, part_size = summation.parts, summation.part_size
    if part_size is None:
        is_sound = parts is None or 0 < parts <= MAX_PARTS
    else:
        is_sound = parts is None and a[-1] <= part_size * MAX_PARTS
    return _unless(is_sound, f"1 to {MAX_PARTS} parts, by their number or by their size")


def _reduce(x: Value, kind: object, axis: int, size: int) -> str:
    fits = x.dtype is FLOAT and 0 <= axis < len(x.shape) and _divides(size, x.shape[axis])
    return _unless(fits, "a FLOAT operand, one of its axes, and a size that divides that axis")


def _amax(x: Value, dim: Shape) -> str:
    fits = len(dim) == len(x.shape) and all(map(_divides, dim, x.shape)) and max(dim[-2:]) == 1
    return _unless(fits and x.dtype is FLOAT, "a FLOAT operand, in groups of whole matrices")


def _gather(x: Value, *indices: Value) -> str:
    fits = broadcast_together(*(index.shape for index in indices))
    are_integers = all(index.dtype in INTEGERS for index in indices)
    return _unless(fits and are_integers, "INT32 or INT64 indices that broadcast")


def _scatter(x: Value, *indices: Value, dim: Shape) -> str:
    fits = all(index.dtype in INTEGERS and broadcasts_to(index.shape, x.shape) for index in indices)
    need = "FLOAT or INT64 terms, and INT32 or INT64 indices that broadcast to them"
    return _unless(fits and bool(dim) and x.dtype in (FLOAT, INT64), need)


def _transpose(x: Value, permutation: tuple[int, ...]) -> str:
    return _unless(sorted(permutation) == list(range(len(x.shape))), "each axis once")


def _reshape(x: Value, dim: Shape) -> str:
    return _unless(bool(dim) and math.prod(dim) == math.prod(x.shape), "as many elements")


def _broadcast(x: Value, dim: Shape) -> str:
    return _unless(
        broadcasts_to(x.shape, dim) and dim != x.shape,
        "a larger dim that its operand broadcasts to",
    )


def _slice(x: Value, ranges: tuple[range, ...]) -> str:
    fits = len(ranges) == len(x.shape) and all(
        span and 0 <= span[0] < size <= MAX_AXIS_SIZE and 0 <= span[-1] < size
        for span, size in zip(ranges, x.shape, strict=True)
    )
    return _unless(fits, "a range for each axis, that lies within it and is not empty")


def _repeat(x: Value, axis: int, times: int) -> str:
    return _unless(0 <= axis < len(x.shape), "one of its operand's axes")


def _capacity(name: str, number: int, type: DataType, position: int) -> str:
    return _unless(type is INT64 and number >= 0, "the type INT64") or _parameter(number, type)


def _check(*args: Value, rules: tuple[Rule, ...]) -> str:
    batch = args[0].shape[0]

    def fits(x: Value, scope: Scope | None) -> bool:
        entries = x.shape[2:3] if scope is Scope.OWN else (1,)
        is_share = isinstance(x, Pointwise) and x.op is Op.SHARE
        dtypes = (BOOLEAN,) if scope in (Scope.OWN, Scope.ALL) else INTEGERS
        has_form = x.dtype in dtypes and x.shape == (batch, 1, *entries, 1)
        return has_form and (is_share or scope is not Scope.TOTAL)

    are_sound = all(starmap(fits, zip_longest(args, (rule.scope for rule in rules))))
    return _unless(
        bool(rules) and are_sound, "an operand of each rule's form, and then lengths or starts"
    )


_RULES: dict[type[Value], Callable[..., str]] = {
    Constant: _constant,
    Parameter: _parameter,
    Capacity: _capacity,
    Check: _check,
    Index: _index,
    Pointwise: _pointwise,
    Matmul: _matmul,
    Reduce: _reduce,
    Amax: _amax,
    Gather: _gather,
    Scatter: _scatter,
    Transpose: _transpose,
    Reshape: _reshape,
    Broadcast: _broadcast,
    Slice: _slice,
    Repeat: _repeat,
}
