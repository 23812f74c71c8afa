"""A backward region gives one sum of its weights along the keys, with no pass of its own."""

import math

import pytest
import torch

from sdpa_graph import reduction_mode
from sdpa_graph.nodes.dtypes import FLOAT
from tests.backends.test_int8_attention import ROUNDING, error
from tests.support import int8_nodes, variants
from tests.support.by_hand import reduced, rounded, transposed
from tests.support.cases import BF16, E4M3, FP16, rig_of
from tests.support.int8_nodes import Int8Case
from tests.support.rig import Rig
from tests.support.runners import GPU, INTERPRETER, MODELLED, NOT_HOPPER, REFERENCE, cases_on, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

KERNELS = (INTERPRETER, MODELLED, *GPU)

CAPPED = Int8Case(heads=(4, 2), s_q=130, s_kv=260, score_mod="softcap", causal=True)
LLAMA = CAPPED.but(b=2, heads=(32, 8), s_q=8192, s_kv=8192, d=128)
MEASURED = [
    CAPPED.but(heads=(2, 2), s_q=200, d=128),
    CAPPED.but(b=2, lengths=((70, 0), (129, 9)), causal=False, sm_count=1),
    CAPPED.but(heads=(2, 2), s_q=70, s_kv=130, d=256, causal=False),
    CAPPED.but(s_q=400, s_kv=400, left=300, sm_count=1),
    CAPPED.but(d=192, d_v=128, dropout=0.25),
    CAPPED.but(score_mod="squares", causal=False),
    CAPPED.but(is_partial=True, has_sink=True),
    CAPPED.but(deterministic=True),
]


def names_of(plan):
    return [stage.name for stage in plan.stages]


@pytest.mark.parametrize("is_portable", [False, True], ids=["hopper", "portable"])
@pytest.mark.parametrize(
    "case", [LLAMA, LLAMA.but(d=64), LLAMA.but(d=256), LLAMA.but(is_partial=True)], ids=str
)
def test_a_softcap_on_centred_keys_takes_no_sweep_and_dq_no_further_pass(case, is_portable):
    plan = rig_of(int8_nodes.add_backward, case).plan_for(portable=is_portable)
    assert "sweep" not in names_of(plan)
    assert plan.stages[-1].name in ("bwd_convert_dq", "bwd_dq")


def test_a_repeatable_sum_keeps_its_sweep_ahead_of_dq():
    names = rig_of(int8_nodes.add_backward, LLAMA.but(deterministic=True)).stage_names
    assert names.index("sweep") < names.index("bwd_dq")


def test_an_output_of_the_sums_leaves_those_of_dq_in_16_bits():
    plan = rig_of(int8_nodes.add_backward_with_row_sums, LLAMA).plan
    (sums,) = {x for stage in plan.stages for x in stage.buffers if x.name == "dq_sums"}
    assert sums.dtype is not FLOAT


@cases_on((KERNELS, MEASURED), slow=MEASURED[2:])
def test_heads_whose_mean_is_large_get_their_sums_and_the_others_zeros(runner, case):
    """Both sides add up the same fp32 terms, but for the odd weight that rounds the other way."""
    data = int8_nodes.with_exact_dp(int8_nodes.drawn(case))
    data["k"] -= data["k"].mean(2, True)
    data["k"][:, 0] += 3 * torch.eye(case.d)[0]
    saved = int8_nodes.forward(case, REFERENCE, data)
    if case.lengths:
        is_dead = torch.arange(case.s_q)[:, None] >= data["seq_len_q"]
        data["dO"] = data["dO"].masked_fill(is_dead, math.nan)
        saved |= {name: saved[name].masked_fill(is_dead, math.nan) for name in ("O", "score_max")}
    want, got = (
        int8_nodes.backward(case, each, data, saved, int8_nodes.add_backward_with_row_sums)
        for each in (REFERENCE, runner)
    )
    group = case.heads[0] // case.heads[1]
    assert want["row_sums"][:, :group].any()
    assert not got["row_sums"][:, group:].any()
    assert error(got["dQ"], want["dQ"]) < ROUNDING / 4
    assert error(got["row_sums"], want["row_sums"]) < ROUNDING  # their terms nearly cancel


# With dStats, the rows of dS do not sum to zero.
OF_QUERIES = Variant(BF16, b=1, heads=(2, 1, 1), s_q=130, s_kv=260, bias="bhi", row_outputs=True)
PADDED = OF_QUERIES.but(dtype=FP16, b=3, s_q=90, s_kv=140, lengths=((90, 0, 33), (7, 50, 140)))
BIASED = [
    OF_QUERIES.but(d=128, causal=True, bottom_right=True, sm_count=1),
    PADDED.but(ragged="packed", layout="bshd", has_totals=True),
    PADDED.but(d=256, bias="hi"),
    PADDED.but(dtype=E4M3, result_dtype=BF16, dropout="random"),
    OF_QUERIES.but(bias="h", mask="document"),
    OF_QUERIES.but(attn_scale=0.0),
]
IN_SLICES = OF_QUERIES.but(s_q=20, s_kv=40, d=512, d_v=300)
LARGE = PADDED.but(heads=(8, 2, 2), s_q=900, s_kv=1300, lengths=((900, 513, 0), (1025, 384, 1300)))


@cases_on((KERNELS, BIASED), (NOT_HOPPER, [IN_SLICES]), (GPU, [LARGE]), slow=BIASED[2:])
def test_the_gradient_of_a_bias_that_is_the_same_for_every_key(runner, case):
    assert "sweep" not in rig_of(variants.add_backward, case).stage_names
    VariantTrial(case, runner).backward()


def test_a_term_that_would_take_another_tile_keeps_its_sweep():
    plan = rig_of(variants.add_backward, OF_QUERIES.but(bias=None, score_mod="gated")).plan
    assert "sweep" in names_of(plan)
    assert any("not the weights" in note for note in plan.notes)


@on(*NOT_HOPPER)
@pytest.mark.parametrize("is_turned", [False, True])
def test_weights_that_are_written_by_hand(runner, is_turned):
    """The sum may run down the columns of a turned tile. It joins a matmul's epilogue."""
    rig, rows, keys = Rig(runner), (1, 2, 70, 32), (1, 2, 150, 32)
    g, dims = rig.graph, {"q": rows, "k": keys, "mean": (1, 2, 1, 32)}
    q, k, mean = (rig.input(name, dim, BF16) for name, dim in dims.items())
    weights = g.sigmoid(g.matmul(q, transposed(g, k)))
    if is_turned:
        sums = transposed(g, reduced(g, transposed(g, weights), reduction_mode.ADD, (1, 2, 1, 70)))
    else:
        sums = reduced(g, weights, reduction_mode.ADD, (1, 2, 70, 1))
    narrow = rounded(g, weights, BF16)
    rig.output("along_keys", g.matmul(narrow, k) + sums * mean, rows)
    rig.output("along_rows", g.matmul(transposed(g, narrow), q), keys)
    rig.output("sums", sums, (1, 2, 70, 1))
    assert "sweep" not in names_of(rig.plan_for("sm_80"))

    generator = torch.Generator().manual_seed(0)
    data = {name: torch.randn(dim, generator=generator).to(BF16) for name, dim in dims.items()}
    found = {name: x.cpu() for name, x in rig.run(data).items()}
    q, k, mean = (x.double() for x in data.values())
    weights = (q @ k.mT).sigmoid()
    torch.testing.assert_close(found["sums"], weights.sum(3, True), rtol=1e-5, atol=0)
    want = weights @ k + weights.sum(3, True) * mean
    assert ((found["along_keys"] - want).abs() <= 2**-8 * (weights @ k.abs())).all()
