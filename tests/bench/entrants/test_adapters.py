"""Each peer's module gives its library the row's own problem."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from sdpa_graph.bench.data import mods
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants import OUR_ENTRANTS, PEERS, flex
from sdpa_graph.bench.rows.board import board
from sdpa_graph.bench.rows.drawing import shape
from sdpa_graph.bench.rows.problem import Options, Pass, Row
from tests.bench import stand_ins
from tests.support.sweeps import slow

ROWS = [row for rows in board((), is_small=True).values() for row in rows]
# Shrunk, a prefill has so few queries that it counts as decoding.
PREFILL = shape((4, 2, 16), 2, (30, 90), (9, 70), causal=True, packed=True, page_size=16)
ROWS.append(Row(PREFILL, Pass.FORWARD, "attention", ()))
# One row for each set of features, which are what an adapter looks at.
KINDS = {(*sorted(row.features), row.problem.is_decoding): row for row in ROWS}.values()


def can_run_here(name, row):
    p = row.problem
    if name == "flex":  # which has no backward on a CPU
        return row.timed == Pass.FORWARD
    if name == "torch":  # whose CPU kernel has no dropout, and which has no second kernel there
        return not (p.dropout or p.bias or p.learned_bias or p.head_size != p.value_size)
    return name != "flashinfer" or p.page_size or (p.top_k and row.timed == Pass.FORWARD)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", [*sorted({*PEERS} - {"flex", "flex-fa4"}), slow("flex")])
def test_a_peer_is_right_on_every_kind_of_row_that_it_takes(name, monkeypatch):
    stand_ins.install(monkeypatch)
    stand_ins.use_clock(monkeypatch)
    monkeypatch.setattr("sdpa_graph.bench.entrants.flashinfer._WORKSPACE_BYTES", 1)
    rows = [x for x in KINDS if not PEERS[name].lacks(x.features) and can_run_here(name, x)]
    assert rows
    for row in rows:
        if name == "flex":  # which, uncompiled, would make the last row's sizes dynamic
            torch.compiler.reset()
        outcome = stand_ins.raced(replace(row, peers=(name,), baseline=None), rounds=1)
        assert (outcome.refusals, outcome.wrong, outcome.best_peer) == ({}, {}, name), str(row)


def test_every_listed_feature_exists():
    known = {*vars(Options())} | {"backward", "lengths", "bottom_right"}
    for entrant in (*PEERS.values(), *OUR_ENTRANTS.values()):
        assert {*entrant.features.split()} <= known


@pytest.mark.parametrize(
    "problem",
    [
        shape((2, 2, 16), 2, 600, causal=True, window=300),
        shape((2, 2, 16), 2, (500, 260)),
        shape((2, 2, 16), 1, 512, block_size=128, blocks_seen=2),
    ],
    ids=str,
)
def test_the_block_mask_is_the_one_that_torch_makes(problem):
    inputs, length = Inputs(problem, "cpu", "reference"), max(problem.key_lengths)
    keep, got = mods.mask_mod(problem, inputs.tensors), flex._block_mask(inputs)
    want = create_block_mask(keep, problem.batch, problem.heads, length, length, "cpu")
    assert torch.equal(got.to_dense().expand_as(want.to_dense()), want.to_dense())
    assert (got.full_kv_num_blocks == want.full_kv_num_blocks).all()
    assert got.seq_lengths == want.seq_lengths
