"""What travels between processes: plans, kernel caches, device properties and the log."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.backends import driver
from sdpa_graph.frontend.pygraph import compilation_of
from tests.frontend.graphs import attention, doubling
from tests.support.recording_driver import RecordingDriver
from tests.support.runners import CPU, FASTEST, on

# Release 0.1.0 wrote this, with its kernel for sm_90. It must stay readable: never write it again.
PLAN_VERSION_1 = Path(__file__).with_name("plan_version_1.json")
H100 = '{"architecture": "sm_90", "processors": 114}'


@pytest.fixture
def forget_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path / "store"))
    return lambda: shutil.rmtree(tmp_path / "store", ignore_errors=True)


@on(*CPU, FASTEST)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_deserialized_graph_runs_at_once(runner, as_bytes, forget_kernels, compilations):
    original, x, y = doubling(backend=runner.backend)
    data = original.serialize(as_bytes=as_bytes)
    assert type(data) is (bytes if as_bytes else list)
    forget_kernels()
    compilations.clear()

    handle, graph = sg.create_handle(), sg.pygraph(backend=runner.backend)
    graph.deserialize(handle, data)
    source = torch.arange(32.0, device=runner.device)
    for keys in ((0, 7), (x, y)):
        result = torch.zeros_like(source)
        graph.execute(dict(zip(keys, (source, result), strict=True)), None)
        assert torch.equal(result, 2 * source)
    assert not compilations


def test_a_tensor_of_another_graph_does_not_pass_for_one_with_its_uid():
    graph, _, y = doubling()
    stranger = doubling()[1].set_name("z")
    graph.build()
    with pytest.raises(ValueError, match="no buffer for tensor 'x'"):
        graph.execute({stranger: torch.ones(32), y: torch.ones(32)}, None)


def test_kernels_for_a_described_gpu_travel_with_the_graph(forget_kernels, compilations):
    properties = sg.create_device_properties(H100)
    data = doubling(backend="auto", device_property=properties)[0].serialize()
    forget_kernels()
    graph = sg.pygraph(target="sm_90", backend="reference")
    graph.deserialize(data)
    assert graph.compile() == ["pointwise"]
    assert len(compilations) == 1
    assert compilation_of(graph).targeting.target().processors == 114


def test_a_plan_that_the_first_release_stored_still_runs():
    graph = sg.pygraph(backend="interpreter")
    graph.deserialize(PLAN_VERSION_1.read_bytes())
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, h, 40, 64, generator=generator).half() for h in (4, 2, 2))
    keys, values = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = (0.125 * q.double() @ keys.mT).tanh() + torch.full((40, 40), -torch.inf).triu(1)
    expected = scores.softmax(-1) @ values
    torch.testing.assert_close(graph(q=q, k=k, v=v)["o"].double(), expected, atol=2e-3, rtol=2e-3)


def test_a_stored_plan_keeps_its_choices_and_is_built_for_the_gpu(monkeypatch):
    gpu = RecordingDriver(monkeypatch)
    graph = sg.pygraph()
    graph.deserialize(PLAN_VERSION_1.read_bytes())
    assert graph.get_plan_name_at_index(0) == "portable"
    assert compilation_of(graph).plan.kernels.target.processors == 114
    assert (gpu.plans, len(gpu.loaded)) == (1, 1)


def test_a_kernel_that_cannot_be_read_is_left_out_of_a_plan():
    document = json.loads(doubling()[0].serialize(as_bytes=True)) | {"kernels": ["damaged", 3]}
    graph = sg.pygraph(backend="interpreter")
    graph.deserialize(json.dumps(document).encode())
    assert torch.equal(graph(x=torch.ones(4, 8))["y"], torch.full((4, 8), 2.0))


@pytest.mark.parametrize("text_of", [repr, sg.pygraph.to_json])
def test_json_gives_the_declarations_and_builds_nothing(text_of):
    graph = sg.pygraph(backend="reference")
    graph.deserialize(text_of(attention()[0]))
    assert graph.check().ok
    assert graph.get_execution_plan_count() == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([list(b"{U\x07context")], sg.GraphFormatError, r"pass the string repr\(graph\)"),
        ([[1, 999]], sg.GraphFormatError, "not what serialize"),
        ([b'{"format": "sdpa_graph plan", "version": 2}'], sg.GraphFormatError, "upgrade"),
        ([3.5], TypeError, "data must be"),
        ([-1, "{}"], RuntimeError, "create_handle"),
        ([], TypeError, "not 0 arguments"),
    ],
)
def test_bad_data_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        sg.pygraph().deserialize(*arguments)


def test_deserializing_never_replaces_other_declarations():
    graph, x, _ = doubling()
    graph.deserialize(graph.serialize())
    with pytest.raises(RuntimeError, match="declarations of its own"):
        graph.deserialize(doubling((2, 2))[0].serialize())
    assert x.get_dim() == [4, 8]


def test_a_kernel_cache_serves_other_shapes_in_another_process(forget_kernels, compilations):
    cache = sg.create_kernel_cache()
    doubling(kernel_cache=cache, is_dynamic_shape_enabled=True)[0].compile()
    forget_kernels()
    restored = sg.create_kernel_cache()
    restored.deserialize(cache.serialize())
    doubling((300, 8), kernel_cache=restored)[0].compile()
    assert len(compilations) == 1
    assert restored.serialize() == cache.serialize()
    with pytest.raises(RuntimeError, match="in use"):
        restored.deserialize(cache.serialize())


@pytest.mark.parametrize("text", ["", "[]", '{"cudnnVersion": 91900}'])
def test_foreign_text_is_neither_a_kernel_cache_nor_a_device(text):
    with pytest.raises(RuntimeError, match="not what a kernel cache"):
        sg.create_kernel_cache().deserialize(text)
    with pytest.raises(RuntimeError, match="device properties are JSON such as"):
        sg.create_device_properties(text)


def test_device_properties_come_from_a_gpu_or_from_either_library(monkeypatch):
    monkeypatch.setattr(driver, "find_device", {1: driver.Device(1, "sm_90", 114)}.get)
    from_cudnn = '{"multiProcessorCount": 114, "warpSize": 32, "deviceVer": 900}'
    for source in (1, H100, from_cudnn):
        assert sg.create_device_properties(source).serialize() == H100
    with pytest.raises(RuntimeError, match="there is no GPU 0"):
        sg.create_device_properties(0)


@pytest.mark.gpu
def test_the_properties_of_the_present_gpu():
    card = torch.cuda.get_device_properties(0)
    assert json.loads(sg.create_device_properties(0).serialize()) == {
        "architecture": f"sm_{card.major}{card.minor}",
        "processors": card.multi_processor_count,
    }


def test_device_properties_set_the_target():
    ampere = sg.create_device_properties('{"deviceVer": 860, "multiProcessorCount": 84}')
    assert doubling(device_property=ampere)[0].check().target == "sm_86"
    with pytest.raises(ValueError, match="is of sm_86, not of sm_90"):
        sg.pygraph(sm_version=90, device_property=ampere)
    for argument in ("device_property", "kernel_cache"):
        with pytest.raises(TypeError, match=f"{argument} must be from create_"):
            sg.pygraph(**{argument: object()})


@pytest.mark.parametrize(("level", "lines"), [("1", 2), ("0", 0), ("", 0)])
def test_the_log_has_a_line_for_each_planned_graph(level, lines, tmp_path, monkeypatch):
    log = tmp_path / "log"
    log.touch()
    monkeypatch.setenv("CUDNN_FRONTEND_LOG_INFO", level)
    monkeypatch.setenv("CUDNN_FRONTEND_LOG_FILE", str(log))
    for method in ("sdpa_fp8", "sdpa"):
        attention(method)[0].build()
    tags = [json.loads(line)["nodes"][0]["tag"] for line in log.read_text().splitlines()]
    assert tags == ["SDPA_FP8_FWD", "SDPA"][:lines]
