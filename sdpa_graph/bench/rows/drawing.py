"""The words in which rows are written, and the choices that `--seed` makes anew."""

import math
import random
from typing import Any, TypeVar

from sdpa_graph.bench.rows.problem import Lengths, Problem

Choice = TypeVar("Choice")
# Query heads, key heads, head size and, where it differs, the size of V's heads.
Heads = tuple[int, ...]


def shape(
    heads: Heads, batch: int, keys: Lengths, queries: Lengths | None = None, **options: Any
) -> Problem:
    return Problem(
        batch=batch,
        heads=heads[0],
        kv_heads=heads[1],
        queries=queries or keys,
        keys=keys,
        head_size=heads[2],
        value_size=heads[-1],
        **options,
    )


class Draw:
    """Seed 0 takes each size as it is written, and the first of each choice."""

    def __init__(self, group: str, seed: int) -> None:
        self._random = random.Random(f"{group} {seed}")
        self._varies = seed != 0

    def pick(self, *choices: Choice) -> Choice:
        return self._random.choice(choices) if self._varies else choices[0]

    def near(self, size: int, multiple: int = 1) -> int:
        factor = self._random.uniform(0.8, 1.25) if self._varies else 1
        return max(round(size * factor / multiple), 1) * multiple

    def lengths(self, count: int, median: int, spread: float) -> tuple[int, ...]:
        """Log-normal, as the lengths of documents and of requests are, up to 2.5 deviations."""
        deviations = (min(max(self._random.gauss(), -2.5), 2.5) for _ in range(count))
        return tuple(math.ceil(median * math.exp(spread * x)) for x in deviations)
