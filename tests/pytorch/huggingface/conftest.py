import pytest

import sdpa_graph


@pytest.fixture(autouse=True)
def _registered():
    sdpa_graph.register_transformers()


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of `attention` that a model makes."""
    from sdpa_graph.pytorch.huggingface import layer

    recorded = []

    def recording(query, key, value, **arguments):
        recorded.append({"query": query, "key": key, **arguments})
        return sdpa_graph.attention(query, key, value, **arguments)

    monkeypatch.setattr(layer, "attention", recording)
    return recorded


def pytest_collection_modifyitems(config, items):
    """The sweep runs only when `-m` names it."""
    if "sweep" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]
