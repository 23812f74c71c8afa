"""The check must catch what a wrong kernel would do, and no peer can stop a row."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import sdpa_graph
from sdpa_graph.bench.data import oracle
from sdpa_graph.bench.entrants import OURS, attention
from sdpa_graph.bench.measure import race
from sdpa_graph.bench.measure.pool import Supervisor
from sdpa_graph.bench.rows.drawing import shape
from sdpa_graph.bench.rows.problem import Pass, Row
from tests.bench import stand_ins
from tests.bench.stand_ins import raced

PROBLEM = shape((4, 2, 16), 3, 40, causal=True)


@pytest.fixture(autouse=True)
def _every_problem_is_sampled(monkeypatch):
    monkeypatch.setattr(oracle, "_STRIDES", (3,))


def row_of(timed=Pass.FORWARD, peers=(), **options):
    return Row(replace(PROBLEM, **options), timed, "attention", peers)


@pytest.mark.parametrize("timed", [Pass.FORWARD, Pass.BACKWARD])
@pytest.mark.parametrize(
    ("options", "argument"),
    [
        ({}, "is_causal"),
        ({"window": 9}, "window"),
        ({"alibi": True}, "alibi"),
        ({"bias": True}, "attn_mask"),
        ({"dropout": 0.1}, "dropout_p"),
        ({"softcap": 5.0}, "softcap"),
        ({"documents": 3}, "mask_mod"),
        ({"queries": 9}, "alignment"),
        ({"keys": (40, 20, 30), "causal": False}, "seqlens_kv"),
    ],
)
def test_ignoring_an_option_fails(timed, options, argument, monkeypatch):
    row, attend = row_of(timed, **options), sdpa_graph.attention
    assert raced(row).failure is None

    def careless(*operands, **arguments):
        del arguments[argument]
        return attend(*operands, **arguments)

    monkeypatch.setattr(attention.sdpa_graph, "attention", careless)
    outcome = raced(row)
    if argument == "dropout_p":
        assert outcome.refusals[OURS][OURS] == "it drops 0.000 of the weights, not 0.1"
    else:
        assert "has error" in outcome.failure


@pytest.mark.parametrize("axis", [0, 1])
def test_mixing_up_two_sequences_or_heads_fails(axis, monkeypatch):
    attend = sdpa_graph.attention
    monkeypatch.setattr(
        sdpa_graph, "attention", lambda q, k, v, **x: attend(q, k.roll(1, axis), v, **x)
    )
    assert "o has error" in raced(row_of()).failure


def test_the_dense_baseline_has_the_same_keys_and_no_pages(monkeypatch):
    attend, calls = sdpa_graph.attention, set()

    def recording(q, k, v, **arguments):
        calls.add((tuple(k.shape), "page_table" in arguments))
        return attend(q, k, v, **arguments)

    monkeypatch.setattr(sdpa_graph, "attention", recording)
    outcome = raced(replace(row_of(queries=9, page_size=6), baseline="dense"))
    assert calls == {((21, 2, 6, 16), True), ((3, 2, 40, 16), False)}
    assert outcome.results["dense"].errors == pytest.approx(outcome.results[OURS].errors)


def test_peers_that_are_missing_refuse_or_are_wrong_are_reported(monkeypatch):
    def unsupported(*_, **__):
        raise NotImplementedError("This build has\nno such head")

    refusing = SimpleNamespace(flash_attn_func=unsupported)
    wrong = stand_ins.cudnn(stand_ins.WritesNothing)
    stand_ins.install(monkeypatch, cudnn=wrong, fa3_fwd_interface=refusing, flash_attn=None)
    stand_ins.use_clock(monkeypatch)
    outcome = raced(row_of(peers=("cudnn", "fa3", "fa4", "torch")), rounds=1)
    assert (outcome.failure, outcome.best_peer, outcome.speedup()) == (None, "torch", 3.0)
    assert outcome.wrong == {"cudnn plan=0 stats=False": "o has error nan, limit 0.006"}
    assert {*outcome.refusals["fa3"].values()} == {"This build has no such head"}
    assert "is not installed (pip install flash-attn-4)" in outcome.refusals["fa4"]["fa4"]


def test_a_peer_races_in_its_fastest_setting(monkeypatch):
    stand_ins.install(monkeypatch)
    stand_ins.use_clock(monkeypatch)
    outcome = raced(replace(row_of(peers=("cudnn",), queries=2), ours="graph"), rounds=1)
    assert outcome.milliseconds_by_setting == {OURS: 1.0, "cudnn plan=0": 2.0, "cudnn plan=1": 1.9}
    assert (outcome.results["cudnn"].setting, outcome.speedup()) == ("cudnn plan=1", 1.9)
    assert outcome.share_of_copy() == pytest.approx(3 * 40 * 2 * 32 * 2 / (2**30 / 4))


def test_decoding_rotates_among_caches_that_overflow_l2(monkeypatch):
    row = row_of(queries=1, causal=False)
    card = SimpleNamespace(L2_cache_size=2 * row.problem.cache_bytes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    state = race._RaceState(race.Race(row, stand_ins.ENGINE, 0), Supervisor())
    state._is_on_gpu = True
    first, *_ = copies = [inputs.tensors for inputs in state._rotation()]
    assert len({each[port].data_ptr() for each in copies for port in "kv"}) == 2 * 8
    assert all(torch.equal(each[port], first[port]) for each in copies for port in "qkv")
