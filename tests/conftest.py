import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from sdpa_graph.backends import mailbox
from tests.passes.verifiers import verify_every_pass

pytest.register_assert_rewrite("tests.support")

_SLOW_EXAMPLES = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=4, **_SLOW_EXAMPLES)
# On a GPU, each step of shrinking would compile kernels.
settings.register_profile("thorough", max_examples=24, phases=[Phase.generate], **_SLOW_EXAMPLES)
settings.load_profile("quick")


def pytest_configure(config):
    verify_every_pass()
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    if config.getoption("numprocesses", None):
        # The workers already fill the cores. They inherit this, and so does all that they start.
        os.environ["OMP_NUM_THREADS"] = "1"
    # A graph that Inductor cached brings back the guards of whichever checkout traced it.
    cache = tempfile.TemporaryDirectory(prefix="inductor-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
    # Inductor's C++ compiles in half the time without vector instructions, and needs no probing.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    # Its pool would import torch anew, and the ranks of a process group may start no processes.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Imports make a million lasting objects, which the garbage collector need never look at."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        session.config.add_cleanup(gc.unfreeze)  # or Triton 3.9 reports leaks at exit
        gc.set_threshold(20_000, 10, 10)
        gc.enable()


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


@pytest.fixture(autouse=True)
def _no_report_is_left():
    """A kernel's report of bad lengths fails the test that caused it, and not a later one."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        mailbox.raise_pending()


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one each time that Triton is asked to compile."""
    from sdpa_graph.backends.triton import toolchain

    calls, run_passes = [], toolchain._run_passes

    def counted(*args):
        calls.append(args)
        return run_passes(*args)

    monkeypatch.setattr(toolchain, "_run_passes", counted)
    return calls
