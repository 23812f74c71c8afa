"""Plans: their stages, their workspace, and what `explain` says about them."""

import math

import pytest
import torch

from sdpa_graph import reduction_mode
from sdpa_graph.explain import explain
from sdpa_graph.nodes.targets import TARGETS
from tests.support import kinds
from tests.support.by_hand import ByHand, add_backward_by_hand, add_forward_by_hand
from tests.support.cases import add_backward, add_forward, result, rig_of
from tests.support.kinds import CAUSAL_GQA, FP8_PLAIN, PLAIN
from tests.support.rig import Rig
from tests.support.runners import GPU, INTERPRETER, on
from tests.support.trial import Trial

BACKWARD = ["clear", "bwd_dot_do_o", "bwd_dq_dk_dv", "bwd_convert_dq"]
TWO_PASSES = ["clear", "reduce", "bwd_dq", "bwd_dot_do_o", "bwd_dk_dv"]
FP8_HOPPER_BACKWARD = ["clear", "bwd_dot_do_o", "bwd_transpose_k", "bwd_dq_dk_dv", "bwd_convert_dq"]


def names(plan):
    return [stage.name for stage in plan.stages]


def explanation(rig):
    return " ".join(explain(rig.plan).split())


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize(
    ("case", "add_nodes", "hopper", "portable"),
    [
        (PLAIN, add_forward, ["fwd"], ["fwd"]),
        (PLAIN, add_backward, BACKWARD, TWO_PASSES),
        (FP8_PLAIN, add_forward, ["clear", "fwd"], ["clear", "fwd"]),
        (FP8_PLAIN, add_backward, FP8_HOPPER_BACKWARD, BACKWARD),
    ],
    ids=["sdpa", "sdpa_backward", "sdpa_fp8", "sdpa_fp8_backward"],
)
def test_the_stages_of_each_node(case, add_nodes, hopper, portable, d):
    rig = rig_of(add_nodes, case.but(d=d))
    assert (rig.plan.family, rig.stage_names) == ("hopper", hopper)
    assert names(rig.plan_for(portable=True)) == portable


def test_other_targets_take_a_backward_region_in_one_pass():
    assert names(rig_of(add_backward, PLAIN).plan_for("sm_80")) == BACKWARD


@pytest.mark.parametrize("target", sorted(TARGETS.keys() - {"sm_90"}))
def test_other_targets_take_the_portable_kernels(target):
    plan = rig_of(add_backward, PLAIN).plan_for(target)
    assert (plan.family, names(plan)) == ("portable", BACKWARD)


@pytest.mark.parametrize("case", [CAUSAL_GQA, kinds.FP8_CAUSAL_GQA.but(sm_count=None)], ids=str)
def test_head_groups_are_summed_in_the_kernel_only_if_that_fills_the_gpu(case):
    few, many = (rig_of(add_backward, case.but(s_kv=s_kv)) for s_kv in (32 * 128, 33 * 128))
    assert "bwd_reduce_dkv" in few.stage_names
    assert "128 programs for 132 processors" in explanation(few)
    assert "bwd_reduce_dkv" not in many.stage_names


@pytest.mark.parametrize("portable", [False, True], ids=["hopper", "portable"])
@pytest.mark.parametrize(
    "add_nodes", [add_forward, add_backward, add_forward_by_hand, add_backward_by_hand]
)
@pytest.mark.parametrize(
    "case", [CAUSAL_GQA, kinds.PADDED, FP8_PLAIN, kinds.FP8_CAUSAL_PADDED_MQA], ids=str
)
def test_no_buffer_holds_the_scores_and_workspace_is_linear(case, add_nodes, portable):
    workspaces = []
    for length in (2**14, 2**15, 2**16):
        plan = rig_of(add_nodes, case.but(s_q=length, s_kv=length)).plan_for(portable=portable)
        sizes = [math.prod(buffer.shape) for stage in plan.stages for buffer in stage.buffers]
        assert max(sizes) <= case.b * case.heads[0] * length * case.d < length**2
        workspaces.append(plan.workspace_bytes)
    first, second, third = workspaces
    assert third - second == 2 * (second - first)


@on(INTERPRETER, *GPU)
def test_causal_kernels_never_touch_tiles_above_the_diagonal(runner):
    """A tile that was computed and then masked would multiply its NaNs by zero."""
    trial = Trial(CAUSAL_GQA.but(s_q=20, s_kv=300), runner)
    spoilt = {name: trial.data[name].clone() for name in "kv"}
    for x in spoilt.values():
        x[:, :, 256:] = torch.nan
    trial.check(trial.run(add_forward, **spoilt))
    trial.check(trial.run(add_backward, **spoilt))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (PLAIN.but(d=320), "its head size is 320, which is over 256"),
        (FP8_PLAIN.but(d=96), "its FP8 head size is 96, not a multiple of 64"),
        (PLAIN.but(layout="odd"), "tensor 'q' are not 16 bytes apart"),
        (PLAIN.but(layout="bhds"), "the rows of tensor 'q' are not contiguous"),
    ],
    ids=lambda value: str(value) if not isinstance(value, str) else "",
)
@pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
def test_explain_says_why_the_hopper_kernel_was_not_used(add_nodes, case, reason):
    rig = rig_of(add_nodes, case)
    assert rig.plan.family == "portable"
    assert reason in explanation(rig)


def test_explain_lists_each_stage_with_its_family_and_nodes():
    rig = rig_of(add_backward, FP8_PLAIN)
    text = explanation(rig)
    assert text.startswith("hopper plan for sm_90: 5 stages")
    assert "4. bwd_dq_dk_dv: hopper kernel" in text
    assert "5. bwd_convert_dq: portable kernel" in text
    assert "nodes: attention_backward" in text


def test_explain_says_why_a_lone_matmul_is_outside_every_region():
    rig = Rig()
    left, right = (rig.input(name, (1, 32, 32), torch.float16) for name in "ab")
    rig.output("c", rig.graph.matmul(left, right, name="projection"), (1, 32, 32))
    assert rig.stage_names == ["matmul"]
    assert "'projection' is outside every region: no later matmul" in explanation(rig)


def test_explain_says_that_a_head_is_too_wide_for_a_region():
    rig = rig_of(add_forward_by_hand, PLAIN.but(d=640))
    assert "fwd" not in rig.stage_names
    assert "'mix' is outside every region: it has 640 features" in explanation(rig)


def test_explain_says_why_a_reduction_of_the_scores_is_outside_the_region():
    def add_nodes(rig, case):
        a = ByHand(rig, case)
        s = a.scores()
        e, total, _ = a.exponentials(s)
        result(rig, case, "O", a.times_v(e / total))
        rig.output("lowest", a.along_keys(s, reduction_mode.MIN, "floor"), case.dim("stats"))

    rig = rig_of(add_nodes, PLAIN)
    assert "fwd" in rig.stage_names
    assert "'floor' is outside every region: it is neither" in explanation(rig)
