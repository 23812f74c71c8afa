"""Packed batches, against eager attention on each sequence alone."""

import pytest
import torch
import transformers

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


def test_lengths_of_other_tokens_are_refused():
    lengths = torch.tensor([0, 3, 7], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="cu_seq_lens_q must end at the number of queries"):
        tiny("vit")(torch.randn(1, 3, 12, 12), cu_seq_lens_q=lengths, cu_seq_lens_k=lengths)
