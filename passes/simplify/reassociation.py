"""Rewrites a tile's arithmetic into fewer instructions, most of them FMAs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT
from sdpa_graph.nodes.elements import Axis, Slot, slot
from sdpa_graph.nodes.op_table import COARSE_BIAS, EIGHTHS, EXPONENTIALS, Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.values import (
    INFINITY,
    ONE,
    Constant,
    Pointwise,
    Value,
    apply,
    constant,
    equal,
    maximum,
    rewrite,
    substitute,
    where,
)
from sdpa_graph.passes.simplify.factors import TAME_FACTOR, Factoring, fold_factors, split_factor
from sdpa_graph.passes.simplify.groups import group_size
from sdpa_graph.passes.simplify.identities import simplify, simplify_last
from sdpa_graph.passes.simplify.steps import rewrite_roughly

LOG2_E = math.log2(math.e)
# Below this, the residue that an FMA leaves is no larger than the rounding of the offset itself.
MODERATE_OFFSET = 2.0**12

_Term = tuple[Value, Value]  # (core, factor)


def multiply_adds(value: Value, factor: Value, offset: Value, i: Axis, j: Axis) -> Value:
    """`value * factor + offset`, with one FMA for each term of `value` that varies along j.

    Where two factors overflow together it may be NaN, and the caller must then do as written.
    """
    result = _summed(_scaled_terms(value, factor, j, Factoring(i, j)), offset, j)
    provenance.folded([value], result)
    return result


def _scaled_terms(value: Value, factor: Value, j: Axis, factoring: Factoring) -> list[_Term]:
    """A sum inside a term stays whole: ALiBi's `slope * (j - i)` would not survive being opened."""
    terms, seen = [], set()
    pending = [(value, factor)]
    while pending:
        term, factor = pending.pop()
        # A sum that is met again stays whole too, or the terms could double at each level.
        opens = term not in seen and term.dtype is FLOAT and factoring.has_product(term)
        seen.add(term)
        match term:
            case _ if j not in term.axes:
                terms.append((term, factor))
            case Pointwise(op=Op.ADD | Op.SUB as op, args=(left, right)) if opens:
                pending += [
                    (left, factor),
                    (right, factor if op is Op.ADD else simplify_last(-factor)),
                ]
            case Pointwise(op=Op.FMA, args=(addend, left, right)) if opens:
                pending += [(left * right, factor), (addend, factor)]
            case _:
                core, own_factor = factoring.split(term)
                terms.append((core, simplify_last(own_factor * factor)))
    return terms


def _summed(terms: Iterable[_Term], offset: Value, j: Axis) -> Value:
    for core, factor in sorted(terms, key=lambda term: j in term[0].axes):
        offset = apply(Op.FMA, offset, core, factor) if j in core.axes else offset + core * factor
    return offset


def with_selections(root: Value) -> Value:
    """Dropping part of a tile takes one selection, where a product with 1 or 0 takes two steps.

    Only for a softmax's weights, whose row sums still show an infinity or NaN that is dropped.
    """

    def selected(value: Value) -> Value:
        if isinstance(value, Pointwise) and value.op is Op.MUL:
            for tile, other in (value.args, value.args[::-1]):
                match other:
                    case Pointwise(op=Op.CAST, args=(is_kept,)) if is_kept.dtype is BOOLEAN:
                        if isinstance(tile, Slot) or (
                            isinstance(tile, Pointwise) and tile.op in (Op.EXP2, Op.FROM_BINADES)
                        ):
                            return where(is_kept, tile, 0.0)
        return value

    return rewrite(root, selected)


@dataclass
class Reassociation:
    """Rewrites tile expressions so that their factors ride on FMAs that are needed anyway.

    `exp(s * c - m) * k` becomes `exp2(fma(s, c', m'))`, with c' and m' computed outside the loop.
    That is sound only while `conditions` hold and the `offsets` are of moderate size: an FMA does
    not round its product, so it leaves a residue where a huge score should cancel.
    """

    i: Axis
    j: Axis
    block_i: int = 0  # the rows of a tile, if what is constant across them is read only once
    conditions: list[Value] = field(default_factory=list)
    offsets: list[Value] = field(default_factory=list)

    @cached_property
    def _factoring(self) -> Factoring:
        return Factoring(self.i, self.j)

    def rewritten(self, weights: Sequence[Value], others: Sequence[Value]) -> dict[Value, Value]:
        """Absorbs the factor of each weight in turn. `others` follow, and share the work."""
        forms = {
            root: simplify(rewrite_roughly(fold_factors(root, self.i, self.j), self._base_two))
            for root in (*weights, *others)
        }
        # A finished weight hides behind a slot, so that later folding cannot take it apart.
        finished: dict[Value, Value] = {}
        for weight in dict.fromkeys(weights):
            form, stand_in = forms[weight], slot(f"weight {len(finished)}", self.i, self.j)
            core, factor = split_factor(form, self.i, self.j)
            uses: dict[Value, Value] = {}
            scaled = None if factor is ONE else unrolled(partial(self._absorb, factor, uses))(core)
            finished[stand_in] = substitute(form if scaled is None else scaled, finished)
            provenance.folded([form], finished[stand_in])
            uses[form] = stand_in
            if scaled is not None:
                low, high = TAME_FACTOR
                self.conditions += [abs(factor) > low, abs(factor) < high]
                uses[core] = stand_in / factor
            for root, other in forms.items():
                forms[root] = fold_factors(substitute(other, uses), self.i, self.j)
        return {root: substitute(form, finished) for root, form in forms.items()}

    @property
    def largest_offset(self) -> Value:
        """An infinite one marks an empty row, and is exact."""
        sizes = (where(equal(abs(x), INFINITY), 0.0, abs(x)) for x in self.offsets)
        return reduce(maximum, sizes) if self.offsets else constant(0.0)

    def contracted(self, root: Value) -> Value:
        """Kernels are compiled without contraction, so every FMA is one that was asked for."""

        def fused(value: Value) -> Value:
            match value:
                case Pointwise(op=Op.EXP2, args=(Pointwise(op=Op.FMA, args=(offset, x, y)),)):
                    if self.j in x.axes and self.j not in y.axes | offset.axes:
                        terms = _scaled_terms(x, y, self.j, self._factoring)
                        self._require_finite(terms)
                        return apply(Op.EXP2, _summed(terms, offset, self.j))
                case Pointwise(op=Op.ADD, args=(Pointwise(op=Op.MUL, args=(x, y)), addend)):
                    if value.dtype is FLOAT:
                        return apply(Op.FMA, addend, x, y)
                case Pointwise(op=Op.SUB, args=(minuend, Pointwise(op=Op.MUL, args=(x, y)))):
                    if value.dtype is FLOAT and self.j in value.axes:
                        return apply(Op.FMA, minuend, x, -y)
            return value

        return rewrite_roughly(with_selections(root) if self.offsets else root, fused)

    def _require_finite(self, terms: Iterable[_Term]) -> None:
        """The factor of a mask of ones and zeros may be `finfo.min`, and overflow with log2(e)."""
        for core, factor in terms:
            is_data = self.j in core.axes and not self._factoring.has_product(core)
            if is_data and not isinstance(factor, Constant):
                self.conditions.append(abs(factor) < TAME_FACTOR[1])

    def _affine(self, value: Value) -> tuple[Value, Value, Value] | None:
        """(core, factor, offset) of `core * factor + offset`, where the offset is free of j."""
        match value:
            case Pointwise(op=Op.ADD | Op.SUB, args=(left, right)) if value.dtype is FLOAT:
                if value.op is Op.SUB:
                    right = -right
                for term, offset in ((left, right), (right, left)):
                    if self.j in term.axes and self.j not in offset.axes:
                        return *self._factoring.split(term), offset
        return None

    def _base_two(self, value: Value) -> Value:
        if isinstance(value, Pointwise) and value.op in EXPONENTIALS:
            core, offsets = value.args[0], []
            factor: Value = ONE
            # Offsets that follow one another become one, and each must be moderate.
            while factor is ONE and (affine := self._affine(core)):
                core, factor, offset = affine
                offsets.append(offset)
            if offsets:
                self.offsets += offsets
                self._require_finite([(core, factor)])
                offset = reduce(Value.__add__, offsets)
                if value.op is Op.COARSE_EXP:
                    return self._from_binades(core * factor, offset)
                return apply(Op.EXP2, core * (factor * LOG2_E) + offset * LOG2_E)
        return value

    def _from_binades(self, term: Value, offset: Value) -> Value:
        """The exponent as a share of a float's 256 binades. A row's factor rides on the FMA too."""
        core, factor = split_factor(term, self.j)
        slope = apply(Op.ROUNDED, factor * (EIGHTHS / 2048))
        if self.block_i and group_size(factor, self.i) % self.block_i == 0:
            core, of_keys = split_factor(core, self.i)
            slope = apply(Op.ROUNDED, slope * of_keys)
        start = apply(Op.FMA, (127 * 8 + COARSE_BIAS) / 2048, offset, EIGHTHS / 2048)
        return apply(Op.FROM_BINADES, core * slope + start)

    def _absorb(
        self, factor: Value, uses: dict[Value, Value], core: Value
    ) -> Recursion[Value | None]:
        """`core * factor` for no more work than `core`, or None.

        `uses` learns how to get the exponential that took the factor in from its scaled form.
        """
        if not isinstance(core, Pointwise):
            return None
        if affine := self._affine(core):
            term, own_factor, offset = affine
            return simplify(term * (own_factor * factor) + offset * factor)
        if core.op is Op.EXP2 and (affine := self._affine(core.args[0])):
            term, own_factor, offset = affine
            self.conditions.append(factor > 0.0)
            offset += apply(Op.LOG2, factor)
            exponential = fold_factors(apply(Op.EXP2, term * own_factor + offset), self.i, self.j)
            provenance.folded([core], exponential)
            uses[core] = exponential / factor
            return exponential
        if core.op is Op.MUL and not self._factoring.is_power(*core.args):
            for other, absorber in (core.args, core.args[::-1]):
                scaled = yield (absorber,)
                if scaled is not None:
                    return other * scaled
        return None
