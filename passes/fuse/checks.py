"""Clusters that check lengths, starts and page ids, and that fill the gaps of packed outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from sdpa_graph.nodes import reports
from sdpa_graph.nodes.attention import BATCH, ROWS
from sdpa_graph.nodes.checks import Check, Scope
from sdpa_graph.nodes.dtypes import INT64
from sdpa_graph.nodes.elements import (
    Axis,
    Buffer,
    Scan,
    Store,
    Update,
    feature_axis,
    runtime_axis,
    store,
)
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.primitives import Fill
from sdpa_graph.nodes.regions import Domain, Filling, Screening
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Parameter,
    Value,
    cast,
    constant,
    equal,
    maximum,
    where,
)
from sdpa_graph.passes.fuse.cluster import Contribution, Draft, Epilogues, Result
from sdpa_graph.passes.fuse.indexing import Indexer

_CODE_BITS = 31


@dataclass(frozen=True, eq=False)
class Screen:
    """Computes a check, and leaves the values `tabled` in memory for the kernels after it."""

    check: Check
    tabled: tuple[Value, ...]

    @property
    def members(self) -> tuple[Value, ...]:
        return (self.check,)

    def draft(self, indexer: Indexer) -> Draft:
        rules, b = self.check.rules, runtime_axis("b", self.check.shape[BATCH])
        tickets = [reports.ticket(rule.message) for rule in rules]
        code, word = _code_and_word(self.check, tickets, b, indexer)
        at = b, ZERO, ZERO, ZERO
        written = Contribution(at, Update.SET)
        results = {x: Result(indexer.read(x, at), None, "table", written) for x in self.tabled}
        results[self.check] = Result(where(equal(code, 0), 1.0, math.nan), None, "verdict", written)

        def finish(stores: Epilogues) -> Screening:
            messages = {ticket: rule.message for ticket, rule in zip(tickets, rules, strict=True)}
            spoils_all = any(rule.scope is Scope.ALL for rule in rules)
            verdict, table = stores.get("verdict", ()), stores.get("table", ())
            return Screening(b, code, word, verdict, table, messages, spoils_all)

        return Draft(results, finish)


def _code_and_word(
    check: Check, tickets: Sequence[int], b: Axis, indexer: Indexer
) -> tuple[Value, Value]:
    """What sequence `b` reports.

    A code has a rule and a sequence in 32 bits, which a GPU reduces at once. The largest wins.
    """
    bits = _CODE_BITS - len(tickets).bit_length()
    most = min(2**bits - 1, reports.MAX_SEQUENCE)

    def code(rank: int, sequence: Value | None) -> Value:
        rule = constant(len(tickets) - rank << bits)
        return rule if sequence is None or b.size == 1 else rule + _unless_over(sequence + 1, most)

    ruled = enumerate(zip(check.rules, check.args, strict=False))
    codes = (_code(rule.scope, x, partial(code, rank), b, indexer) for rank, (rule, x) in ruled)
    found = reduce(maximum, codes)
    word: Value = constant(0, INT64)
    for rank, ticket in enumerate(tickets):
        word = where(
            equal(found // 2**bits, len(tickets) - rank), Parameter("ticket", ticket, INT64), word
        )
    return found, word + found % 2**bits


def _unless_over(number: Value, most: int) -> Value:
    return where(number < most, number, 0)


def _code(
    scope: Scope, operand: Value, code: Callable[[Value | None], Value], b: Axis, indexer: Indexer
) -> Value:
    """0, unless the rule is broken."""
    if scope is Scope.OWN and operand.shape[ROWS] == 1:
        return where(indexer.read(operand, (b, ZERO, ZERO, ZERO)), code(b), 0)
    if scope is Scope.OWN:
        entry = runtime_axis("n", operand.shape[ROWS])
        is_broken = indexer.read(operand, (b, ZERO, entry, ZERO))
        return Scan(ReduceKind.MAX, code(b), is_broken, entry, ZERO, entry.extent)
    other = runtime_axis("n", b.size)
    if scope is Scope.ALL:
        is_broken = indexer.read(operand, (other, ZERO, ZERO, ZERO))
        return Scan(ReduceKind.MAX, code(other), is_broken, other, ZERO, other.extent)
    share, total = operand.operands
    term = cast(indexer.read(share, (other, ZERO, ZERO, ZERO)), INT64)
    return where(Scan(ReduceKind.SUM, term, TRUE, other, ZERO, other.extent) > total, code(None), 0)


@dataclass(frozen=True, eq=False)
class Filler:
    """Runs after the checks, and before any sequence is written. Its buffers are dense."""

    fills: Mapping[Buffer, Fill]

    @property
    def members(self) -> tuple[Value, ...]:
        return ()

    def draft(self, indexer: Indexer) -> Draft:
        stores = dict(_filled(buffer, fill, indexer) for buffer, fill in self.fills.items())
        return Draft({}, lambda _: Filling(stores))


def _filled(buffer: Buffer, fill: Fill, indexer: Indexer) -> tuple[Store, Domain]:
    _, heads, rows, features = buffer.shape
    h, i, d = runtime_axis("h", heads), runtime_axis("i", rows), feature_axis(features)
    first = (ZERO,) * 4
    verdict = indexer.read(fill.check, first)
    is_needed: Value = TRUE
    if fill.covered is not None:
        start, end = (indexer.read(x, first) for x in fill.covered)
        is_needed = ~(equal(verdict, 1.0) & (i >= start) & (i < end))
    value = cast(verdict * fill.number, buffer.dtype)
    at = ZERO, h, i, d if features > 1 else ZERO  # or a single column would span the tile
    write = store(buffer, at, value, mask=is_needed & h.in_range)
    return write, Domain(runtime_axis("b", 1), h, i, d)
