"""A record of what the passes made of each value. It is kept only while a picture is drawn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdpa_graph.nodes.elements import Buffer
    from sdpa_graph.nodes.regions import Work
    from sdpa_graph.nodes.values import Value


@dataclass(frozen=True)
class Contents:
    """The primitives of one piece of fused work. It is built around its `members`."""

    members: Collection[Value]
    inlined: Collection[Value]
    stored: Collection[tuple[Value, Buffer]]


class Provenance:
    def __init__(self) -> None:
        self.tensors: dict[int, Value] = {}  # the results of nodes, by position
        self.names: dict[Value, str] = {}  # what an expansion calls its steps
        self.elements: dict[Value, set[Value]] = defaultdict(set)  # of each primitive
        self.contents: dict[Work, Contents] = {}
        # From an element expression to those that took its place, and to those that took it in.
        self.rewrites: dict[Value, set[Value]] = defaultdict(set)
        self.folds: dict[Value, set[Value]] = defaultdict(set)

    def descendants(
        self, elements: Iterable[Value], end: Callable[[Value], bool], with_folds: bool = True
    ) -> dict[Value, bool]:
        """What they have become, short of any `end`, and whether by no fold on the way."""
        pending = [(element, True) for element in elements]
        seen = set(pending)
        while pending:
            element, is_whole = pending.pop()
            if not end(element):
                following = {(x, is_whole) for x in self.rewrites.get(element, ())}
                following |= {(x, False) for x in self.folds.get(element, ()) if with_folds}
                pending += following - seen
                seen |= following
        return {element: (element, True) in seen for element, _ in seen}


_current: ContextVar[Provenance | None] = ContextVar("provenance", default=None)
current = _current.get


@contextmanager
def recording() -> Iterator[Provenance]:
    token = _current.set(record := Provenance())
    try:
        yield record
    finally:
        _current.reset(token)


def name(**values: Value) -> None:
    if record := current():
        for label, value in values.items():
            record.names.setdefault(value, label)


def rewritten(results: Mapping[Value, Value]) -> None:
    """An operation that gave way to its own operand has left nothing to follow."""
    if record := current():
        for old, new in results.items():
            if new is not old and not any(results.get(x) is new for x in old.operands):
                record.rewrites[old].add(new)


def folded(values: Iterable[Value], *into: Value) -> None:
    """For a rewrite that builds its result by hand, where `values.rewrite` cannot see it."""
    if record := current():
        for value in values:
            record.folds[value].update(into)
