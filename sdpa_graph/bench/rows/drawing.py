"""The words in which rows are written, and the choices that `--seed` makes anew."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar

from sdpa_graph.bench.entrants import PEERS
from sdpa_graph.bench.rows.problem import Baseline, Lengths, Pass, Problem, Row

Choice = TypeVar("Choice")
# Query heads, key heads, head size and, where it differs, the size of V's heads.
Heads = tuple[int, ...]


def shape(
    heads: Heads, batch: int | None, keys: Lengths, queries: Lengths = 0, **options: Any
) -> Problem:
    """With no batch, there is a sequence for each of the keys' lengths."""
    count = batch or (1 if isinstance(keys, int) else len(keys))
    return Problem(count, heads[0], heads[1], queries or keys, keys, heads[2], heads[-1], **options)


class Draw:
    """Seed 0 takes each size as it is written, and the first of each choice."""

    def __init__(self, group: str, seed: int) -> None:
        self._random, self._varies = random.Random(f"{group} {seed}"), seed != 0

    def pick(self, *choices: Choice) -> Choice:
        return self._random.choice(choices) if self._varies else choices[0]

    def near(self, size: int, multiple: int = 1) -> int:
        factor = self._random.uniform(0.8, 1.25) if self._varies else 1
        return max(round(size * factor / multiple), 1) * multiple

    def lengths(self, count: int, median: int, spread: float) -> tuple[int, ...]:
        """Log-normal, as the lengths of documents and of requests are, up to 2.5 deviations."""
        middle, deviations = self.near(median), (self._random.gauss() for _ in range(count))
        return tuple(
            math.ceil(middle * math.exp(spread * min(max(x, -2.5), 2.5))) for x in deviations
        )


@dataclass(frozen=True)
class Group:
    """A row for each of its problems and passes."""

    problems: Callable[[Draw], Iterable[Problem]]
    passes: Sequence[Pass] = (Pass.FORWARD, Pass.STEP)
    peers: tuple[str, ...] = tuple(name for name in PEERS if not name.startswith("flex"))
    ours: str = "attention"  # which takes no FP8 operands, so those go through a graph
    baseline: Baseline | None = None
    busy: Sequence[int] = (0,)
    where: Callable[[Row], bool] = lambda _: True

    def rows(self, draw: Draw) -> list[Row]:
        rows = (
            Row(p, x, "graph" if p.fp8 or p.fp8_cache else self.ours, self.peers, self.baseline, n)
            for p, n, x in product(self.problems(draw), self.busy, self.passes)
        )
        return [*filter(self.where, rows)]
