"""Clusters that check lengths, starts and page ids, and that fill the gaps of packed outputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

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
from sdpa_graph.nodes.ops import ReduceKind
from sdpa_graph.nodes.primitives import Fill
from sdpa_graph.nodes.regions import Domain, Filling, Screening
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Parameter,
    Value,
    cast,
    equal,
    maximum,
    minimum,
    where,
)
from sdpa_graph.passes.fuse.cluster import Contribution, Draft, Epilogues, Result
from sdpa_graph.passes.fuse.indexing import Indexer


@dataclass(frozen=True, eq=False)
class Screen:
    """Computes a check, and leaves `lengths` in memory for the kernels after it."""

    check: Check
    lengths: tuple[Value, ...]

    @property
    def members(self) -> tuple[Value, ...]:
        return (self.check,)

    def draft(self, indexer: Indexer) -> Draft:
        rules, b = self.check.rules, runtime_axis("b", self.check.shape[BATCH])
        tickets = [reports.ticket(rank, rule.message) for rank, rule in enumerate(rules)]
        words = (
            _word(rule.scope, Parameter("ticket", ticket, INT64), operand, b, indexer)
            for rule, ticket, operand in zip(rules, tickets, self.check.args, strict=False)
        )
        word, at = reduce(maximum, words), (b, ZERO, ZERO, ZERO)
        elements = {length: indexer.read(length, at) for length in self.lengths}
        elements[self.check] = where(equal(word, 0), 1.0, math.nan)

        def finish(stores: Epilogues) -> Screening:
            messages = {ticket: rule.message for ticket, rule in zip(tickets, rules, strict=True)}
            spoils_all = any(rule.scope is Scope.ALL for rule in rules)
            return Screening(b, word, stores["result"], messages, bool(self.lengths), spoils_all)

        written = Contribution(at, Update.SET)
        return Draft(
            {x: Result(e, None, contribution=written) for x, e in elements.items()}, finish
        )


def _word(scope: Scope, ticket: Value, operand: Value, b: Axis, indexer: Indexer) -> Value:
    """What sequence `b` reports by one rule."""

    def naming(sequence: Value) -> Value:
        return ticket + minimum(sequence + 1, reports.MAX_SEQUENCE) if b.size > 1 else ticket

    if scope is Scope.OWN and operand.shape[ROWS] == 1:
        return where(indexer.read(operand, (b, ZERO, ZERO, ZERO)), naming(b), 0)
    if scope is Scope.OWN:
        entry = runtime_axis("n", operand.shape[ROWS])
        is_broken = indexer.read(operand, (b, ZERO, entry, ZERO))
        return Scan(ReduceKind.MAX, naming(b), is_broken, entry)
    other = runtime_axis("n", b.size)
    if scope is Scope.ALL:
        is_broken = indexer.read(operand, (other, ZERO, ZERO, ZERO))
        return Scan(ReduceKind.MAX, naming(other), is_broken, other)
    share, total = operand.operands
    term = cast(indexer.read(share, (other, ZERO, ZERO, ZERO)), INT64)
    return where(Scan(ReduceKind.SUM, term, TRUE, other) > total, ticket, 0)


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
    write = store(buffer, (ZERO, h, i, d), value, mask=is_needed & h.in_range)
    return write, Domain(runtime_axis("b", 1), h, i, d)
