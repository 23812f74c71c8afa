"""Floats that end in a step, where a last bit moves a bucket's edge or flips a comparison.

They are computed as written and rounded as torch rounds them, unless they read a product, whose
last bits are not fixed in any case.
"""

from collections.abc import Callable

from sdpa_graph.nodes.elements import Slot, is_per_head
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import Pointwise, Value, apply, rewrite, walk

_JUMPING = Op.FLOOR, Op.CEIL, Op.POW2_CEIL, Op.MOD


def is_step(value: Value) -> bool:
    return not value.dtype.is_float or (isinstance(value, Pointwise) and value.op in _JUMPING)


def has_slot(value: Value) -> Recursion[bool]:
    for operand in value.operands:
        if (yield (operand,)):
            return True
    return isinstance(value, Slot)


def rewrite_roughly(root: Value, rule: Callable[[Value], Value]) -> Value:
    """Applies a rule that changes the rounding, wherever that does no harm."""
    reads_product = unrolled(has_slot)
    return rewrite(root, rule, {x: x for x in walk([root]) if is_step(x) and not reads_product(x)})


class Sharpening:
    """A GPU's quick quotient or root may be a bit off, so that 6 / 3 falls just short of 2."""

    def __init__(self) -> None:
        self._reads_product, self._sharp = unrolled(has_slot), unrolled(self._sharpened)

    def of(self, step: Pointwise) -> Pointwise:
        if self._reads_product(step):
            return step
        return Pointwise(step.op, step.dtype, tuple(map(self._sharp, step.args)))

    def _sharpened(self, value: Value) -> Recursion[Value]:
        if not isinstance(value, Pointwise) or is_step(value) or value.op is Op.ROUNDED:
            return value
        args = []
        for arg in value.args:
            args.append((yield (arg,)))
        result = value.with_operands(args)
        # The quotients of a head's scales are compared only with wide margins.
        casts = any(isinstance(arg, Pointwise) and arg.op is Op.CAST for arg in args)
        matters = value.op in (Op.DIV, Op.SQRT) and (casts or not is_per_head(value))
        return apply(Op.ROUNDED, result) if matters else result
