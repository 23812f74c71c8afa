import os

import pytest
import torch

pytest.register_assert_rewrite("tests.support")


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _release_gpu_memory():
    """Some tests take gigabytes, and other workers share the card."""
    yield
    torch.cuda.empty_cache()
