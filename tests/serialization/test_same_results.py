"""A loaded graph, declared or expanded, is planned alike and gives the same bits."""

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.frontend.pygraph import compilation_of
from tests.backends import test_attention_variants as cases
from tests.frontend.graphs import METHODS, attention
from tests.support import variants
from tests.support.cases import BF16, E4M3, rig_of
from tests.support.runners import CPU, FASTEST, on
from tests.support.variant_trial import VariantTrial

# With no atomic sums of floats, a GPU repeats its results too.
TINY = variants.Variant(BF16, heads=(2, 1, 1), s_q=20, s_kv=40, d=64, deterministic=True)
PADDED = TINY.but(lengths=((20, 3), (9, 40)))
CASES = {
    "callbacks": PADDED.but(ragged="gaps", score_mod="relative", mask="document", sink=True),
    "fp8": PADDED.but(dtype=E4M3, dropout="random", pages=(16, 0), causal=True),
}

both_forms = pytest.mark.parametrize("expanded", [False, True], ids=["declared", "expanded"])
both_directions = pytest.mark.parametrize(
    "add_nodes", [variants.add_forward, variants.add_backward]
)


@on(*CPU, FASTEST)
@both_directions
@pytest.mark.parametrize("name", CASES)
def test_the_results_are_the_same_bits(runner, add_nodes, name):
    inputs = VariantTrial(CASES[name], runner).inputs()
    rig = rig_of(add_nodes, CASES[name], runner)
    original = rig.run(inputs)
    for expanded in (False, True):
        loaded = sg.from_json(rig.graph.to_json(expanded=expanded), backend=runner.backend)
        loaded.build()
        rig.load(inputs)
        workspace = torch.empty(
            loaded.get_workspace_size(), dtype=torch.uint8, device=runner.device
        )
        loaded.execute({name: rig.buffer(name) for name in rig.names}, workspace)
        torch.testing.assert_close(rig.results(), original, rtol=0, atol=0, equal_nan=True)


@both_directions
@pytest.mark.parametrize("case", [*cases.ON_HOPPER, *cases.PORTABLE_ONLY], ids=str)
def test_every_option_expands_to_a_valid_file_that_saves_as_itself(add_nodes, case):
    text = rig_of(add_nodes, case).graph.to_json(expanded=True)
    loaded = sg.from_json(text, target="sm_90")
    assert loaded.to_json(expanded=True) == text


@both_directions
@pytest.mark.parametrize("case", [cases.RAGGED[1], cases.SPLIT[0], cases.OTHER_TYPES[2]], ids=str)
def test_an_expanded_graph_has_the_same_kernels(add_nodes, case):
    graph = rig_of(add_nodes, case).graph
    original, loaded = (
        sg.from_json(graph.to_json(expanded=expanded), target="sm_90") for expanded in (False, True)
    )
    assert loaded.explain() == original.explain()
    for ours, theirs in zip(
        compilation_of(loaded).plan.kernels.stages,
        compilation_of(original).plan.kernels.stages,
        strict=True,
    ):
        assert emit(ours).text == emit(theirs).text


@both_forms
@pytest.mark.parametrize("method", METHODS)
def test_unnamed_tensors_keep_their_uids_and_the_names_of_their_ports(method, expanded):
    graph, tensors = attention(method)
    graph.validate()
    loaded = sg.from_json(graph.to_json(expanded=expanded), backend="reference")
    inputs = {}
    for port, tensor in tensors.items():
        assert loaded.query_tensor_attributes_of_uid(tensor.get_uid()).get_dim() == tensor.get_dim()
        if not tensor.get_name():
            dtype = getattr(torch, tensor.get_data_type().torch_name)
            inputs[port] = torch.rand(tensor.get_dim()).to(dtype)
    results, original = loaded(**inputs), graph(**inputs)
    assert list(results) == list(original)
    assert all(torch.equal(results[name].float(), x.float()) for name, x in original.items())
