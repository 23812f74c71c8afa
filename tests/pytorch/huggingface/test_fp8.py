"""`register_transformers(fp8=True)`."""

import math

import pytest
import torch

import sdpa_graph
from tests.pytorch.fp8.support import error, limit
from tests.pytorch.huggingface.models import batch, eagerly, generated, tiny, trained
from tests.pytorch.support import DEVICES

LAYERS = 2  # whose errors add in squares


@pytest.fixture(autouse=True)
def _in_fp8(_registered):
    sdpa_graph.register_transformers(fp8=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "padding"), [("llama", None), ("gpt_oss", "right")])
def test_a_model_trains_as_it_does_in_eager_attention(calls, device, name, padding):
    model, inputs = tiny(name).to(device).train(), batch(padding, device=device)
    names = list(model.state_dict())
    logits, gradients = eagerly(trained, model, inputs)
    with torch.autocast(device, torch.bfloat16):
        own_logits, own_gradients = trained(model, inputs)
    assert not calls
    assert list(model.state_dict()) == names
    assert error(own_logits, logits) < LAYERS**0.5 * limit("block", "o")
    flat = (torch.cat([x.flatten() for x in each.values()]) for each in (own_gradients, gradients))
    # A gradient is taken at activations that have forward's error, and then adds its own.
    assert error(*flat) < LAYERS**0.5 * math.hypot(limit("block", "o"), limit("block", "d_q"))


def test_the_prompt_is_quantised_and_decoding_is_not(calls):
    generated(tiny("llama").bfloat16(), batch(), new_tokens=3)
    assert [call["query"].shape[2] for call in calls] == [1] * 4


def test_a_model_compiles_to_one_graph():
    model = tiny("llama").bfloat16()
    want = trained(model, batch())
    torch.compiler.reset()
    model.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(trained(model, batch()), want)


def test_what_is_refused():
    with pytest.raises(TypeError, match="outside autocast Fp8Attention takes only"):
        tiny("llama")(**batch())
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        sdpa_graph.register_transformers(fp8="block")
