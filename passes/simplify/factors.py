"""Moves factors that do not vary inside a loop to where they cost nothing."""

from typing import NamedTuple

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import (
    ONE,
    Constant,
    Pointwise,
    Value,
    apply,
    is_constant,
)
from sdpa_graph.passes.simplify.identities import simplify, simplify_last
from sdpa_graph.passes.simplify.steps import has_slot, rewrite_roughly

# A factor between these bounds can be multiplied in and divided out again with no harm.
TAME_FACTOR = 2.0**-60, 2.0**60


class _Split(NamedTuple):
    core: Value
    factor: Value = ONE
    known: float = 1.0  # the magnitude of the constants among the factor's terms


class Factoring:
    """Splits values into a core and a factor that varies along no inner axis, each value once.

    Factors may overflow together where in turn they would not, and a core of 0 then gives NaN, as
    in `(1 - mask) * finfo.min / temperature`. So extreme constants stay where they are, and only
    the scales of a product are gathered.
    """

    def __init__(self, *inner: Axis) -> None:
        self._inner = inner
        self._bits: dict[Value, int] = {}
        self._split, self._terms = unrolled(self._splitting), unrolled(self._varying_terms)
        self.has_product = unrolled(has_slot)

    def split(self, value: Value) -> tuple[Value, Value]:
        return self._split(value)[:2]

    def is_power(self, left: Value, right: Value) -> bool:
        """A power keeps its factor: apart, one could overflow as the other underflows."""
        return bool(self._terms(left) & self._terms(right))

    def _splitting(self, x: Value) -> Recursion[_Split]:
        if x.dtype is not FLOAT:
            return _Split(x)
        if x.axes.isdisjoint(self._inner):
            return _Split(ONE, x, abs(x.number) if isinstance(x, Constant) else 1.0)
        match x:
            case Pointwise(op=Op.NEG, args=(negated,)):
                split = yield (negated,)
                return split._replace(factor=simplify_last(-split.factor))
            case Pointwise(op=Op.MUL | Op.DIV as op, args=(first, second)):
                if op is Op.MUL or second.axes.isdisjoint(self._inner):
                    left, right = (yield (first,)), (yield (second,))
                    return self._joined(op, left, right, self.has_product(x)) or _Split(x)
        return _Split(x)

    def _joined(self, op: Op, left: _Split, right: _Split, gathers: bool) -> _Split | None:
        has_one_factor = any(is_constant(x.factor, sign) for x in (left, right) for sign in (1, -1))
        if not (gathers or has_one_factor) or self.is_power(left.core, right.core):
            return None
        if op is Op.DIV and right.known == 0:
            return None
        known = left.known * right.known if op is Op.MUL else left.known / right.known
        if known and not TAME_FACTOR[0] < known < TAME_FACTOR[1]:
            return None
        factor = simplify_last(apply(op, left.factor, right.factor))
        return _Split(simplify_last(left.core * right.core), factor, known)

    def _varying_terms(self, value: Value) -> Recursion[int]:
        """The set of a product's terms, with a bit for each."""
        if isinstance(value, Pointwise) and value.op is Op.MUL:
            return (yield (value.args[0],)) | (yield (value.args[1],))
        return 1 << self._bits.setdefault(value, len(self._bits)) if value.axes else 0


def split_factor(value: Value, *inner: Axis) -> tuple[Value, Value]:
    """(core, factor), whose product is `value`, and where the factor varies along no inner axis."""
    core, factor = Factoring(*inner).split(value)
    provenance.folded([value], core)
    return simplify(core), simplify(factor)


def fold_factors(root: Value, *inner: Axis) -> Value:
    """Turns each chain of multiplications by outer factors into one multiplication."""
    factoring = Factoring(*inner)

    def folded(value: Value) -> Value:
        if isinstance(value, Pointwise) and value.op in (Op.MUL, Op.DIV, Op.NEG):
            core, factor = factoring.split(value)
            if core is not ONE:
                return core if factor is ONE else core * factor
        return value

    return simplify(rewrite_roughly(simplify(root), folded))
