"""Scores that read a table, and the table's gradient, however the table is addressed."""

import pytest

from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.values import walk
from tests.support.cases import BF16, rig_of
from tests.support.runners import FASTEST, INTERPRETER, MODELLED, PORTABLE, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import SCORE_MODS, Variant, add_backward, add_forward

ENTRIES = 211
# name: (the table's element, whether each head has a table, how its terms are summed first)
LOOKUPS = {
    "offset": (lambda h, i, j: (h, (i - j + 1000) % ENTRIES), True, "diagonals"),
    "doubled": (lambda h, i, j: (abs(j * 2 - i * 2 + h) % ENTRIES,), False, "diagonals"),
    "skewed": (lambda h, i, j: (h, (i * 3 + j) % ENTRIES), True, "batches"),
    "shared": (lambda h, i, j: (i * j % ENTRIES,), False, "batches"),
}
# With one processor, the last program's share of the five sequences is short.
SMALL = Variant(BF16, 5, (2, 2, 2), 70, 140, sm_count=1)
LENGTHS = (150, 1), (90, 200)
UNEVEN = Variant(BF16, 2, (2, 1, 1), 150, 200, lengths=LENGTHS, causal=True, bottom_right=True)


@pytest.fixture(autouse=True)
def _lookups(monkeypatch):
    for name, (place, is_per_head, _) in LOOKUPS.items():
        mod = (
            lambda ops, s, h, i, j, t, place=place: s + t("table")[place(h, i, j)],
            lambda heads, own=is_per_head: {"table": (heads,) * own + (ENTRIES,)},
        )
        monkeypatch.setitem(SCORE_MODS, name, mod)


@on(INTERPRETER, PORTABLE, FASTEST)
@pytest.mark.parametrize(
    "case",
    [
        *(SMALL.but(score_mod=name) for name in LOOKUPS),
        UNEVEN.but(score_mod="offset"),
        UNEVEN.but(score_mod="offset", left=20, deterministic=True),
        UNEVEN.but(score_mod="skewed", deterministic=True, sm_count=1),
    ],
    ids=str,
)
def test_every_term_reaches_its_entry_once(case, runner):
    trial = VariantTrial(case, runner)
    trial.check(trial.run(add_backward))


@on(INTERPRETER, MODELLED, PORTABLE, FASTEST)
def test_a_table_of_distances_serves_the_forward_pass(runner):
    trial = VariantTrial(UNEVEN.but(score_mod="offset"), runner)
    trial.check(trial.run(add_forward))


@pytest.mark.parametrize("name", LOOKUPS)
def test_terms_are_summed_before_any_atomic(name):
    case = Variant(BF16, 8, (4, 4, 4), 4096, 4096, score_mod=name)
    (sweep,) = (each for each in rig_of(add_backward, case).plan.stages if each.name == "sweep")
    assert [name for name, hook in sweep.hooks.items() if hook.stores] == ["finish"]
    assert sweep.spec.sums_diagonals == (LOOKUPS[name][2] == "diagonals")
    assert sweep.spec.steps.results.number >= case.b


@pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
def test_the_loop_reads_a_distance_with_one_plain_load(add_nodes):
    plan = rig_of(add_nodes, UNEVEN.but(score_mod="offset")).plan
    (kernel,) = (each for each in plan.stages if each.name in ("fwd", "bwd_dq_dk_dv"))
    loads = [x for x in kernel.accesses if isinstance(x, Load) and len(x.axes - {x}) > 2]
    assert {x.buffer.name for x in loads} == {"distances"}
    assert not any(isinstance(x, Load) for each in loads for x in walk(each.indices))


def test_a_mask_inside_a_relative_bias_still_bounds_the_loop(monkeypatch):
    def masked(ops, s, h, i, j, t):
        return s + ops.binary_select(t("table")[h, abs(i - j)], float("-inf"), j <= i)

    monkeypatch.setitem(SCORE_MODS, "masked", (masked, SCORE_MODS["offset"][1]))
    plan = rig_of(add_forward, Variant(BF16, s_q=512, s_kv=512, score_mod="masked")).plan
    bounds = plan.stages[-1].spec.loop.bounds
    assert "first" in {getattr(x, "name", None) for x in walk(bounds.roots)}
