"""Graphs with block scales are saved, explained, sampled, and read from cuDNN's own dumps."""

import json

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.backends.torch_interop import torch_layout
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.harness.samples import with_samples
from tests.block_scales import cases, oracle
from tests.block_scales.cases import E4M3, E8M0, FP4, TILED, Case
from tests.cli.running import cli
from tests.serialization.test_cudnn import dump, load, meaning
from tests.serialization.test_schema import VALIDATOR
from tests.support.runners import REFERENCE

_PADDED = Case(lengths=((37, 20), (70, 11)), left=9, has_sink=True)
GRAPHS = {
    "forward": lambda: cases.forward(_PADDED, REFERENCE)[0].rig.graph,
    "backward": lambda: cases.backward(_PADDED, REFERENCE)[0].rig.graph,
    "nodes": lambda: cases.requantizing(is_tiled=True),
    "fp4": lambda: cases.requantizing(is_tiled=True, is_nvfp4=True),
}
FORMS = {
    "declared": lambda graph: graph.to_json(),
    "expanded": lambda graph: graph.to_json(expanded=True),
    "cudnn": repr,
}
every_graph = pytest.mark.parametrize("build", GRAPHS.values(), ids=GRAPHS)


def comparable(x):
    return x.view(torch.uint8) if x.dtype is FP4 else x.double()


@every_graph
@pytest.mark.parametrize("form", FORMS)
def test_a_loaded_graph_computes_the_same_bits(build, form):
    graph = build()
    text, inferred = FORMS[form](graph), compilation_of(graph).inferred
    assert form == "cudnn" or VALIDATOR.is_valid(json.loads(text))
    samples = with_samples(inferred, {}, seed=0)
    inputs = {}
    for at, x in samples.items():
        dim, _, dtype = torch_layout(inferred.tensors[at])
        inputs[inferred.tensors[at].name] = x.view(dtype).view(dim)
    for name, x in inputs.items():
        if x.dtype is E8M0:
            drawn = torch.randint(120, 128, x.shape, generator=torch.Generator().manual_seed(0))
            inputs[name] = drawn.byte().view(E8M0)
    got = sg.from_json(text, backend="reference")(**inputs)
    for name, want in graph(**inputs).items():
        assert torch.equal(comparable(got[name]), comparable(want)), name


@every_graph
def test_the_commands_take_it(build, tmp_path):
    graph, path = build(), tmp_path / "graph.json"
    path.write_text(graph.to_json())
    result = cli("run", path, "--backend interpreter --check")
    assert result.exit_code == 0, result.output
    assert "descale" in graph.to_svg("primitives")
    for node in compilation_of(graph).declared.nodes:
        assert node.name in graph.explain()
        assert node.KIND in graph.to_svg()


@every_graph
def test_the_run_command_reads_the_inputs_that_it_saved(build, tmp_path):
    path, inputs = tmp_path / "graph.json", tmp_path / "inputs"
    path.write_text(build().to_json())

    def outputs(*options):
        result = cli("run --backend reference -o", tmp_path / "y", path, *options)
        assert result.exit_code == 0, result.output
        return (tmp_path / "y").read_bytes()

    assert outputs("--seed 5 --save-inputs", inputs) == outputs("--inputs", inputs)


@pytest.mark.parametrize("form", ["declared", "expanded"])
def test_a_ragged_graph_is_saved_with_its_results(form):
    saved, loaded = (cases.backward(cases.RAGGED, REFERENCE)[0] for _ in range(2))
    wanted, rig = saved.run(), loaded.rig
    graph = sg.from_json(FORMS[form](rig.graph), backend="reference")
    graph.build()
    rig.load(loaded.values)
    graph.execute({name: rig.buffer(name) for name in rig.names}, None)
    assert all(torch.equal(x, wanted[name]) for name, x in rig.results().items())


def test_the_run_command_derives_a_ragged_graph_s_stats(tmp_path):
    path = tmp_path / "graph.json"
    path.write_text(cases.backward(cases.RAGGED, REFERENCE)[0].rig.graph.to_json())
    result = cli("run", path, "--backend interpreter --check")
    assert result.exit_code == 0, result.output


def without_determinism(nodes):
    """cuDNN sets the flag itself when it validates."""
    return [
        (kind, fields | {"use_deterministic_algorithm": 0}, ports) for kind, fields, ports in nodes
    ]


@pytest.mark.parametrize(
    ("name", "build", "swapped"),
    [("mxfp8_built", cases.forward, "K"), ("mxfp8_backward_built", cases.backward, "KV")],
)
def test_cudnn_s_built_dump_is_the_graph_that_was_dumped(name, build, swapped):
    case = Case((4, 2, 2), 40, 136, 64, 64, right=0, result_dtype=torch.bfloat16)
    loaded = load(dump("1.0", name), *(f"swapped the last two axes of {x}" for x in swapped))
    original = build(case, REFERENCE)[0].rig.graph
    assert without_determinism(meaning(loaded)) == without_determinism(meaning(original))
    assert loaded.check("sm_100", rules="cudnn").ok


def test_cudnn_s_dump_keeps_transpose_as_strides():
    loaded, original = load(dump("1.0", "block_scales")), cases.requantizing()
    for (kind, fields, ports), wanted in zip(meaning(loaded), meaning(original), strict=True):
        assert (kind, fields | {"transpose": 0}, ports) == (
            wanted[0],
            wanted[1] | {"transpose": 0},
            wanted[2],
        )


def test_a_tensor_like_tiled_scales_is_tiled():
    scales = sg.pygraph().tensor((1, 128, 4), data_type=E8M0, reordering_type=TILED)
    assert sg.pygraph().tensor_like(scales).get_reordering_type() is TILED


def test_the_wrapper_labels_the_results_as_cudnn_does():
    x = torch.linspace(-9, 9, 120).view(3, 40)
    with sg.Graph(
        handle="auto", backend="reference", inputs=["q::input"], outputs=["q::Y", "q::scale"]
    ) as graph:
        y, scale = graph.block_scale_quantize(x, 32, name="q")
        y.set_output(True).set_data_type(E4M3)
        scale.set_output(True)
    for got, want in zip(graph(x), oracle.quantize(x, E4M3), strict=True):
        assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))
