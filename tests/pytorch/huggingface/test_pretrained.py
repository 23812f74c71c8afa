"""SmolLM2 from the Hugging Face Hub, in fp32 on the CPU."""

import pytest
import torch
import transformers

import sdpa_graph
from tests.pytorch.huggingface.models import (
    assert_same_generation,
    assert_trains_as_eager,
    eagerly,
    generated,
)

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Attention lets each token of a sentence look at all of the"]
LAYERS = 30


@pytest.fixture(scope="module")
def model():
    sdpa_graph.register_transformers()
    return transformers.AutoModelForCausalLM.from_pretrained(
        NAME, attn_implementation="sdpa_graph", dtype=torch.float32
    )


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")


@pytest.fixture(params=[1, 2], ids=["one_prompt", "left_padded"])
def inputs(request, tokenizer):
    inputs = tokenizer(PROMPTS[: request.param], padding=True, return_tensors="pt")
    assert inputs["attention_mask"][0, 0] == (request.param == 1)
    return inputs


def test_logits_and_gradients_are_eager_attentions(model, inputs, calls):
    assert_trains_as_eager(model, inputs)
    assert len(calls) == LAYERS


def test_greedy_text_is_eager_attentions(model, tokenizer, inputs, calls):
    actual = generated(model, inputs, new_tokens=8)
    assert len(calls) == 8 * LAYERS
    assert_same_generation(actual, eagerly(generated, model, inputs, new_tokens=8))
    text = tokenizer.decode(actual[0][0], skip_special_tokens=True)
    assert text.startswith("The capital of France is Paris")
