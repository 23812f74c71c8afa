from collections import Counter
from dataclasses import replace

import pytest

from sdpa_graph.bench.data import mods
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants import OUR_ENTRANTS
from sdpa_graph.bench.report.targets import TARGETS
from sdpa_graph.bench.rows.board import SETS, board
from sdpa_graph.bench.rows.drawing import shape
from sdpa_graph.bench.rows.problem import Pass, Row

HEADS = 2, 1, 8


@pytest.mark.parametrize(
    ("timed", "causal", "gigaflop"),
    [
        ("fwd", False, 549.76),
        ("fwd", True, 274.88),
        ("bwd", False, 1374.39),
        ("step", True, 962.07),
    ],
)
def test_flop_count(timed, causal, gigaflop):
    row = Row(shape((16, 16, 128), 4, 4096, causal=causal), Pass(timed), "graph", ())
    assert row.flop / 1e9 == pytest.approx(gigaflop, abs=0.01)


@pytest.mark.parametrize(
    "problem",
    [
        shape(HEADS, 2, 1500, causal=True, window=400),
        shape(HEADS, 2, (1500, 700), (600, 1), causal=True),
        shape(HEADS, 2, (1500, 700)),
        shape(HEADS, 2, 1500, documents=4),
        shape(HEADS, 2, 1500, documents=4, causal=True),
        shape(HEADS, 2, 1500, prefix_lm=True),
        shape(HEADS, 1, 1024, block_size=64, blocks_seen=3),
        shape(HEADS, 1, 900, neighbourhood=7),
        shape(HEADS, 1, 1500, causal=True, top_k=500),
    ],
    ids=str,
)
def test_the_count_of_scores_is_what_the_mask_leaves(problem):
    keep = mods.mask_mod(problem, Inputs(problem, "cpu", "reference").tensors)
    dims = problem.batch, 1, max(problem.query_lengths), max(problem.key_lengths)
    visible = keep(*mods.indices(*map(range, dims), device="cpu")).expand(dims).sum().item()
    assert problem.visible_scores == pytest.approx(visible, rel=0.003)


@pytest.mark.parametrize("seed", range(8))
def test_a_seed_draws_other_shapes_of_the_same_kinds(seed):
    first, other = board(()), board((), seed)
    assert other == board((), seed)
    for group, rows in other.items():
        assert [x.features for x in rows] == [x.features for x in first[group]]
        assert len({*rows}) == len(rows)
        for row in rows:
            p = row.problem
            assert not OUR_ENTRANTS[row.ours].lacks(row.features)
            assert len(p.query_lengths) == len(p.key_lengths) == p.batch
            assert not p.causal or all(map(int.__le__, p.query_lengths, p.key_lengths))
    changed = sum(other[group] != first[group] for group in SETS["models"])
    assert changed >= len(SETS["models"]) - 2 if seed else not changed
    for target in TARGETS:
        assert any(target.where(row) for x in target.groups.split() for row in other[x]), target


def test_a_group_draws_the_same_rows_alone():
    assert board(["mixed"], 3)["mixed"] == board((), 3)["mixed"]


def test_chunked_prefill_sweeps_the_page_size_over_one_problem():
    rows = board(["chunked-prefill"])["chunked-prefill"][:10]
    assert [(x.problem.fp8, x.problem.page_size) for x in rows] == [
        (fp8, size) for fp8 in (False, True) for size in (1, 16, 48, 64, 256)
    ]
    assert len({(replace(x.problem, page_size=0, fp8=False), x.baseline) for x in rows}) == 1


def test_plain_rows_meet_every_combination_in_both_layouts():
    problems = [row.problem for row in board(["bf16-fwd"])["bf16-fwd"]]
    assert [*Counter((x.head_size, x.causal, x.kv_heads) for x in problems).values()] == [3] * 8
    assert len({(x.head_size, x.causal, x.kv_heads, x.layout) for x in problems}) == 16
