"""Regions with few queries: which kernel they take, what they launch, and what they read."""

import pytest
import torch

from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.values import walk
from tests.support.cases import BF16, E4M3, E5M2, rig_of
from tests.support.runners import FASTEST, INTERPRETER, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_forward

STEP = Variant(BF16, b=1, heads=(32, 8, 8), s_q=1, s_kv=8192, d=128)
SMALL = Variant(BF16, b=2, heads=(4, 2, 2), s_q=1, s_kv=700)


@pytest.mark.parametrize(
    ("case", "family"),
    [
        (STEP, "portable"),
        (STEP.but(b=64, dtype=E4M3), "portable"),
        (STEP.but(b=64, s_q=16), "portable"),
        (STEP.but(s_q=64), "portable"),
        (STEP.but(b=64, s_q=64, heads=(8, 8, 8)), "portable"),
        (STEP.but(b=64, s_q=64, split_size=512), "portable"),
        (STEP.but(b=4, s_q=64), "hopper"),
        (STEP.but(b=64, s_q=64), "hopper"),
        (STEP.but(s_q=65), "hopper"),
    ],
    ids=str,
)
def test_queries_that_cannot_fill_the_hopper_tiles_take_the_portable_kernel(case, family):
    plan = rig_of(add_forward, case).plan
    assert plan.family == family
    assert any("too few queries" in note for note in plan.notes) == (family == "portable")


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({}, []),
        ({"mask": "bj"}, []),
        ({"mask": "bij", "s_q": 4}, []),
        ({"pages": (16, 16)}, []),
        ({"mask": "blocks", "heads": (8, 8, 8)}, ["fwd_list_tiles"]),
    ],
    ids=str,
)
def test_only_a_block_sparse_mask_adds_a_launch(options, first):
    stages = rig_of(add_forward, STEP.but(**options)).stage_names
    assert stages == [*first, "fwd_splitkv", "fwd_splitkv_combine"]


@on(INTERPRETER, FASTEST)
@pytest.mark.parametrize("options", [{}, {"s_q": 3, "splits": 1}, {"cache_dtype": E4M3}], ids=str)
def test_keys_that_no_query_sees_are_not_read(runner, options):
    is_seen = torch.arange(700) % 300 > 170
    trial = VariantTrial(SMALL.but(mask="bj", **options), runner, attn_mask=is_seen)
    spoilt = {name: trial.values[name].clone() for name in "kv"}
    for x in spoilt.values():
        x[:, :, ~is_seen] = torch.nan
    trial.check(trial.run(add_forward, **spoilt))


@on(INTERPRETER, FASTEST)
@pytest.mark.parametrize(
    "case",
    [
        SMALL.but(splits=37, s_kv=2500, d=40, sink=True),
        SMALL.but(splits=6, s_q=40, causal=True, bottom_right=True, row_outputs=True),
        SMALL.but(dtype=E5M2, attn_scale=-0.1),
        SMALL.but(cache_dtype=E5M2, pages=(128, 16), sm_count=1),
        SMALL.but(pages=(16, 16), d=128, sm_count=1, lengths=((1, 1), (700, 33))),
    ],
    ids=str,
)
def test_results(runner, case):
    trial = VariantTrial(case, runner)
    trial.check(trial.run(add_forward))


def test_a_page_is_looked_up_once():
    kernel = rig_of(add_forward, STEP.but(pages=(16, 16))).plan.stages[0]
    keys = kernel.spec.s.columns.results
    reads = [x for x in walk([keys]) if isinstance(x, Load) and x.buffer.name == "k_table"]
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("options", "warps"),
    [
        ({"b": 64}, 2),
        ({"b": 16}, 4),
        ({"b": 64, "split_size": 512}, 4),
        ({"b": 64, "pages": None}, 4),
    ],
    ids=str,
)
def test_a_large_batch_of_paged_caches_takes_small_programs(options, warps):
    case = STEP.but(pages=(16, 16)).but(**options)
    assert rig_of(add_forward, case).plan.stages[0].warps == warps
