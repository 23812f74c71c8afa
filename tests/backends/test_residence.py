"""Where kernels are launched, and how long they and their sources are kept."""

import ctypes
import gc
import linecache
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.backends import driver
from sdpa_graph.backends.triton import hook_module, launcher, residence
from tests.frontend.graphs import new_graph
from tests.support.recording_driver import RecordingDriver

RECENT = 2


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setattr(residence, "_MAX_RECENT_KERNELS", RECENT)
    monkeypatch.setattr(launcher, "residence_of", cache(residence.Residence))


@pytest.fixture
def gpu(monkeypatch, forgetful):
    return RecordingDriver(monkeypatch)


def scaling(factor):
    graph = new_graph(backend="triton")
    (graph.tensor([32], name="x") * (factor + 0.5)).set_output(True).set_name("y")
    graph.build()
    return graph


def launch(graph, stream=0):
    handle = sg.create_handle()
    sg.set_stream(handle, stream)
    graph.execute({"x": 1 << 40, "y": 1 << 41}, None, handle)
    sg.destroy_handle(handle)


def churn(launch_one, count=6):
    """Launches kernels that are each used once."""
    for factor in range(10, 10 + count):
        launch_one(scaling(factor))
        gc.collect(1)


@pytest.fixture(autouse=True)
def _young_garbage_only():
    """Keeps what a test makes in the generations that are quick to collect."""
    gc.disable()
    yield
    gc.enable()


def test_kernels_that_nothing_uses_are_unloaded(gpu):
    churn(launch, 20)
    assert len(gpu.kernels) == 20
    assert len(gpu.loaded) <= RECENT + 2


def test_a_kernel_stays_while_its_graph_lives(gpu):
    graph = scaling(1)
    launch(graph)
    churn(launch)
    assert "k0" in gpu.loaded.values()


@pytest.mark.parametrize(("context", "stream"), [(1, 7), (5, 0)])
def test_a_kernel_stays_until_its_own_queue_is_seen_idle(gpu, context, stream):
    gpu.context.value = context
    launch(scaling(1), stream)
    gpu.context.value = 1
    churn(launch)
    gpu.context.value, gpu.busy = context, {stream}
    churn(lambda graph: launch(graph, stream))
    assert "k0" in gpu.loaded.values()
    gpu.busy = set()
    churn(lambda graph: launch(graph, stream))
    assert "k0" not in gpu.loaded.values()


def test_a_kernel_that_was_captured_after_warming_up_stays(gpu):
    graph = scaling(1)
    launch(graph, 7)
    gpu.capturing = {7}
    launch(graph, 7)
    gpu.capturing = set()
    del graph
    churn(lambda graph: launch(graph, 7))
    assert "k0" in gpu.loaded.values()
    assert "k1" not in gpu.loaded.values()


def test_hook_modules_and_their_sources_go_when_nothing_uses_them():
    def load(number):
        source = f"import triton\n@triton.jit\ndef hook(x):\n    return x * {number}\n"
        return hook_module.load_hooks(source)

    def sources():
        gc.collect()
        return {name for name in linecache.cache if name.startswith("<hooks_")}

    before, kept = sources(), load(0).hook
    for number in range(1, 200):
        load(number)
    assert len(sources() - before) <= hook_module._MAX_RECENT_MODULES + 1
    assert kept.fn.__code__.co_filename in sources()
    assert load(0).hook is kept


@pytest.mark.parametrize("backend", ["auto", "reference", "interpreter"])
def test_work_on_the_cpu_never_asks_for_a_gpu(monkeypatch, backend):
    monkeypatch.setattr(driver, "_cuda", lambda: pytest.fail("it would have called cuInit"))
    q = torch.randn(1, 1, 5, 16, requires_grad=True)
    sg.attention(q, q, q, scale=0.123, backend=backend).sum().backward()
    assert q.grad.isfinite().all()
    if backend != "auto":
        graph = new_graph(backend=backend)
        (graph.tensor([4], name="x") * 2.0).set_output(True).set_name("y")
        graph.build()
        assert graph(x=torch.ones(4))["y"].tolist() == [2] * 4


@pytest.mark.gpu
def test_a_cuda_graph_outlives_the_kernels_that_are_unloaded_around_it(forgetful, monkeypatch):
    unloaded, unload = [], driver.driver().unload
    monkeypatch.setattr(driver.driver(), "unload", lambda x: (unloaded.append(x), unload(x)))
    x, y, graph = torch.ones(32, device="cuda"), torch.zeros(32, device="cuda"), scaling(1)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        graph.execute({"x": x, "y": y}, None)
    del graph
    gc.collect()
    results = []
    churn(lambda graph: results.append(graph(x=x)["y"]), 8)
    captured.replay()
    assert unloaded
    assert [each[0].item() for each in (y, *results)] == [n + 0.5 for n in (1, *range(10, 18))]


@pytest.mark.gpu
def test_a_launch_is_in_the_green_context_that_is_current(monkeypatch):
    from torch.cuda.green_contexts import GreenContext

    read, context = driver.driver().context_reader()
    seen, launch_stages = [], launcher.GpuExecutable._launch

    def watched(*arguments):
        read()
        seen.append(context.value)
        launch_stages(*arguments)

    monkeypatch.setattr(launcher.GpuExecutable, "_launch", watched)
    x, earlier = torch.zeros(32, device="cuda"), scaling(1)
    earlier(x=x)
    green = GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    green.set_context()
    try:
        later = scaling(2)
        torch.cuda._sleep(10**8)
        x += 2
        results = [graph(x=x)["y"].tolist() for graph in (earlier, later)]
        read()
        inside = context.value
    finally:
        green.pop_context()
    assert results == [[3] * 32, [5] * 32]
    assert later(x=x)["y"].tolist() == [5] * 32
    assert seen == [seen[0], inside, inside, seen[0]]
    assert inside != seen[0]


@pytest.mark.gpu
def test_no_driver_call_fails_in_a_thread_that_has_no_context(monkeypatch):
    """`compute-sanitizer` would count it as an error."""
    gpu, statuses = driver.driver(), []
    find = gpu._function

    def watched(name, *arguments):
        statuses.append(find(name)(*arguments))
        return statuses[-1]

    monkeypatch.setattr(gpu, "_function", lambda name: partial(watched, name))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu.allocate_mapped, 0, 8).result()
    assert set(statuses) == {0}


@pytest.mark.gpu
def test_a_kernel_writes_mapped_memory_that_was_allocated_during_a_capture():
    x, graph = torch.ones(32, device="cuda"), scaling(1)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        address = driver.driver().allocate_mapped(x.get_device(), 128)
        graph.execute({"x": x, "y": address}, None)
    floats = (ctypes.c_float * 32).from_address(address)
    assert list(floats) == [0] * 32
    captured.replay()
    torch.cuda.synchronize()
    assert list(floats) == [1.5] * 32
