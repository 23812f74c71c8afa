"""Queries that see no key, to which eager attention gives the mean of all values."""

import pytest
import torch

import sdpa_graph
from sdpa_graph.pytorch.huggingface import layer
from tests.pytorch.huggingface.models import (
    TOLERANCE,
    assert_generates_as_eager,
    assert_trains_as_eager,
    batch,
    eagerly,
    error,
    generated,
    tiny,
)

EVERY_POSITION = torch.ones(3, 12, dtype=torch.bool)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "llama4_text", "modernbert"])
@pytest.mark.parametrize("padding", ["left", "right", "holes"])
def test_the_logits_of_padding_and_their_gradients(name, padding):
    assert_trains_as_eager(tiny(name), batch(padding), EVERY_POSITION)


@pytest.mark.parametrize(
    ("backend", "device"),
    [("interpreter", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)],
)
def test_through_the_kernels(backend, device):
    sdpa_graph.register_transformers(backend=backend)
    model = tiny("gemma2").to(device)
    assert_trains_as_eager(model, batch("left", device=device), EVERY_POSITION.to(device))


@torch.no_grad()
def test_the_loss_of_a_left_padded_batch():
    """The last padding token predicts the first word."""
    model, inputs = tiny("llama"), batch("left")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)

    def loss(model):
        return model(**inputs, labels=labels).loss

    assert error(loss(model), eagerly(loss, model)) < TOLERANCE


@torch.no_grad()
def test_they_are_found_whatever_the_default_dtype():
    model, inputs = tiny("llama"), batch("left")
    expected = model(**inputs).logits
    torch.set_default_dtype(torch.float64)
    try:
        assert error(model(**inputs).logits, expected) < TOLERANCE
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_row_that_is_all_padding_beside_a_position_bias():
    inputs = {**batch("right"), "decoder_input_ids": batch(length=7)["input_ids"]}
    inputs["attention_mask"][2] = 0
    assert_trains_as_eager(tiny("t5"), inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_one_query_that_is_padding(cache):
    inputs = batch("left", length=1)
    inputs["attention_mask"][1] = 0
    assert_generates_as_eager(tiny("qwen3"), inputs, new_tokens=2, cache_implementation=cache)


def test_nothing_is_filled_where_every_query_sees_a_key(monkeypatch):
    filled = []
    monkeypatch.setattr(layer, "fill_blind_rows", lambda output, *_: filled.append(1) or output)
    tiny("llama")(**batch("right"))
    assert not filled
    generated(tiny("llama"), batch("left"), cache_implementation="static")
    assert len(filled) == 2  # once a layer for the prompt, and never in a decoding step
