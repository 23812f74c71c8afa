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
