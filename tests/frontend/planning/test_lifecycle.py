"""Plans, targets and handles. A recording stand-in takes the place of the GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph import heur_mode
from sdpa_graph.backends import KernelCompileError, driver
from sdpa_graph.frontend.pygraph import compilation_of
from tests.frontend.graphs import attention, doubling

ADDRESS = 1 << 20
WORKSPACE_BYTES = {"hopper": 512, "portable": 256}
PREFILL = (2, 4, 256, 64)  # fewer queries have only a portable plan


@pytest.fixture
def machine(monkeypatch):
    state = SimpleNamespace(gpu=driver.Device(0, "sm_90", 114), broken=(), built=[], launches=[])

    class Recorder:
        def __init__(self, plan, ordinal, binaries):
            if plan.family in state.broken:
                raise KernelCompileError(f"no {plan.family} today")
            self.family = plan.family
            self.workspace_bytes = WORKSPACE_BYTES[plan.family]
            state.built.append(plan.family)

        def run(self, addresses, workspace, stream):
            state.launches.append((self.family, stream))

    monkeypatch.setattr(driver, "present_device", lambda: state.gpu)
    launcher = SimpleNamespace(GpuExecutable=Recorder)
    monkeypatch.setitem(sys.modules, "sdpa_graph.backends.triton.launcher", launcher)
    return state


class GpuArray:
    """Host memory that DLPack describes as a GPU's."""

    def __init__(self, size, device=0):
        self.tensor, self.device = torch.zeros(size, dtype=torch.uint8), device

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream):
        assert stream == -1, "any other value asks the exporter to synchronise"
        return self.tensor.__dlpack__()


def on_gpu(**options):
    graph, tensors = attention(dim=PREFILL, backend="auto", **options)
    return graph, {tensor: n * ADDRESS for n, tensor in enumerate(tensors.values(), 2)}


def plan_names(graph):
    return [graph.get_plan_name_at_index(i) for i in range(graph.get_execution_plan_count())]


@pytest.mark.parametrize(
    ("modes", "options", "names"),
    [
        ([heur_mode.A], {}, ["hopper", "portable"]),
        ([heur_mode.B, heur_mode.FALLBACK], {}, ["hopper", "portable"]),
        ([heur_mode.FALLBACK, heur_mode.A], {}, ["portable", "hopper"]),
        ([heur_mode.FALLBACK], {}, ["portable"]),
        ([heur_mode.A], {"sm_version": 80}, ["portable"]),
        ([heur_mode.A], {"backend": "interpreter"}, ["portable"]),
        ([heur_mode.A], {"backend": "reference"}, ["reference"]),
    ],
)
def test_plans_follow_the_modes(machine, modes, options, names):
    graph, _ = attention(dim=PREFILL, **{"backend": "auto"} | options)
    graph.validate()
    graph.build_operation_graph()
    assert graph.get_execution_plan_count() == 0
    graph.create_execution_plans(modes)
    graph.check_support()
    assert plan_names(graph) == names


def test_building_a_plan_by_index_selects_it(machine):
    graph, pack = on_gpu()
    graph.build()
    with pytest.raises(RuntimeError, match="plan 1 is not built"):
        graph.execute_plan_at_index(pack, ADDRESS, 1)
    graph.build_plan_at_index(1)
    graph.execute(pack, ADDRESS)
    graph.execute_plan_at_index(pack, ADDRESS, 0)
    assert machine.launches == [("portable", 0), ("hopper", 0)]
    assert (graph.get_workspace_size(), graph.get_workspace_size_plan_at_index(0)) == (256, 512)
    with pytest.raises(IndexError, match="no plan 2"):
        graph.build_plan_at_index(2)


def test_a_small_workspace_takes_a_built_plan_that_fits(machine):
    graph, pack = on_gpu()
    graph.build()
    with pytest.raises(ValueError, match="has 300 bytes, but the plan needs 512"):
        graph.execute(pack, GpuArray(300))
    graph.build_plans(sg.build_plan_policy.ALL)
    graph.execute(pack, GpuArray(300))
    assert machine.launches == [("portable", 0)]


@pytest.mark.parametrize(
    ("workspace", "message"),
    [
        (None, "has 0 bytes"),
        (ADDRESS + 8, "aligned to 16 bytes"),
        (torch.zeros(512), "workspace is on cpu, but the tensors are on cuda:0"),
    ],
)
def test_an_unfit_workspace_is_refused(machine, workspace, message):
    graph, pack = on_gpu()
    graph.build()
    with pytest.raises(ValueError, match=message):
        graph.execute(pack, workspace)
    assert not machine.launches


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.zeros(32), torch.zeros(32), "are on cpu, but the graph is built for cuda:0"),
        (GpuArray(128, 1), ADDRESS, "are on cuda:1, but the graph is built for cuda:0"),
        (GpuArray(128), torch.zeros(32), "'y' is on cpu, but tensor 'x' is on cuda:0"),
    ],
)
def test_buffers_must_be_on_the_device_that_was_built_for(machine, x, y, message):
    graph, _, _ = doubling(backend="auto")
    graph.build()
    with pytest.raises(ValueError, match=message):
        graph.execute({"x": x, "y": y}, ADDRESS)


def test_a_host_scalar_cannot_be_on_the_gpu(machine):
    graph, x, _ = doubling([1], backend="auto")
    x.set_is_pass_by_value(True)
    graph.build()
    with pytest.raises(ValueError, match="'x' is passed by value"):
        graph.execute({"x": GpuArray(4), "y": ADDRESS}, ADDRESS)


def test_a_hopper_plan_that_does_not_compile_warns_once_and_becomes_portable(machine):
    machine.broken = ("hopper",)
    graph, pack = on_gpu()
    with pytest.warns(RuntimeWarning, match="no hopper today") as warned:
        graph.build(), graph.build_plans(), graph.execute(pack, ADDRESS)
    assert len(warned) == 1
    assert (graph.get_plan_name_at_index(0), compilation_of(graph).plan.kernels.family) == (
        "portable",
        "portable",
    )
    assert machine.launches == [("portable", 0)]


def test_a_portable_plan_that_does_not_compile_raises(machine):
    machine.broken = ("portable",)
    with pytest.raises(KernelCompileError):
        on_gpu()[0].build([heur_mode.FALLBACK])


def test_launches_go_to_the_stream_of_the_handle(machine):
    own, other = sg.create_handle(), sg.create_handle()
    graph, pack = on_gpu(handle=own)
    graph.build()
    sg.set_stream(handle=own, stream=11)
    sg.set_stream(handle=other, stream=22)
    graph.execute(pack, ADDRESS)
    graph.execute(pack, ADDRESS, handle=other)
    assert [stream for _, stream in machine.launches] == [11, 22]
    sg.destroy_handle(own)
    sg.destroy_handle(other)
    with pytest.raises(RuntimeError, match="was destroyed"):
        graph.execute(pack, ADDRESS)


@pytest.mark.parametrize(
    ("gpu", "options", "expected"),
    [
        (None, {}, ("sm_90", 132)),
        (driver.Device(0, "sm_89", 58), {}, ("sm_89", 58)),
        (driver.Device(0, "sm_89", 58), {"sm_count": 3}, ("sm_89", 3)),
        (driver.Device(0, "sm_89", 58), {"target": "sm_80", "sm_version": 80}, ("sm_80", 108)),
        (driver.Device(0, "sm_75", 40), {"backend": "reference"}, ("sm_90", 132)),
    ],
)
def test_the_target(machine, gpu, options, expected):
    machine.gpu = gpu
    target = compilation_of(doubling(**{"backend": "auto"} | options)[0]).plan.kernels.target
    assert (target.name, target.processors) == expected


def test_an_unknown_gpu_is_an_unsupported_problem(machine):
    machine.gpu = driver.Device(0, "sm_75", 40)
    graph, _ = on_gpu()
    assert [problem.unsupported for problem in graph.check().problems] == [True]
    with pytest.raises(sg.cudnnGraphNotSupportedError, match="no kernels for 'sm_75'"):
        graph.validate()


def test_running_needs_a_gpu_that_matches_the_target(machine):
    with pytest.raises(sg.cudnnGraphNotSupportedError, match="sm_80, but GPU 0 is sm_90"):
        on_gpu(target="sm_80")[0].build()
    machine.gpu = None
    with pytest.raises(RuntimeError, match="found no GPU"):
        attention(backend="triton")[0].build()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "sm_80", "sm_version": 90}, ValueError, "contradicts"),
        ({"target": "h100"}, ValueError, "target must be one of sm_80"),
        ({"sm_version": 70}, sg.cudnnGraphNotSupportedError, "sm_version=70"),
        ({"sm_count": 0}, ValueError, "sm_count"),
        ({"backend": "cuda"}, ValueError, "backend must be one of auto"),
        ({"handle": -5}, RuntimeError, "create_handle"),
    ],
)
def test_bad_graph_options(options, error, message):
    with pytest.raises(error, match=message):
        sg.pygraph(**options)


def test_the_key_follows_the_declarations_and_the_target():
    keys = [doubling(**options)[0].key() for options in ({}, {"dim": [3]}, {"target": "sm_80"})]
    assert len(set(keys)) == 3
    assert doubling()[0].key() == keys[0]
