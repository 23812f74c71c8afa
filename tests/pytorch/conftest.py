import pytest

from sdpa_graph.pytorch.ops import warm_calls
from sdpa_graph.pytorch.runtime.cache import LAUNCHES, LaunchCache
from tests.pytorch.fake_gpu import FakeGpu


@pytest.fixture
def fake_gpu(monkeypatch):
    yield FakeGpu(monkeypatch)
    LAUNCHES.clear()


@pytest.fixture
def checks(monkeypatch):
    """Grows by one for each call that is checked."""
    calls, prepare = [], warm_calls.prepare
    monkeypatch.setattr(warm_calls, "LAUNCHES", LaunchCache())
    monkeypatch.setattr(warm_calls, "prepare", lambda *x: calls.append(x) or prepare(*x))
    return calls
