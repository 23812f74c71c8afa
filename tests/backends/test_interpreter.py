"""What the interpreter back end changes in Triton's interpreter."""

import traceback

import pytest
import torch
import triton
import triton.language as tl

from sdpa_graph.backends.triton import interpreter_patches
from sdpa_graph.backends.triton.interpreter_patches import interpreted, run_grid
from tests.support import variants
from tests.support.cases import BF16, E4M3
from tests.support.runners import INTERPRETER, MODELLED, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

SMALL = Variant(BF16, b=1, heads=(1, 1, 1), s_q=70, s_kv=70)


@on(INTERPRETER, MODELLED)
@pytest.mark.parametrize(
    ("add_nodes", "case"),
    [
        (variants.add_forward, SMALL.but(dtype=E4M3, causal=True, dropout="random")),
        (variants.add_backward, SMALL.but(score_mod="softcap", lengths=((50,), (66,)))),
    ],
    ids=["forward", "backward"],
)
def test_the_shortcuts_change_no_bit(runner, add_nodes, case, monkeypatch):
    trial = VariantTrial(case, runner)
    quick = trial.run(add_nodes)
    monkeypatch.setattr(interpreter_patches, "SHORTCUTS", ())
    torch.testing.assert_close(quick, trial.run(add_nodes), rtol=0, atol=0)


@triton.jit
def _add_ranges(LENGTH: tl.constexpr):  # noqa: N803
    short = tl.arange(0, 4)
    return short + tl.arange(0, LENGTH)


def test_a_fault_in_a_kernel_is_found_each_time_and_its_line_is_shown():
    with interpreted():
        run_grid(_add_ranges, 1, 4)
        for _ in range(2):
            with pytest.raises(ValueError, match="incompatible dimensions") as raised:
                run_grid(_add_ranges, 1, 8)
    (frame,) = (x for x in traceback.extract_tb(raised.tb) if x.name == "_add_ranges")
    assert frame.line == "return short + tl.arange(0, LENGTH)"
