"""Inputs of the kinds that have broken other kernels' masks, biases, dropout and packed data."""

import math
from functools import partial

import pytest
import torch

from tests.support import checks
from tests.support.cases import BF16, E4M3, FP16, rig_of
from tests.support.memory import Layout, Sequences
from tests.support.rig import Rig
from tests.support.runners import (
    ALL,
    CPU,
    GPU,
    INTERPRETER,
    NOT_HOPPER,
    PORTABLE,
    REFERENCE,
    cases_on,
    on,
)
from tests.support.variant_trial import VariantTrial, alibi_slopes
from tests.support.variants import Variant, add_backward, add_forward

ONE_HEAD = Variant(BF16, b=1, heads=(1, 1, 1))
LOWEST = torch.finfo(torch.float32).min
# A step of bf16 near 1.
STEP = 2**-7


def square(length, **options):
    return ONE_HEAD.but(s_q=length, s_kv=length, **options)


def both_directions(case, runner, **given):
    trial = VariantTrial(case, runner, **given)
    return trial.forward() | trial.backward()


def rows(*numbers):
    return torch.tensor(numbers, dtype=torch.float64).view(-1, 1)


def first_feature(results, name="O"):
    return results[name][0, 0, :, 0].tolist()


def distances(length):
    return torch.arange(length).view(-1, 1) - torch.arange(length)


# Masked and empty rows.


@cases_on((ALL, [square(8, mask="ij")]), (NOT_HOPPER, [square(8, mask="ij", d=8)]))
def test_only_the_top_left_corner_is_allowed(runner, case):
    corner = (torch.arange(8).view(-1, 1) < 4) & (torch.arange(8) < 4)
    results = both_directions(case, runner, attn_mask=corner)
    assert (results.pop("Stats")[:, :, 4:] == -math.inf).all()
    assert all((x[:, :, 4:] == 0).all() for x in results.values())


@on(*ALL)
def test_a_narrow_band_given_as_a_bias_of_minus_infinity(runner):
    bias = torch.where((distances(600) >= 0) & (distances(600) < 10), 0.0, -math.inf)
    trial = VariantTrial(square(600, bias="ij", bias_dtype=torch.float32), runner, bias=bias, v=1)
    assert (trial.forward()["O"] - 1).abs().max() <= STEP
    trial.backward()


@on(*ALL)
def test_the_lowest_float_is_only_a_number(runner):
    case, bias = square(441, bias="ij", bias_dtype=torch.float32), torch.zeros(441, 441)
    bias[:, :128] = bias[392] = LOWEST
    trial = VariantTrial(case, runner, bias=bias)
    saved = trial.forward()
    mean = trial.problem.v[0, 0].mean(0)
    assert (saved["O"][0, 0, 392] - mean).abs().max() <= STEP * mean.abs().max()
    gradients = trial.run(add_backward, o=saved["O"], stats=saved["Stats"])
    assert all(x.isfinite().all() for x in gradients.values())


@on(*ALL)
@pytest.mark.parametrize("port", ["attn_mask", "bias"])
def test_a_boolean_is_a_mask_and_is_never_added(runner, port):
    def add_nodes(rig, case):
        add_forward(rig, case, **{port: rig.input("mask", (1, 1, 1, 2), torch.bool)})

    trial = VariantTrial(ONE_HEAD.but(s_q=1, s_kv=2), runner, q=0, v=rows(1, 3))
    assert first_feature(trial.run(add_nodes, mask=torch.tensor([True, False]))) == [1]


@on(*ALL)
def test_bottom_right_causal_with_very_low_scores(runner):
    case = Variant(BF16, 1, (14, 2, 2), 88, 448, causal=True, bottom_right=True)
    assert (VariantTrial(case, runner, q=5, k=-5, v=1).forward()["O"] == 1).all()


@on(*ALL)
def test_bottom_right_causal_with_more_queries_than_keys(runner):
    case = ONE_HEAD.but(s_q=5, s_kv=2, causal=True, bottom_right=True)
    results = both_directions(case, runner, q=0, v=rows(1, 3))
    assert first_feature(results) == [0, 0, 0, 1, 2]
    assert first_feature(results, "Stats")[:3] == [-math.inf] * 3


@cases_on((ALL, [square(n, mask="ij") for n in (64, 192)]), (GPU, [square(704, mask="ij")]))
def test_a_mask_that_allows_everything_over_very_low_scores(runner, case):
    generator = torch.Generator().manual_seed(1)
    q, k = torch.randn(2, *case.dim("q"), generator=generator)
    q[..., 0], k[..., 0] = 32, -120 / (32 * case.scale)
    both_directions(case, runner, q=q, k=k, attn_mask=True)


@on(*NOT_HOPPER)
def test_one_wide_key_head_expanded_to_eight_under_a_mask(runner):
    case = Variant(
        BF16, 1, (8, 8, 8), 33, 33, 512, layout="one_head", laid_out=("k", "v"), mask="ij"
    )
    k, v = torch.randn(2, 33, 512, generator=torch.Generator().manual_seed(1))
    trial = VariantTrial(case, runner, k=k, v=v, attn_mask=distances(33) % 3 != 1)
    trial.forward()
    trial.backward()


@cases_on((NOT_HOPPER, [Variant(FP16, 2, (4, 4, 4), 32, 32, d=16)]), (ALL, [square(32)]))
def test_an_fp32_causal_bias_is_the_causal_flag(runner, case):
    bias = torch.where(distances(32) >= 0, 0.0, -math.inf)
    biased = VariantTrial(case.but(bias="ij", bias_dtype=torch.float32), runner, bias=bias)
    flagged = VariantTrial(case.but(causal=True), runner)
    flagged.check(biased.forward())
    flagged.check({name: x for name, x in biased.backward().items() if name != "d_bias"})


# Packed and paged data.


@cases_on((ALL, [Variant(BF16, 2, (2, 2, 2), 128, 128, lengths=((3, 5),) * 2, layout="bshd")]))
@pytest.mark.parametrize("ragged", ["packed", "gaps"])
def test_nothing_after_or_between_packed_sequences_is_read_or_written(runner, case, ragged):
    both_directions(case.but(ragged=ragged), runner)


@on(*ALL)
@pytest.mark.parametrize(
    "strides", [(0, 14, 1, 1), (0, 1, 4, 1)], ids=["heads first", "tokens first"]
)
def test_both_layouts_of_packed_stats(runner, strides):
    case = Variant(BF16, 2, (4, 4, 4), 9, 9, lengths=((5, 9),) * 2, ragged="packed", layout="bshd")
    trial, offsets = VariantTrial(case, runner), torch.tensor([0, 5, 14]) * strides[2]

    def with_packed_stats(add_nodes, name):
        rig = rig_of(add_nodes, case, runner)
        rig.redeclare(name, (56,), strides, rig.input("stats_starts", (3,), torch.int32))
        return rig

    inputs = trial.inputs() | {"stats_starts": offsets}
    flat = with_packed_stats(add_forward, "Stats").run(inputs)["Stats"]
    by_token = flat.as_strided((4, 14), strides[1:3])
    exact = torch.cat([trial.exact["Stats"][0, :, :5, 0], trial.exact["Stats"][1, :, :, 0]], 1)
    checks.assert_stats(by_token, exact)
    trial.check(with_packed_stats(add_backward, "stats").run(inputs | {"stats": flat}))


@on(*GPU)
def test_a_packed_sequence_that_starts_past_two_to_the_31(runner, monkeypatch):
    case = Variant(
        BF16, 2, (2, 2, 2), 70, 70, lengths=((70, 33),) * 2, ragged="gaps", layout="bshd"
    )
    near = Variant.sequences

    def far(case, name):
        own = near(case, name)
        return Sequences(own.lengths, 2**30 + 16, True) if name in ("k", "dQ") else own

    monkeypatch.setattr(Variant, "sequences", far)
    both_directions(case, runner)


@pytest.mark.gpu
def test_a_page_past_two_to_the_31():
    page, rig = 65536, Rig(PORTABLE)
    cache = torch.empty(page + 1, 2, 16, 8, 128, dtype=BF16, device="cuda")
    cache[page, 0], cache[page, 1] = 1.0, 0.75
    k, v = cache.transpose(2, 3).unbind(1)
    one = torch.ones(1, 1, 1, 1, dtype=torch.int32, device="cuda")
    tensors = {
        "q": torch.ones(1, 8, 1, 128, dtype=BF16, device="cuda"),
        "k": k,
        "v": v,
        "table": one * page,
    }
    q, k, v, table = (rig.graph.tensor_like(x, name) for name, x in tensors.items())
    tables = {"paged_attention_k_table": table, "paged_attention_v_table": table}
    o, _ = rig.graph.sdpa(q, k, v, **tables, is_inference=True)
    o.set_output(True).set_name("o").set_data_type(BF16)
    assert (rig.graph(**tensors)["o"] == 0.75).all()


@on(*GPU)
def test_a_bias_of_more_than_two_to_the_31_elements(runner):
    length, rig = 46400, Rig(runner)
    q, k, v = torch.randn(3, 1, 1, length, 64, dtype=BF16, device="cuda")
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "bias": torch.randn(1, 1, length, length, dtype=BF16, device="cuda"),
    }
    ports = {name: rig.graph.tensor_like(x, name) for name, x in tensors.items()}
    o, _ = rig.graph.sdpa(**ports, attn_scale=0.125, is_inference=True)
    o.set_output(True).set_name("o").set_data_type(BF16)
    runner.build(rig.graph)
    got = rig.graph(**tensors)["o"]

    def last_rows(dtype):
        s = q[:, :, -64:].to(dtype) @ k.to(dtype).mT / 8 + tensors["bias"][:, :, -64:]
        return (s.softmax(-1) @ v.to(dtype)).double()

    assert got.isfinite().all()
    checks.assert_within_twice_plain(
        "O", got[:, :, -64:].double(), last_rows(torch.float64), last_rows(BF16)
    )


# Windows, ALiBi and score_mod.


@on(*ALL)
@pytest.mark.parametrize(
    ("options", "row", "mean"),
    [
        ({"causal": True, "left": 2}, 7, 6.5),
        ({"causal": True, "left": 3}, 7, 6),
        ({"left": 3, "right": 0}, 0, 0),
        ({"left": 0, "right": 2}, 4, 5.5),
        ({"left": 2**40, "right": 2**40}, 0, 3.5),
    ],
    ids=str,
)
def test_the_left_bound_counts_the_diagonal(runner, options, row, mean):
    results = VariantTrial(square(8, **options), runner, q=0, v=rows(*range(8))).forward()
    assert first_feature(results)[row] == mean


@on(*ALL)
def test_the_bias_is_added_after_score_mod(runner):
    case = ONE_HEAD.but(s_q=1, s_kv=2, bias="j", score_mod="unit_cap")
    results = both_directions(case, runner, q=0, v=rows(0, 1), bias=torch.tensor([0.0, 4.0]))
    assert first_feature(results) == [pytest.approx(0.982, abs=STEP / 2)]


@on(*ALL)
def test_alibi_slopes_for_six_heads(runner):
    slopes = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
    assert alibi_slopes(6).flatten().tolist() == slopes
    case = Variant(BF16, 1, (6, 6, 6), 1, 2, alibi="built_in")
    stats = VariantTrial(case, runner, q=0).forward()["Stats"].flatten()
    assert (-(stats.exp() - 1).log()).tolist() == pytest.approx(slopes, abs=1e-5)


@cases_on((GPU, [square(1025)]), (CPU, [square(257)]))
def test_adding_the_distance_under_a_causal_mask(runner, case):
    both_directions(case.but(causal=True, score_mod="distance"), runner)


@on(*ALL)
def test_a_table_that_only_the_visible_distances_fit(runner):
    """The rig's memory around the table and its gradient is poisoned."""
    case = square(256, causal=True, left=48, score_mod="relative")

    def unguarded(g, s):
        return s + table[0, g.gen_index(s, 2) - g.gen_index(s, 3)]

    trial = VariantTrial(case, runner)
    for add_nodes in (add_forward, add_backward):
        rig = Rig(runner)
        table = rig.input("table", case.parameter_dims["table"])
        add_nodes(rig, case, score_mod=unguarded)
        trial.check(rig.run(trial.inputs()))


@on(*NOT_HOPPER)
def test_a_score_mod_that_ignores_the_scores(runner):
    trial, uniform = VariantTrial(square(16), runner), VariantTrial(square(16), runner, q=0)
    saved = uniform.check(trial.run(partial(add_forward, score_mod=lambda g, s: 0)))
    backward = partial(add_backward, score_mod=lambda g, s: 0)
    gradients = trial.run(backward, o=saved["O"], stats=saved["Stats"])
    assert (gradients.pop("dQ") == 0).all()
    assert (gradients.pop("dK") == 0).all()
    uniform.check(gradients)


@on(*ALL)
def test_two_score_mods_each_get_their_own_kernel(runner):
    case = square(40)
    for factor in (2.0, -1.0, 2.0):
        changed = partial(add_forward, score_mod=lambda g, s, factor=factor: s * factor)
        scaled = VariantTrial(case.but(attn_scale=factor * case.scale), runner)
        scaled.check(VariantTrial(case, runner).run(changed))


# Dropout.


@on(*ALL)
def test_values_that_reveal_the_mask_agree_with_its_dump(runner):
    trial = VariantTrial(
        square(65, d=128, causal=True, dropout="random"), runner, v=torch.eye(65, 128)
    )
    results = trial.forward()
    assert torch.equal(results["O"][..., :65] > 0, (results["rng_dump"] > 0) & trial.problem.keep)
    trial.backward()


@cases_on(
    (GPU, [Variant(BF16, 1, (257,) * 3, 4096, 4096)]),
    ([REFERENCE], [Variant(BF16, 1, (257,) * 3, 8, 64)]),
)
def test_heads_with_the_same_data_have_masks_of_their_own(runner, case):
    rig, generator = Rig(runner), torch.Generator().manual_seed(0)
    qkv = [rig.input(name, case.dim(name), BF16, Layout(expanded_axes=(1,))) for name in "qkv"]
    dropout = (0.5, *(rig.input(name, dtype=torch.int64) for name in ("seed", "offset")))
    rig.output(
        "O", rig.graph.sdpa(*qkv, dropout=dropout, is_inference=True)[0], case.dim("o"), BF16
    )
    data = {name: torch.randn(case.dim(name)[2:], generator=generator) / 4 for name in "qkv"}
    o = rig.run(data | {"seed": 1, "offset": 0})["O"]
    assert len(o[0, :, :8].flatten(1).unique(dim=0)) == 257


@on(*GPU)
def test_a_cuda_graph_replays_dropout_with_a_new_offset(runner):
    case = square(128, dropout="random")
    trials = [VariantTrial(case, runner, offset=offset) for offset in (0, 1)]
    rigs = [rig_of(add_nodes, case, runner) for add_nodes in (add_forward, add_backward)]
    captured = torch.cuda.CUDAGraph()
    for rig in rigs:
        rig.load(trials[0].inputs())
    with torch.cuda.graph(captured):
        for rig in rigs:
            rig.launch()
    masks = []
    for trial in trials:
        for rig in rigs:
            rig.load(trial.inputs())
        captured.replay()
        masks += [trial.check(rig.results())["rng_dump"] for rig in rigs]
    assert [torch.equal(masks[0], mask) for mask in masks] == [True, True, False, False]


# Split keys.


@on(*ALL)
def test_parts_that_are_all_empty(runner):
    case = Variant(BF16, 2, (1, 1, 1), 2, 300, lengths=((2, 2), (0, 1)), splits=2)
    results = VariantTrial(case, runner).forward()
    assert (results["O"][0] == 0).all()
    assert (results["Stats"][0] == -math.inf).all()


@on(*ALL)
def test_parts_count_by_their_weight(runner):
    case = ONE_HEAD.but(s_q=2, s_kv=3136, split_size=3072)
    results = VariantTrial(case, runner, q=0, v=rows(*[0] * 3072, *[1] * 64)).forward()
    assert first_feature(results) == [pytest.approx(64 / 3136, rel=STEP)] * 2


@on(INTERPRETER, *GPU)
def test_the_number_of_parts_changes_nothing(runner):
    case = ONE_HEAD.but(s_q=3, s_kv=900, sink=True, alibi="built_in", left=700, bottom_right=True)
    whole, *others = (
        VariantTrial(
            case.but(splits=splits, result_dtype=torch.float32), runner, q=0, v=1
        ).forward()
        for splits in (1, 2, 7)
    )
    for results in others:
        checks.assert_stats(results["Stats"], whole["Stats"])
        assert (results["O"] - whole["O"]).abs().max() < STEP / 8


# FP8.


@on(*NOT_HOPPER)
def test_equal_weights_over_an_fp8_cache_sum_to_one(runner):
    case = ONE_HEAD.but(s_q=1, s_kv=200, cache_dtype=E4M3)
    trial = VariantTrial(case, runner, q=0, v=1)
    assert (trial.forward()["O"] / trial.problem.v[0, 0, 0] - 1).abs().max() <= STEP


@cases_on(
    ([PORTABLE], [Variant(E4M3, 1, (32, 2, 2), 512, 512, 256)]),
    (CPU, [Variant(E4M3, 1, (32, 2, 2), 2, 40, 256)]),
)
def test_large_groups_of_wide_fp8_heads(runner, case):
    both_directions(case, runner)
