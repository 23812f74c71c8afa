"""A cluster: the matmuls and reductions that one kernel computes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from sdpa_graph.nodes.elements import Store
from sdpa_graph.nodes.regions import Work
from sdpa_graph.nodes.values import Value
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer

# Stores by the part of the kernel that makes them.
Epilogues = Mapping[str, tuple[Store, ...]]


class UnfusableError(Exception):
    """These values cannot share a kernel. The message says why, for `explain`."""


@dataclass(frozen=True)
class Result:
    """A value as its kernel holds it. An amax has no coordinates: it folds all of `element`."""

    element: Value
    at: Coordinates | None
    part: str = "result"


@dataclass(frozen=True)
class Draft:
    """A kernel's work, short of its epilogues."""

    results: Mapping[Value, Result]
    finish: Callable[[Epilogues], Work]


class Cluster(Protocol):
    @property
    def members(self) -> tuple[Value, ...]: ...

    def draft(self, indexer: Indexer) -> Draft: ...
