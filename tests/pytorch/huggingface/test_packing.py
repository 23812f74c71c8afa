"""Packed batches, against eager attention on each sequence alone."""

import pytest
import torch
import transformers

from sdpa_graph.pytorch.huggingface import layer
from sdpa_graph.pytorch.huggingface.packing import require_cover
from tests.pytorch.huggingface.miniatures import miniature, twin
from tests.pytorch.huggingface.models import (
    TOLERANCE,
    assert_trains_as_eager,
    batch,
    eagerly,
    error,
    tiny,
)

LENGTHS = [7, 1, 4]


def collated(**options):
    sequences = batch()["input_ids"][0].split(LENGTHS)
    collator = transformers.DataCollatorWithFlattening(**options)
    inputs = collator([{"input_ids": sequence} for sequence in sequences])
    del inputs["labels"]
    return inputs


def one_at_a_time(model):
    sequences = batch()["input_ids"][:1].split(LENGTHS, dim=1)
    return torch.cat([model(sequence).logits for sequence in sequences], dim=1)


@pytest.mark.parametrize("name", ["llama", "gemma2", "llama4_text"])
def test_position_ids_that_restart(name, calls):
    rows = [[7, 1, 4], [12], [2, 10]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    inputs = {**batch(), "position_ids": positions}
    assert_trains_as_eager(tiny(name, use_cache=False), inputs)
    assert calls[-1]["cu_seqlens"].tolist() == [0, 7, 8, 12, 24, 26, 36]
    assert calls[-1]["max_seqlen"] == 12
    assert all(call["attn_mask"] is None for call in calls)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "modernbert"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_the_flattening_collators_lengths(name, use_cache, calls):
    model, inputs = tiny(name, use_cache=use_cache), collated(return_flash_attn_kwargs=True)
    assert error(model(**inputs).logits, eagerly(one_at_a_time, model)) < TOLERANCE
    assert len(calls) == 2
    assert all(call["cu_seqlens"] is inputs["cu_seq_lens_q"] for call in calls)


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_layer_checks_the_lengths_for_all(reentrant, monkeypatch):
    checks = []
    monkeypatch.setattr(layer, "require_cover", lambda *x: checks.append(x) or require_cover(*x))
    model, inputs = tiny("llama").train(), collated(return_flash_attn_kwargs=True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits = model(**inputs).logits
    assert len(checks) == 1
    logits.sum().backward()
    assert len(checks) == 2


def test_lengths_combine_with_a_padding_mask():
    model, inputs = tiny("qwen3"), collated(return_flash_attn_kwargs=True)
    live = torch.arange(12)[None] != 11
    logits = model(**inputs, attention_mask=live).logits
    assert error(logits[live], eagerly(one_at_a_time, model)[live]) < TOLERANCE


def test_half_of_the_lengths_is_refused():
    inputs = collated(return_flash_attn_kwargs=True)
    del inputs["cu_seq_lens_k"]
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k must be given together"):
        tiny("llama")(**inputs)


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.parametrize("starts", [[0, 3, 7], [0, 3, 20], [2, 5, 12], [0, 9, 3, 12]], ids=str)
@pytest.mark.parametrize("padding", [{}, {"attention_mask": torch.arange(12)[None] != 11}])
def test_lengths_of_other_tokens_are_refused(name, starts, padding):
    starts, tokens = torch.tensor(starts, dtype=torch.int32), batch()["input_ids"][:1]
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k to rise from 0 to"):
        tiny(name)(tokens, **padding, cu_seq_lens_q=starts, cu_seq_lens_k=starts)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("words", [(3, 6), (1, 1)], ids=["more_tokens", "as_many_as_the_tower"])
def test_the_texts_lengths_leave_an_image_tower_alone(words, device):
    eager = miniature("llava")
    ours, image = twin(eager).to(device), [eager.config.image_token_id] * 16
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collate([{"input_ids": [5] * words[0]}, {"input_ids": image * 2 + [6] * words[1]}])
    size = eager.config.vision_config.image_size
    inputs["pixel_values"] = torch.randn(2, 3, size, size)
    expected = eager(**inputs, use_cache=False).logits
    inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert error(ours(**inputs, use_cache=False).logits.cpu(), expected) < TOLERANCE
