"""The check must catch what a wrong kernel would do."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import sdpa_graph
from sdpa_graph.bench import flex, race, workload
from sdpa_graph.bench.cases import Case, Layout, Mask, Pass, Shape, Variant
from sdpa_graph.bench.crew import Turn
from sdpa_graph.bench.entrants import Launch
from sdpa_graph.bench.machine import Machine
from sdpa_graph.bench.race import Race
from sdpa_graph.bench.results import FLEX, OURS, Entry
from sdpa_graph.harness.launch import Engine
from tests.bench.stand_ins import library

SHAPE = Shape(3, 4, 2, 40, 16, Mask.CAUSAL, 0.25, layout=Layout.BSHD)
PASSES = Pass.BF16_FORWARD, Pass.BF16_BACKWARD


@pytest.fixture(autouse=True)
def _every_problem_is_large(monkeypatch):
    monkeypatch.setattr(workload, "_MOST_DISTINCT_ELEMENTS", 0)


def row_of(kind, shape, ours=None, peer=None):
    entrants = {OURS: ours or library(), FLEX: peer}
    machine = Machine(Engine("reference", "cpu"), "none", entrants)
    return Race(machine, Turn()).run(Entry(Case(kind, shape), (FLEX,) if peer else ()), rounds=0)


def offering(*ways):
    return SimpleNamespace(build=lambda case: ways)


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("variant", Variant)
def test_copies_with_flipped_signs_have_the_results_that_are_expected(kind, variant):
    assert row_of(kind, replace(SHAPE, variant=variant)).failures == []


@pytest.mark.parametrize("axis", [0, 1])
def test_mixing_up_two_copies_fails(axis):
    assert workload.random_operands(SHAPE, "cpu")["k"].shape[:2] == (1, 1)
    (way,) = library().build(Case(Pass.BF16_FORWARD, SHAPE))
    confused = offering(lambda inputs: way({**inputs, "k": inputs["k"].roll(1, axis)}))
    assert row_of(Pass.BF16_FORWARD, SHAPE, confused).failures


@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize(
    ("variant", "option"),
    [
        (Variant.WINDOW, "sliding_window_length"),
        (Variant.ALIBI, "use_alibi_mask"),
        (Variant.BIAS, "bias"),
        (Variant.DROPOUT, "dropout"),
        (Variant.SOFTCAP, "score_mod"),
        (Variant.DOCUMENTS, "mask_mod"),
        (Variant.PREFIX_LM, "mask_mod"),
    ],
)
def test_ignoring_an_option_fails(kind, variant, option):
    def ignoring(self, **options):
        return getattr(sdpa_graph.pygraph, kind.method)(self, **{**options, option: None})

    mask = Mask.NONE if variant is Variant.PREFIX_LM else Mask.CAUSAL
    careless = library(type("Careless", (sdpa_graph.pygraph,), {kind.method: ignoring}))
    row = row_of(kind, replace(SHAPE, variant=variant, mask=mask), careless)
    if (kind, variant) == (Pass.BF16_FORWARD, Variant.DROPOUT):
        assert row.refusals[OURS].reason == "it drops 0.000 of the weights, not 0.1"
    else:
        assert "has error" in row.failures[0]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("variant", sorted({*Variant} - {Variant.DROPOUT, Variant.PACKED}))
def test_flex_attention_is_given_the_same_problem(variant):
    """Uncompiled, and forward, which is all that it has on a CPU."""
    case = Case(Pass.BF16_FORWARD, replace(SHAPE, variant=variant))
    peer = offering(lambda inputs: flex.bind(flex_attention, case, inputs))
    row = row_of(case.kind, case.shape, peer=peer)
    assert (row.failures, row.refusals) == ([], {})


def test_a_peer_that_raises_when_called_has_refused():
    def unsupported():
        raise NotImplementedError("This build has\nno windows")

    row = row_of(Pass.BF16_FORWARD, SHAPE, peer=offering(lambda _: Launch(unsupported)))
    assert row.refusals[FLEX].reason == "This build has no windows"
    assert row.failures == []


def test_decoding_rotates_among_caches_that_overflow_l2(monkeypatch):
    case = Case(Pass.BF16_FORWARD, replace(SHAPE, mask=Mask.NONE, new_queries=1))
    card = SimpleNamespace(L2_cache_size=2 * case.cache_bytes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    inputs = {port: torch.randn(case.shape.dims(port)) for port in "qkv"}
    sets = race._rotation(case, inputs)
    assert len({each[port].data_ptr() for each in sets for port in "kv"}) == 2 * 8
    assert all(torch.equal(each[port], inputs[port]) for each in sets for port in "qkv")
