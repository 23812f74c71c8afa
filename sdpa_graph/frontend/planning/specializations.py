"""Plans once for many shapes, by tracing their sizes through the passes.

A specialization is a plan and its guards: the comparisons that the passes made on those sizes. It
serves every shape for which they come out the same.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, Generic, TypeVar

from sdpa_graph.nodes.sizes import Tape, Valuation, as_traced

Planned = TypeVar("Planned")

_MAX_KINDS, _MAX_OF_A_KIND = 256, 64


class Specializations(Generic[Planned]):
    evictions: ClassVar[int] = 0  # how often any of these has dropped kinds

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, list[tuple[Tape, Planned]]] = {}
        self._lock = threading.Lock()

    def find(
        self, kind: Hashable, numbers: Sequence[int], plan: Callable[[Sequence[int]], Planned]
    ) -> tuple[Planned, Valuation]:
        """What `plan` made of traced sizes that stand for `numbers`, and the sizes' values now.

        `kind` holds all else that `plan` depends on. Once `plan` returns, its sizes may only be
        given to the valuation, which knows nothing of later arithmetic.
        """
        with self._lock:
            if specializations := self._by_kind.pop(kind, []):
                self._by_kind[kind] = specializations  # the least recently used come first
            for rank, (tape, planned) in enumerate(specializations):
                if value_of := tape.replay(numbers):
                    specializations.insert(
                        0, specializations.pop(rank)
                    )  # the next shape is likely to be near
                    return planned, value_of

            tape = Tape(numbers)
            planned = plan(tape.inputs)
            self._by_kind[kind] = [(tape, planned), *specializations[: _MAX_OF_A_KIND - 1]]
            if len(self._by_kind) > _MAX_KINDS:
                self._by_kind = dict([*self._by_kind.items()][_MAX_KINDS // 4 :])
                Specializations.evictions += 1
            return planned, as_traced
