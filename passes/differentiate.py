"""Reverse-mode differentiation of primitives, into primitives."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from sdpa_graph.nodes.dtypes import FLOAT, INT64
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.primitives import (
    Amax,
    Broadcast,
    Gather,
    Index,
    Matmul,
    Reduce,
    Repeat,
    Reshape,
    Scatter,
    Slice,
    Transpose,
    amax,
    broadcast_to,
    indices_of,
    matmul,
    reduce_axis,
    repeated,
    reshaped,
    transposed,
)
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import (
    Pointwise,
    Value,
    apply,
    broadcast_shapes,
    cast,
    constant,
    equal,
    exp,
    is_constant,
    log,
    walk,
    where,
)

# A gather's gradient, and its indices.
_Lookup = tuple[Value, tuple[Value, ...]]


def _larger_share(g: Value, x: Value, y: Value) -> Value:
    """A tie is shared equally."""
    return where(x >= y, g * where(equal(x, y), 0.5, 1.0), 0.0)


def _sign(x: Value) -> Value:
    return cast(x > 0.0, FLOAT) - cast(x < 0.0, FLOAT)


def _power(g: Value, result: Value, x: Value, y: Value) -> tuple[Value, Value]:
    by_base = where(~equal(y, 0.0), g * y * apply(Op.POW, x, y - 1.0), 0.0)
    return by_base, where(~equal(x, 0.0), g * result * log(x), 0.0)


# From the result's gradient, the result and the operands: the gradient of each operand.
_DERIVATIVES: dict[Op, Callable[..., Sequence[Value | None]]] = {
    Op.ADD: lambda g, _, x, y: (g, g),
    Op.SUB: lambda g, _, x, y: (g, -g),
    Op.MUL: lambda g, _, x, y: (g * y, g * x),
    Op.DIV: lambda g, result, x, y: (g / y, -g * result / y),
    Op.NEG: lambda g, _, x: (-g,),
    Op.ABS: lambda g, _, x: (g * _sign(x),),
    Op.MAX: lambda g, _, x, y: (_larger_share(g, x, y), _larger_share(g, y, x)),
    Op.MIN: lambda g, _, x, y: (_larger_share(g, y, x), _larger_share(g, x, y)),
    Op.MOD: lambda g, result, x, y: (g, g * (result - x) / y),
    Op.POW: _power,
    Op.EXP: lambda g, result, x: (g * result,),
    Op.EXP2: lambda g, result, x: (g * result * math.log(2),),
    Op.COARSE_EXP: lambda g, result, x: (g * result,),
    Op.LOG: lambda g, _, x: (g / x,),
    Op.SQRT: lambda g, result, x: (g * 0.5 / result,),
    Op.RSQRT: lambda g, result, x: (g * -0.5 * result / x,),
    Op.CEIL: lambda g, _, x: (None,),
    Op.FLOOR: lambda g, _, x: (None,),
    Op.POW2_CEIL: lambda g, _, x: (None,),
    Op.SIN: lambda g, _, x: (g * apply(Op.COS, x),),
    Op.COS: lambda g, _, x: (-g * apply(Op.SIN, x),),
    Op.ERF: lambda g, _, x: (g * exp(-x * x) * (2 / math.sqrt(math.pi)),),
    Op.TANH: lambda g, result, x: (g * (1.0 - result * result),),
    Op.SIGMOID: lambda g, result, x: (g * (result * (1.0 - result)),),
    Op.SELECT: lambda g, _, holds, x, y: (None, where(holds, g, 0.0), where(~holds, g, 0.0)),
    Op.CAST: lambda g, _, x: (g,),
    Op.ROUNDED: lambda g, _, x: (g,),
}


def differentiate(
    result: Value, gradient: Value, sources: Sequence[Value], *, barrier: Value, repeatable: bool
) -> list[Value]:
    """The fp32 gradient of each source, given that of `result`. None flows back past `barrier`."""
    order = walk([result], stop=lambda value: value is barrier)
    varying = set(sources)
    for value in order:
        if value.dtype.is_float and value is not barrier and not varying.isdisjoint(value.operands):
            varying.add(value)

    terms: dict[Value, list[Value]] = defaultdict(list, {result: [gradient]})
    # By table. The gradients of its gathers are scattered together.
    lookups: dict[Value, list[_Lookup]] = defaultdict(list)

    def all_terms(value: Value) -> list[Value]:
        terms[value] += _scattered_together(lookups.pop(value, []), value.shape, repeatable)
        return terms[value]

    for value in reversed(order):
        if not all_terms(value) or value is barrier or varying.isdisjoint(value.operands):
            continue
        if isinstance(value, Gather):
            lookups[value.x].append((_total(terms[value]), tuple(map(_unbroadcast, value.indices))))
            continue
        parts = _operand_gradients(value, _total(terms[value]))
        for operand, part in zip(value.operands, parts, strict=False):
            if part is not None and operand in varying:
                terms[operand].append(sum_to(part, operand.shape))
    return [
        broadcast_to(_total(terms[source] or [constant(0.0)]), source.shape) for source in sources
    ]


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes a broadcast. The matrix axes go first, so that no partial sum is as large as `x`."""
    padded = (1,) * (len(x.shape) - len(shape)) + shape
    for axis in reversed(range(len(x.shape))):
        if x.shape[axis] != padded[axis]:
            x = reduce_axis(ReduceKind.SUM, x, axis, padded[axis])
    return reshaped(x, shape)


def _gated(gradient: Value) -> tuple[Value | None, Value]:
    """(condition, value) of a gradient that is zero where the condition is false."""
    match gradient:
        case Pointwise(op=Op.SELECT, args=(condition, kept, zero)) if is_constant(zero, 0):
            inner, kept = _gated(kept)
            if kept.shape == gradient.shape:
                return condition if inner is None else condition & inner, kept
    return None, gradient


def _total(terms: Sequence[Value]) -> Value:
    conditions, values = zip(*map(_gated, terms), strict=True)
    if len(terms) == 1 or None in conditions:
        return reduce(Value.__add__, terms)
    if len(set(conditions)) == 1:
        return where(conditions[0], reduce(Value.__add__, values), 0.0)
    return where(reduce(Value.__or__, conditions), reduce(Value.__add__, terms), 0.0)


def _operand_gradients(value: Value, g: Value) -> Iterator[Value | None]:
    match value:
        case Pointwise(op=op):
            # The gate stays outermost, so a branch that is not taken may hold NaN or infinity.
            condition, g = _gated(g)
            for part in _DERIVATIVES[op](g, value, *value.args):
                yield part if part is None or condition is None else where(condition, part, 0.0)
        case Matmul(left=left, right=right):
            yield matmul(g, transposed(right))
            yield matmul(transposed(left), g)
        case Reduce(x=x, axis=axis):
            yield broadcast_to(repeated(g, axis, x.shape[axis]) * _share(value), x.shape)
        case Amax(x=x):
            is_largest = cast(equal(abs(x), value), FLOAT)
            yield g * _sign(x) * is_largest / sum_to(is_largest, value.shape)
        case Transpose(permutation=permutation):
            yield Transpose(g, tuple(map(permutation.index, range(len(permutation)))))
        case Reshape(x=x):
            yield reshaped(g, x.shape)
        case Broadcast() | Repeat():
            yield g
        case Slice(x=x, ranges=ranges):
            spans = zip(indices_of(g.shape), ranges, strict=True)
            yield Scatter(
                g, tuple(index * span.step + span.start for index, span in spans), x.shape
            )
        case _:
            raise TypeError(f"{type(value).__name__} has no derivative")


def _share(reduction: Reduce) -> Value:
    """The derivative of a reduction by each of its terms."""
    x, axis = reduction.x, reduction.axis

    def spread(kind: ReduceKind, term: Value) -> Value:
        return repeated(reduce_axis(kind, term, axis, reduction.size), axis, x.shape[axis])

    if reduction.kind is ReduceKind.SUM:
        return constant(1.0)
    if reduction.kind is ReduceKind.PRODUCT:
        is_zero = equal(x, 0.0)
        factors = where(is_zero, 1.0, x)
        others_are_nonzero = equal(spread(ReduceKind.SUM, is_zero), is_zero)
        return where(others_are_nonzero, spread(ReduceKind.PRODUCT, factors) / factors, 0.0)
    is_extreme = cast(equal(x, spread(reduction.kind, x)), FLOAT)
    return is_extreme / spread(ReduceKind.SUM, is_extreme)


def _unbroadcast(index: Value) -> Value:
    """The same index, with size 1 on the axes along which it is only repeated."""
    narrow: dict[Value, Value] = {}
    for value in walk([index], stop=lambda x: not isinstance(x, Broadcast | Pointwise | Gather)):
        match value:
            case Broadcast(x=x):
                narrow[value] = narrow[x]
            case Pointwise(args=args):
                narrow[value] = value.with_operands([narrow[arg] for arg in args])
            case Gather(x=x, indices=indices):
                narrow[value] = Gather(x, tuple(narrow[each] for each in indices))
            case _:
                narrow[value] = value
    return narrow[index]


def _varying_shape(g: Value, indices: Sequence[Value]) -> Shape:
    return broadcast_shapes((1,) * len(g.shape), *(index.shape for index in indices))


def _scattered_together(lookups: Sequence[_Lookup], table: Shape, repeatable: bool) -> list[Value]:
    """The elements of a vector differ only in an index, and their sums share one scatter."""
    alike: list[list[_Lookup]] = []
    for lookup in lookups:
        shapes = lookup[0].shape, _varying_shape(*lookup)
        group = next((x for x in alike if (x[0][0].shape, _varying_shape(*x[0])) == shapes), None)
        if group is None:
            alike.append(group := [])
        group.append(lookup)

    scatters = []
    for group in alike:
        shape, varying = group[0][0].shape, _varying_shape(*group[0])
        axis = next((n for n in (-1, -2)[: len(shape)] if varying[n] != shape[n]), None)
        if axis is not None and len(group) > 1:
            lane = Index(len(shape) + 1, 0, len(group))
            sums = _stacked([reduce_axis(ReduceKind.SUM, g, axis) for g, _ in group], lane)
            columns = zip(*(indices for _, indices in group), strict=True)
            indices = tuple(_stacked(column, lane) for column in columns)
            group = [(broadcast_to(sums, broadcast_shapes(sums.shape, lane.shape)), indices)]
        scatters += [_scattered(g, indices, table, repeatable) for g, indices in group]
    return scatters


def _stacked(values: Sequence[Value], lane: Value, first: int = 0) -> Value:
    """The nth value in the nth lane."""
    if len(set(values)) == 1:
        return values[0]
    half = len(values) // 2
    low, high = _stacked(values[:half], lane, first), _stacked(values[half:], lane, first + half)
    return where(lane < first + half, low, high)


def _scattered(g: Value, indices: tuple[Value, ...], shape: Shape, repeatable: bool) -> Value:
    varying = _varying_shape(g, indices)
    # A sum over batches or heads alone would be as large as a matrix of scores.
    if varying[-2:] != g.shape[-2:]:
        g = sum_to(g, varying)
    if not repeatable:
        return Scatter(g, indices, shape)
    # Integers add up alike in any order. No sum of so many can reach 2**63.
    steps = 2.0 ** (62 - math.prod(g.shape).bit_length())
    largest = amax(g)
    unit = where(equal(largest, 0.0), 1.0, largest)
    total = Scatter(cast(where(equal(g, 0.0), 0.0, g / unit * steps), INT64), indices, shape)
    return total / steps * reshaped(unit, (1,))
