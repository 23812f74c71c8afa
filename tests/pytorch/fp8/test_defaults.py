"""What a module does whose `scaling` is left out, as in programs and checkpoints of 0.1.0."""

from pathlib import Path

import pytest
import torch

from sdpa_graph import Fp8Attention
from tests.pytorch.fp8.support import assert_same, batch_of, module_of, repeatable, state_of, step


@pytest.mark.parametrize(
    ("arguments", "recipe"),
    [
        ({}, {"scaling": "block"}),
        ({"fp8_format": "e4m3"}, {"scaling": "block"}),
        ({"fp8_format": "hybrid"}, {"scaling": "current"}),
        ({"fp8_backward": False}, {"scaling": "current", "fp8_backward": False}),
    ],
)
def test_the_other_arguments_choose_the_scaling(arguments, recipe):
    assert repr(Fp8Attention(**arguments)) == repr(Fp8Attention(**recipe))


def test_a_state_of_the_first_release_loads_strictly_and_changes_no_result():
    """That release saved it after two steps of `Fp8Attention()`."""
    stored = dict(torch.load(Path(__file__).with_name("state_of_0.1.0.pt")))
    module, batch = Fp8Attention(), batch_of("cpu")
    fresh = step(repeatable(module), batch)
    module.load_state_dict(stored, strict=True)
    assert_same(step(repeatable(module), batch), fresh)
    assert_same(state_of(module), stored)
    module_of("current").load_state_dict(module.state_dict(), strict=True)
    module.reset_parameters()
    assert_same(state_of(module), state_of(Fp8Attention()))


def test_block_scaling_runs_wherever_its_buffers_are():
    module, batch = Fp8Attention(device="meta"), batch_of("cpu")
    assert module.scale.is_meta
    assert_same(step(module, batch), step(Fp8Attention(), batch))
