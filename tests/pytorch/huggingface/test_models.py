"""Architectures, paddings and caches, on the reference back end."""

from inspect import signature

import pytest
import torch
import transformers
from transformers.masking_utils import create_chunked_causal_mask

from tests.pytorch.huggingface.models import (
    TOLERANCE,
    WINDOW,
    assert_generates_as_eager,
    assert_same_training,
    assert_trains_as_eager,
    batch,
    eagerly,
    error,
    generated,
    tiny,
    trained,
)

DECODERS = ["llama", "gpt2", "mistral", "qwen3", "llama4_text"]
CHUNKS_TAKE_A_STATIC_CACHE = (
    "block_sequence_ids" in signature(create_chunked_causal_mask).parameters
)


def assert_no_square_mask(calls):
    assert calls
    assert all(call["attn_mask"] is None or call["attn_mask"].shape[2] == 1 for call in calls)


@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
@pytest.mark.parametrize("padding", [None, "left", "right", "holes"])
def test_training(name, padding, calls):
    assert_trains_as_eager(tiny(name), batch(padding))
    assert len(calls) == 2
    assert_no_square_mask(calls)


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(("padding", "length"), [(None, 2), ("left", 9), ("holes", 4)])
def test_generation(name, cache, padding, length, calls):
    if (name, cache) == ("llama4_text", "static") and not CHUNKS_TAKE_A_STATIC_CACHE:
        pytest.skip("this Transformers fails here with any attention")
    assert_generates_as_eager(tiny(name), batch(padding, length), cache_implementation=cache)
    assert len(calls) == 14
    assert_no_square_mask(calls)


@pytest.mark.parametrize("name", ["llama", "qwen3", "llama4_text"])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("padding", [None, "left"])
@torch.no_grad()
def test_several_tokens_on_a_filled_cache(name, static, padding, calls):
    model, inputs = tiny(name), batch(padding, 15)
    live = inputs.get("attention_mask", torch.ones(3, 15)).bool()
    expected = eagerly(lambda model: model(**inputs).logits, model)

    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    # The keyword has been renamed.
    keyword = "cache" if hasattr(model(inputs["input_ids"]), "cache") else "past_key_values"
    pieces = []
    for start, end in [(0, 2), (2, 4), (4, 8), (8, 9), (9, 15)]:
        mask = None if padding is None else live[:, :end]
        tokens = inputs["input_ids"][:, start:end]
        pieces.append(model(tokens, attention_mask=mask, **{keyword: cache}).logits)
    assert error(torch.cat(pieces, dim=1)[live], expected[live]) < TOLERANCE
    assert_no_square_mask(calls)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 2, "cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"use_cache": False},
    ],
    ids=str,
)
def test_ways_to_generate(options):
    assert_generates_as_eager(tiny("qwen3"), batch("left"), **options)


def test_speculated_tokens_are_checked_several_at_a_time(calls):
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8] * 3])}
    assert_generates_as_eager(tiny("llama"), inputs, prompt_lookup_num_tokens=3)
    assert calls[0]["query"].shape[2] > 12


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize("padding", [None, "right"])
def test_encoder_decoder_training(name, padding, calls):
    inputs = {**batch(padding), "decoder_input_ids": batch(length=7)["input_ids"]}
    assert_trains_as_eager(tiny(name), inputs)
    assert len(calls) == 6
    # T5's position bias is not copied for each row.
    assert all(c["attn_mask"] is None or 1 in c["attn_mask"].shape[::2] for c in calls)


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str
)
def test_encoder_decoder_generation(name, options, calls):
    assert_generates_as_eager(tiny(name), batch("right"), new_tokens=4, **options)
    assert len(calls) == 2 + 4 * 4


def test_vision_transformer(calls):
    assert_trains_as_eager(tiny("vit"), {"pixel_values": torch.randn(2, 3, 12, 12)})
    assert [call.get("window") for call in calls] == [None, None]


def test_a_decoder_made_bidirectional(calls):
    for padding in (None, "right"):
        assert_trains_as_eager(tiny("qwen3", is_causal=False), batch(padding))
    assert [call.get("window") for call in calls] == [(WINDOW, WINDOW), None] * 2


def test_windows_and_head_groups_reach_attention_as_they_are(calls):
    tokens = batch()["input_ids"]
    tiny("qwen3")(tokens, attention_mask=torch.ones_like(tokens))
    assert [call["window"] for call in calls] == [(WINDOW - 1, 0), (None, 0)]
    for call in calls:
        assert (call["query"].shape[1], call["key"].shape[1]) == (4, 2)
        assert call["attn_mask"] is None
        assert call["mask_mod"] is None


def test_the_empty_end_of_a_static_cache_is_left_out_by_length(calls):
    generated(tiny("llama"), batch(length=4), 3, cache_implementation="static", max_cache_len=50)
    assert [call["seqlens_kv"].tolist() for call in calls[2::2]] == [[5] * 3, [6] * 3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(reentrant, calls):
    model, inputs = tiny("qwen3", attention_dropout=0.3, use_cache=False).train(), batch("left")
    torch.manual_seed(2)
    expected = trained(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(2)
    assert_same_training(trained(model, inputs), expected)
    assert [call["dropout_p"] for call in calls] == [0.3] * 6
    assert error(trained(model, inputs)[0], expected[0]) > 0.05  # other weights are dropped


def test_dropout_is_off_in_evaluation():
    assert_trains_as_eager(tiny("llama", attention_dropout=0.3), batch())


def test_autocast():
    """RoPE leaves the queries and keys in fp32, beside values in bf16."""
    model, inputs = tiny("gpt_oss"), batch("left")
    exact, _ = eagerly(trained, model, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        (actual, _), (eager, _) = trained(model, inputs), eagerly(trained, model, inputs)
    assert error(actual, exact) <= 2 * error(eager, exact)
