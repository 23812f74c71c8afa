import pytest

from tests.pytorch.distributed.processes import Processes


@pytest.fixture(scope="package")
def ranks():
    """`ranks(4).run(function, *args)`. The groups last from test to test."""
    groups = {}
    yield lambda *key: groups.setdefault(key, Processes(*key))
    for group in groups.values():
        group.stop()
