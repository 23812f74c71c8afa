import pytest

from sdpa_graph.pytorch.runtime.cache import LAUNCHES
from tests.pytorch.fake_gpu import FakeGpu


@pytest.fixture
def fake_gpu(monkeypatch):
    yield FakeGpu(monkeypatch)
    LAUNCHES.clear()
