"""A cluster: the matmuls and reductions that one kernel computes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from sdpa_graph.nodes.elements import Store, Update
from sdpa_graph.nodes.regions import Work
from sdpa_graph.nodes.values import TRUE, Value
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer

# Stores by the part of the kernel that makes them.
Epilogues = Mapping[str, tuple[Store, ...]]


class UnfusableError(Exception):
    """These values cannot share a kernel. The message says why, for `explain`."""


@dataclass(frozen=True)
class Contribution:
    """Where a kernel's elements go, in a result that all its programs build up from zero."""

    at: Coordinates
    update: Update
    mask: Value = TRUE


@dataclass(frozen=True)
class Result:
    """A value as its kernel holds it. An amax or a scatter is never held: it has no `at`."""

    element: Value
    at: Coordinates | None
    part: str = "result"
    contribution: Contribution | None = None


@dataclass(frozen=True)
class Draft:
    """A kernel's work, short of its epilogues."""

    results: Mapping[Value, Result]
    finish: Callable[[Epilogues], Work]


class Cluster(Protocol):
    @property
    def members(self) -> tuple[Value, ...]: ...

    def draft(self, indexer: Indexer) -> Draft: ...
