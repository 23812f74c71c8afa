"""The expansion is what runs: no kernel knows attention by itself."""

import math

import pytest

from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.primitives import Input, Matmul
from sdpa_graph.passes.expand.scores import Scores
from sdpa_graph.passes.pipeline import lower
from tests.support import checks
from tests.support.cases import add_backward, add_forward, rig_of
from tests.support.kinds import FP8_CAUSAL_GQA, PLAIN
from tests.support.runners import CPU, HOPPER, on
from tests.support.trial import Trial


def program_of(add_nodes, case):
    return lower(compilation_of(rig_of(add_nodes, case).graph).declared)


@pytest.mark.parametrize(("add_nodes", "count"), [(add_forward, 2), (add_backward, 5)])
@pytest.mark.parametrize("case", [PLAIN, FP8_CAUSAL_GQA], ids=str)
def test_the_matmuls_take_operands_of_the_input_type(case, add_nodes, count):
    matmuls = [value for value in program_of(add_nodes, case).values if isinstance(value, Matmul)]
    assert len(matmuls) == count
    types = {operand.dtype.torch_name for matmul in matmuls for operand in matmul.operands}
    assert types == {str(case.dtype).removeprefix("torch.")}


@pytest.mark.parametrize(("add_nodes", "count"), [(add_forward, 6), (add_backward, 12)])
def test_every_fp8_scale_is_read(add_nodes, count):
    values = program_of(add_nodes, FP8_CAUSAL_GQA).values
    assert sum(isinstance(v, Input) and math.prod(v.shape) == 1 for v in values) == count


@on(*CPU, HOPPER)
def test_an_edit_to_the_expansion_changes_the_result(runner, monkeypatch):
    case = PLAIN.but(s_q=30, s_kv=40)
    plain = Scores.plain.func
    monkeypatch.setattr(Scores, "plain", property(lambda self: plain(self) * -1.0))
    original, negated = Trial(case, runner), Trial(case.but(attn_scale=-case.scale), runner)

    edited = negated.check(original.run(add_forward))
    assert checks.largest_error(edited["O"], original.exact["O"]) > 0.5

    # The edit leaves out the chain rule, so only dV follows it without a change of sign.
    gradients = original.run(add_backward, o=edited["O"], stats=edited["Stats"])
    negated.check({"dQ": -gradients["dQ"], "dK": -gradients["dK"], "dV": gradients["dV"]})
