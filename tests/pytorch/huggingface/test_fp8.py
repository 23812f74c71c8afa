"""`register_transformers(fp8=True)`."""

import math

import pytest
import torch

import sdpa_graph
from tests.pytorch.fp8.support import assert_same, error, limit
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "padding"), [("llama", "left"), ("gpt_oss", "left"), ("t5", "right")]
)
def test_the_tokens_in_the_padding_move_no_result(device, name, padding):
    """T5 has a bias, so its padding goes in a `mask_mod`."""
    model = tiny(name).to(device, torch.bfloat16).eval()
    inputs = batch(padding, device=device)
    is_token, tokens = inputs["attention_mask"].bool(), inputs["input_ids"]
    if name == "t5":
        inputs["decoder_input_ids"] = tokens
    others = inputs | {"input_ids": tokens.where(is_token, 5)}
    with torch.no_grad():
        got, want = (model(**x).logits[is_token] for x in (inputs, others))
    assert_same(got, want)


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
