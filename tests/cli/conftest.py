import itertools

import pytest


@pytest.fixture
def saved(tmp_path):
    """Writes a graph to a new file."""
    numbers = itertools.count()

    def save(graph, **options):
        path = tmp_path / f"graph_{next(numbers)}.json"
        path.write_text(graph.to_json(**options))
        return path

    return save
