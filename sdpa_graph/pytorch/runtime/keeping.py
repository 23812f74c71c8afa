"""Bounds the tables that remember a launch for each layout of a call."""

import threading
from typing import TypeVar

from sdpa_graph.frontend.planning.specializations import Specializations

Key = TypeVar("Key")
Value = TypeVar("Value")

_MAX_ENTRIES = 2048


class Keeper:
    """Adds to one table, which any thread may read meanwhile.

    An entry keeps its plan and kernels alive, so the table starts afresh once the planner has
    dropped some plans. Entries of the remaining plans are quick to make again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._evictions = Specializations.evictions

    def add(self, table: dict[Key, Value], key: Key, value: Value) -> None:
        with self._lock:
            if self._evictions != Specializations.evictions:
                self._evictions = Specializations.evictions
                table.clear()
            elif len(table) >= _MAX_ENTRIES:
                del table[next(iter(table))]
            table[key] = value
