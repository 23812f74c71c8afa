"""Mods for a block of the scores, whose indices start at 0 wherever the block lies."""

import operator
from functools import reduce, wraps
from typing import Any, NamedTuple

from torch import Tensor

from sdpa_graph.pytorch.calls.call import captured_name
from sdpa_graph.pytorch.calls.options import Options
from sdpa_graph.pytorch.signatures import Mod

# What a call names `first_query` and `first_key`.
ORIGINS = {"q": captured_name(0), "kv": captured_name(1)}


class Positions(NamedTuple):
    """Each tensor is (batch,). A mod that is no function is passed on, for tracing to refuse."""

    first_query: Tensor
    first_key: Tensor
    shift: Tensor | int

    def score_mod(self, given: Mod | None, slopes: Tensor | None) -> Mod | None:
        if not callable(given) and (given is not None or slopes is None):
            return given

        def changed(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            i, j = self._in_sequence(b, i, j)
            score = score if given is None else given(score, b, h, i, j)
            return score if slopes is None else score - slopes[b, h] * abs(self._distance(b, i, j))

        return changed if given is None else wraps(given)(changed)

    def mask_mod(self, given: Mod | None, band: Options) -> Mod | None:
        if not callable(given) and (given is not None or band.left is band.right is None):
            return given

        def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
            i, j = self._in_sequence(b, i, j)
            distance = self._distance(b, i, j)
            conditions = [] if given is None else [given(b, h, i, j)]
            if band.left is not None:
                conditions.append(distance >= -band.left)
            if band.right is not None:
                conditions.append(distance <= band.right)
            return reduce(operator.and_, conditions)

        return keeps if given is None else wraps(given)(keeps)

    def _in_sequence(self, b: Any, i: Any, j: Any) -> tuple[Any, Any]:
        """Each mod calls this first, which makes these two the first captured tensors."""
        return i + self.first_query[b], j + self.first_key[b]

    def _distance(self, b: Any, i: Any, j: Any) -> Any:
        return j - i - (self.shift if isinstance(self.shift, int) else self.shift[b])
