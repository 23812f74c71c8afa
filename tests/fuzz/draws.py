"""Seeded Hypothesis tests, in shards that run side by side.

`--hypothesis-profile=thorough` draws many more examples than the default, quick profile.
"""

import pytest
from hypothesis import given, seed, settings


def drawn(strategy, runners, effort=1):
    """Runs `test(runner, example)` on the same examples every time. `effort` multiplies them.

    On the CPU, every shard but a runner's first is slow.
    """

    def marks(runner, shard):
        return [pytest.mark.slow] if shard and runner.device == "cpu" else runner.marks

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
