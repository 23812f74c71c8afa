"""`stats_residual` completes Stats, so that backward's weights sum to 1 beside any peak."""

import pytest
import torch

from tests.support import variants
from tests.support.cases import BF16, FP16, rig_of
from tests.support.runners import CPU, GPU, MODELLED, cases_on
from tests.support.variant_trial import ORACLE_NAMES, VariantTrial
from tests.support.variants import Variant

PLAIN = Variant(BF16, b=1, heads=(2, 1, 1), s_q=130, s_kv=260, d=64)
BIASED = PLAIN.but(bias="hij", bias_dtype=torch.float32)
OPTIONS = [BIASED.but(dtype=FP16, causal=True, splits=2), BIASED.but(deterministic=True)]
LARGE = [
    BIASED.but(d=256),
    BIASED.but(d=128, splits=3),
    BIASED.but(d=128, s_q=1000, s_kv=1500, causal=True, deterministic=True),
]


def add_forward(rig, case):
    dim = case.dim("stats")
    residual = rig.output("stats_residual", rig.graph.tensor(dim), dim)
    variants.add_forward(rig, case, stats_residual=residual)


def add_backward(rig, case):
    variants.add_backward(rig, case, stats_residual=rig.input("stats_residual", case.dim("stats")))


@cases_on(((*CPU, MODELLED), [BIASED]), ((MODELLED,), OPTIONS), (GPU, [BIASED, *OPTIONS, *LARGE]))
def test_a_row_of_huge_scores_has_the_gradients_of_even_weights(runner, case):
    """This bias leaves nothing of a score, even in float64. The second head has none of it."""
    bias = torch.zeros(case.dim("scores"), dtype=torch.float64, device=runner.device)
    bias[:, 0, 3::5] = -(2.0**100)
    trial = VariantTrial(case, runner, bias=bias)
    forward = trial.run(add_forward)
    keys = trial.problem.keep.sum(-1, keepdim=True).double()
    lost = torch.where(bias[..., :1] < 0, keys.log(), 0.0)
    torch.testing.assert_close(forward["stats_residual"], lost, atol=1e-5, rtol=0)

    saved = {"o": forward["O"], "stats": forward["Stats"]}
    gradients = trial.run(add_backward, **saved, stats_residual=forward["stats_residual"])
    for name, gradient in gradients.items():
        exact = trial.exact[ORACLE_NAMES.get(name, name)]
        assert (gradient - exact).norm() / exact.norm() < torch.finfo(case.dtype).eps, name


@pytest.mark.parametrize("case", [PLAIN, PLAIN.but(sink=True, lengths=((9,), (9,)))], ids=str)
def test_the_hopper_forward_still_keeps_its_peaks(case):
    (stage,) = (x for x in rig_of(add_forward, case).plan.stages if x.skeleton.family == "hopper")
    assert stage.spec.lazy_exponentials is not None
