"""Seeded Hypothesis tests, in shards that run side by side.

`--hypothesis-profile=thorough` draws many more examples than the default, quick profile.
"""

import pytest
from hypothesis import given, seed, settings


def drawn(strategy, runners, effort=1):
    """Runs `test(runner, example)` on the same examples every time. `effort` multiplies them.

    On the CPU, every shard but the very first is slow.
    """

    def marks(runner, shard):
        is_first = not shard and runner is next(iter(runners))
        return [pytest.mark.slow] if runner.device == "cpu" and not is_first else runner.marks

    shards = [
        pytest.param(runner, shard, id=f"{runner.name}-{shard}", marks=marks(runner, shard))
        for runner, count in runners.items()
        for shard in range(count)
    ]

    def decorate(test):
        @pytest.mark.parametrize(("runner", "shard"), shards)
        def sharded(runner, shard):
            more = settings(max_examples=settings().max_examples * effort)
            check = given(strategy)(lambda example: test(runner, example))
            seed(f"{runner.name} {shard}")(more(check))()

        return sharded

    return decorate
