"""The compiler finds attention in primitives, so a graph written by hand loses nothing."""

from functools import partial

import pytest

from tests.support import kinds
from tests.support.by_hand import SOFTMAXES, add_backward_by_hand, add_forward_by_hand
from tests.support.cases import BF16, Case, add_backward, add_forward, rig_of
from tests.support.plans import settings_of
from tests.support.runners import CPU, HOPPER, cases_on
from tests.support.trial import Trial

CASES = [
    kinds.PLAIN,
    kinds.CAUSAL_GQA,
    kinds.CAUSAL_GQA.but(sm_count=1),
    kinds.CAUSAL_PADDED_MQA,
    kinds.FP8_PLAIN,
    kinds.FP8_CAUSAL_GQA,
    kinds.FP8_CAUSAL_GQA.but(sm_count=None),
    kinds.FP8_CAUSAL_PADDED_MQA,
]
SMALL_CASES = [
    case.but(s_q=70, s_kv=150) if case.lengths else case.but(b=1, s_q=40) for case in CASES
]

directions = pytest.mark.parametrize(
    ("by_hand", "composite"),
    [(add_forward_by_hand, add_forward), (add_backward_by_hand, add_backward)],
    ids=["forward", "backward"],
)
spellings = pytest.mark.parametrize("softmax", SOFTMAXES, ids=lambda softmax: softmax.__name__)


def outline(plan):
    """The graph's own order decides that of two passes, and how many numbers a row needs.

    Only an attention node has lengths to check, in a stage that stands in for `clear`.
    """

    def shared_settings(stage):
        own = "feeds.row_vectors", "checks"
        return {name: x for name, x in settings_of(stage).items() if not name.startswith(own)}

    return [
        (stage.name, stage.skeleton, stage.programs, shared_settings(stage))
        for stage in sorted(plan.stages, key=lambda stage: stage.name)
        if stage.name not in ("check", "clear")
    ]


@directions
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("family", ["hopper", "portable"])
def test_it_gets_the_stages_of_the_composite_node(family, case, by_hand, composite):
    ours, theirs = (
        rig_of(add_nodes, case).plan_for(portable=family == "portable")
        for add_nodes in (by_hand, composite)
    )
    assert ours.family == family
    assert outline(ours) == outline(theirs)


@directions
@cases_on((CPU, SMALL_CASES), ([HOPPER], [kinds.FP8_CAUSAL_GQA]))
def test_it_gives_the_right_numbers(runner, case, by_hand, composite):
    trial = Trial(case, runner)
    trial.check(trial.run(by_hand))


@spellings
def test_every_spelling_of_softmax_is_one_hopper_kernel(softmax):
    rig = rig_of(partial(add_forward_by_hand, softmax=softmax), kinds.CAUSAL_GQA)
    assert (rig.stage_names, rig.plan.family, rig.plan.workspace_bytes) == (["fwd"], "hopper", 0)


@spellings
@cases_on((CPU, [Case(BF16, b=1, heads=(2, 1, 1), s_q=150, causal=True)]))
def test_every_spelling_of_softmax_gives_the_right_numbers(runner, case, softmax):
    trial = Trial(case, runner)
    trial.check(trial.run(partial(add_forward_by_hand, softmax=softmax)))
