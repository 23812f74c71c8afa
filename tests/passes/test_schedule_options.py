"""The plans that attention's options get: their stages, their workspace and the tiles they skip."""

import math

import pytest
import torch

from sdpa_graph.explain import explain
from sdpa_graph.nodes.elements import Store, Update
from sdpa_graph.nodes.specs.spec import flatten
from sdpa_graph.nodes.values import walk
from tests.support.by_hand import add_squashed_weights
from tests.support.cases import BF16, E4M3, Case, rig_of
from tests.support.runners import FASTEST, GPU, INTERPRETER, MODELLED, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_backward, add_forward, variant_arguments

PREFILL = Variant(BF16, heads=(4, 4, 4), s_q=8192, s_kv=8192, d=128)
DECODE = Variant(BF16, b=1, heads=(32, 8, 8), s_q=1, s_kv=32768, d=128)

either_direction = pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
families = pytest.mark.parametrize("portable", [False, True], ids=["hopper", "portable"])


def names(add_nodes, case):
    return rig_of(add_nodes, case).stage_names


def explanation(case, add_nodes=add_forward):
    return " ".join(explain(rig_of(add_nodes, case).plan).split())


@pytest.mark.parametrize(
    ("options", "stages"),
    [
        ({"causal": True, "left": 256, "bottom_right": True}, []),
        ({"mask": "prefix"}, []),
        ({"mask": "blocks"}, ["list_tiles"]),
        ({"mask": "document"}, ["classify_tiles", "list_tiles"]),
        ({"mask": "ends"}, ["classify_tiles", "list_tiles"]),
    ],
    ids=str,
)
def test_only_a_mask_that_cannot_be_solved_gets_a_block_map(options, stages):
    for add_nodes, prefix in ((add_forward, "fwd_"), (add_backward, "bwd_")):
        found = [name for name in names(add_nodes, PREFILL.but(**options)) if "tiles" in name]
        assert found == [prefix + stage for stage in stages]


@on(INTERPRETER, MODELLED, *GPU)
@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({"left": 100, "right": 0, "bottom_right": True}, {}),
        ({"mask": "blocks"}, {"block_mask": 0b1100}),
        ({"mask": "j"}, {"attn_mask": torch.arange(500) > 300}),
        ({"mask": "document"}, {"query_ids": 1, "key_ids": torch.arange(500) // 270}),
    ],
    ids=["window", "blocks", "tensor", "document"],
)
def test_an_empty_tile_is_never_touched(runner, options, given):
    """A tile that was computed and then masked would multiply its NaNs by zero."""
    trial = VariantTrial(Variant(BF16, 1, (1, 1, 1), 70, 500, **options), runner, **given)
    spoilt = {name: trial.values[name].clone() for name in "kv"}
    for x in spoilt.values():
        x[:, :, :256] = torch.nan
    trial.check(trial.run(add_forward, **spoilt))
    trial.check(trial.run(add_backward, **spoilt))


@either_direction
def test_a_full_tile_reads_no_mask(add_nodes):
    plan = rig_of(add_nodes, PREFILL.but(mask="ij")).plan
    (kernel,) = (stage for stage in plan.stages if stage.flop)

    def reads_the_mask(roots):
        return any(getattr(x, "buffer", None) is mask for x in walk(flatten(roots)))

    (mask,) = (buffer for buffer in kernel.buffers if buffer.name == "attn_mask")
    hooks = [hook for hook in kernel.hooks.values() if hook.interior is not None]
    assert any(reads_the_mask(hook.results) for hook in hooks)
    assert not any(reads_the_mask(hook.interior) for hook in hooks)


@families
@either_direction
@pytest.mark.parametrize(
    "options",
    [
        {"deterministic": True, "bias": "ij", "sink": True, "dropout": "random"},
        {"deterministic": True, "bias": "hij", "score_mod": "relative", "dtype": E4M3},
        {"bias": "bhij", "score_mod": "gated", "causal": True},
        {"bias": "bj", "pages": (16, 16), "dropout": "given"},
        {"bias": "hi", "alibi": "h", "mask": "prefix"},
    ],
    ids=str,
)
def test_workspace_is_linear_in_the_length(options, add_nodes, portable):
    cases = (PREFILL.but(s_q=n, s_kv=n, **options) for n in (2**13, 2**14, 2**15))
    plans = (rig_of(add_nodes, case).plan_for(portable=portable) for case in cases)
    first, second, third = (plan.workspace_bytes for plan in plans)
    assert third - second == 2 * (second - first)


@either_direction
def test_a_block_map_holds_a_few_bytes_for_each_tile(add_nodes):
    masked, plain = (rig_of(add_nodes, PREFILL.but(mask=m)).plan for m in ("document", None))
    tiles = PREFILL.b * (PREFILL.s_q // 64) * (PREFILL.s_kv // 128)
    assert masked.workspace_bytes - plain.workspace_bytes < 12 * tiles


@families
def test_a_bound_on_the_total_length_sizes_the_workspace(portable):
    lengths = (8192, *[64] * 31)
    case = PREFILL.but(b=32, dtype=E4M3, lengths=(lengths, lengths), ragged="packed", layout="bshd")
    loose, tight = (
        rig_of(add_backward, case.but(has_totals=known)).plan_for(portable=portable).workspace_bytes
        for known in (False, True)
    )
    assert tight < loose / 15


@families
@pytest.mark.parametrize("options", [{}, {"dtype": E4M3}, {"row_outputs": True}], ids=str)
def test_a_sink_s_gradient_takes_no_workspace_by_the_longest_length(options, portable):
    lengths = (8192, *[64] * 31)
    case = PREFILL.but(b=32, lengths=(lengths, lengths), ragged="packed", layout="bshd", **options)
    plain, with_sink = (
        rig_of(add_backward, case.but(has_totals=True, sink=sink)).plan_for(portable=portable)
        for sink in (False, True)
    )
    one_row_a_sequence = 4 * case.b * case.heads[0] * case.d
    assert with_sink.workspace_bytes - plain.workspace_bytes < 2 * one_row_a_sequence


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        (DECODE, 16),
        (DECODE.but(b=4), 4),
        (DECODE.but(s_kv=1100), 8),
        (DECODE.but(b=13), None),  # nearly one wave
        (DECODE.but(b=22), 3),  # four whole waves, and not one and a third
        (DECODE.but(b=64), None),
        (DECODE.but(s_kv=250), None),
        (DECODE.but(s_q=64, s_kv=2048), 4),
        (DECODE.but(s_q=128), 4),
        (PREFILL, None),
        (DECODE.but(splits=1), None),
        (DECODE.but(b=64, splits=5), 5),
        (DECODE.but(split_size=10000), 4),
        (DECODE.but(split_size=2**20), 1),
    ],
    ids=str,
)
def test_keys_are_split_as_asked_or_else_to_fill_the_gpu(case, parts):
    stages = [name for name in names(add_forward, case) if name != "clear"]
    assert stages == (["fwd_splitkv", "fwd_splitkv_combine"] if parts else ["fwd"])
    assert (f"the keys in {parts} part" in explanation(case)) == bool(parts)


@families
def test_a_head_group_shares_a_tile_when_decoding(portable):
    plan = rig_of(add_forward, DECODE.but(s_q=4, splits=1)).plan_for(portable=portable)
    assert plan.stages[-1].programs == 8
    assert "the queries of 4 heads in each tile" in explain(plan)


@either_direction
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache_dtype": E4M3}, "an operand is converted as it is read"),
        ({"dtype": torch.float32}, "its operands are FLOAT"),
    ],
    ids=str,
)
def test_explain_says_why_an_option_takes_the_portable_kernel(options, reason, add_nodes):
    assert f"takes the portable kernel: {reason}" in explanation(PREFILL.but(**options), add_nodes)


@pytest.mark.parametrize("case", [PREFILL.but(deterministic=True), PREFILL.but(d=256)], ids=str)
def test_dq_has_a_pass_of_its_own_if_deterministic_or_wide(case):
    text = explanation(case, add_backward)
    assert "bwd_dq: hopper kernel" in text
    assert "bwd_dk_dv: hopper kernel" in text


@families
def test_a_deterministic_plan_adds_no_floats_atomically(portable):
    case = PREFILL.but(
        deterministic=True, bias="hj", sink=True, score_mod="relative", heads=(4, 2, 1)
    )
    stages = rig_of(add_backward, case).plan_for(portable=portable).stages
    writes = [x for stage in stages for x in stage.accesses if isinstance(x, Store)]
    added = {x.buffer.dtype.name for x in writes if x.update is Update.ADD}
    assert "INT64" in added
    assert added <= {"INT64", "INT32"}  # the second counts tiles


def test_a_function_of_the_normalised_weights_takes_two_passes_and_keeps_no_scores():
    plan = rig_of(add_squashed_weights, Case(BF16, s_q=4096, s_kv=4096)).plan
    assert max(math.prod(buffer.shape) for buffer in plan.buffers) < 4096**2


def add_low_rank_bias(rig, case):
    q = variant_arguments(rig, case, "q", ())["q"]
    add_forward(rig, case, bias=q @ rig.input("basis", (case.d, case.s_kv), case.dtype))


def test_a_bias_that_is_a_product_is_never_stored_and_needs_no_atomics():
    plan = rig_of(add_low_rank_bias, PREFILL).plan
    assert [stage.name for stage in plan.stages if stage.flop] == ["sweep", "fwd", "sweep"]
    assert plan.workspace_bytes < PREFILL.s_q * PREFILL.s_kv


@on(INTERPRETER, FASTEST)
def test_a_bias_that_is_a_product(runner):
    case, basis = Variant(BF16, bias="bhij", bias_dtype=torch.float32), torch.eye(64, 150)
    bias = VariantTrial(case, runner).values["q"] @ basis.double().to(runner.device)
    trial = VariantTrial(case, runner, bias=bias)
    trial.check(trial.run(add_low_rank_bias, basis=basis))


def test_dbias_alone_needs_no_room_for_the_scores():
    rig = rig_of(add_backward, PREFILL.but(bias="ij"))
    for name in ("dQ", "dK", "dV"):
        rig.tensor(name).set_output(False)
    assert rig.stage_names == ["reduce", "sweep"]
