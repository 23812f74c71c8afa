"""Random inputs, those that take a run to make included."""

import pytest
import torch

from sdpa_graph import data_type
from sdpa_graph.frontend.pygraph import compilation_of, executor_of
from sdpa_graph.harness import checks, derived, files, samples
from sdpa_graph.harness.launch import Engine
from sdpa_graph.harness.memory import laid_out, shaped
from sdpa_graph.harness.ragged import sequence_places
from tests.frontend.graphs import attention, attention_inputs, new_graph
from tests.support.cases import E4M3, E5M2, FP16
from tests.support.rig import Rig
from tests.support.variants import Variant, add_backward, add_forward

ENGINE = Engine.named("reference")
SMALL = Variant(FP16, b=3, heads=(2, 1, 1), s_q=20, s_kv=40, d=16)
PADDED = SMALL.but(lengths=((20, 0, 3), (7, 15, 40)))
PACKED = PADDED.but(ragged="packed", layout="bshd")


class Sampled:
    def __init__(self, pygraph, seed=0, **given):
        self.graph, self.names = (
            compilation_of(pygraph).inferred,
            files.tensor_names(executor_of(pygraph).signature),
        )
        self.positions = {name: at for at, name in self.names.items()}
        tensors = {self.positions[name]: values for name, values in given.items()}
        fixed = {at: laid_out(values, self.graph.tensors[at]) for at, values in tensors.items()}
        self.inputs = samples.with_samples(self.graph, fixed, seed)
        derived.derive(self.graph, self.inputs, self.inputs.keys() - fixed.keys(), ENGINE)
        self.outputs = ENGINE.run(self.graph, self.inputs)

    def __getitem__(self, name):
        at = self.positions[name]
        return shaped((self.inputs | self.outputs)[at], self.graph.tensors[at]).double()


def sampled(case, add_nodes=add_forward):
    rig = Rig()
    add_nodes(rig, case)
    return Sampled(rig.graph)


@pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
@pytest.mark.parametrize(
    "case",
    [
        PADDED.but(causal=True, bottom_right=True, alibi="bh", scale_on="host", sink=True),
        PACKED.but(prefix_sums=True, has_totals=True, dropout="random", row_outputs=True),
        PADDED.but(ragged="gaps", dtype=E4M3, gradient_dtype=E5M2, per_head=True),
        PACKED.but(pages=(4, 0), cache_dtype=E4M3),
        SMALL.but(mask="blocks", dropout="given", bias="hij"),
        SMALL.but(mask="document", score_mod="relative"),
        SMALL.but(mask="prefix", score_mod="gated"),
        SMALL.but(mask="bj", dtype=E4M3, dropout="random"),
    ],
    ids=str,
)
def test_every_kind_of_input_is_sound(case, add_nodes):
    run = sampled(case, add_nodes)
    assert checks.input_faults(run.graph, run.inputs, run.names) == []
    for at in run.graph.outputs:
        values = run[run.names[at]]
        assert not values.isnan().any()
        assert (values[values.isfinite()] != 0).any(), run.names[at]
    for at in run.names:
        if run.graph.tensors[at].is_ragged:
            places = sequence_places(run.graph, at, run.inputs).values()
            assert len(set().union(*places)) == sum(map(len, places))


def test_lengths_vary_and_reach_the_longest():
    lengths = sampled(PADDED)["seq_len_kv"].flatten().tolist()
    assert lengths[0] == 40
    assert 1 <= min(lengths) < 40


def test_no_page_serves_two_sequences():
    table = sampled(PADDED.but(pages=(4, 0)))["k_table"]
    assert len(table.unique()) == table.numel() == 30
    assert 0 <= table.min() <= table.max() < 32


def test_indices_are_in_range_and_a_logarithm_s_operand_is_positive():
    graph = new_graph()
    table, index = (
        graph.tensor((5,), name="t"),
        graph.tensor((99,), None, data_type.INT32, name="i"),
    )
    (graph.log(table) + 0.0)[index].set_output(True).set_name("y")
    run = Sampled(graph)
    assert run["i"].unique().tolist() == [0, 1, 2, 3, 4]
    assert run["y"].isfinite().all()


@pytest.mark.parametrize(
    ("method", "limit"), [("sdpa_backward", 0.01), ("sdpa_fp8_backward", 0.08)]
)
def test_a_backward_graph_gives_true_gradients(method, limit):
    """Which takes the forward pass's O and Stats, and in FP8 scales that suit the data."""
    run = Sampled(attention(method, (1, 2, 300, 32), {"attn_scale": 0.01})[0])
    q, k, v = (run[name].requires_grad_() for name in "qkv")
    o = (0.01 * q @ k.mT).softmax(-1) @ v
    for port, exact in zip(
        ("dQ", "dK", "dV"), torch.autograd.grad(o, (q, k, v), run["dO"]), strict=True
    ):
        got = run[f"{method}.0::{port}"]
        if "fp8" in method:
            assert 200 < got.abs().max() <= 448
            got = got / run[f"scale_{port}"]
        assert (got - exact).norm() < limit * exact.norm()


def test_given_tensors_are_kept_and_a_descale_follows_its_scale():
    stats = torch.full((2, 4, 16, 1), 50.0)
    run = Sampled(attention("sdpa_fp8_backward")[0], stats=stats, scale_dP=torch.tensor(8.0))
    assert run["stats"].eq(50).all()
    assert (run["scale_dP"].item(), run["descale_dP"].item()) == (8, 1 / 8)


def test_one_tensor_for_every_scale_is_one():
    graph, arguments = attention_inputs("sdpa_fp8")
    arguments |= {port: arguments["scale_s"] for port in arguments if "scale" in port}
    graph.sdpa_fp8(**arguments)[0].set_output(True)
    assert Sampled(graph)["descale_q"].item() == 1
