"""Masks that users and models bring, and what a model may do with ours."""

import pytest
import torch
import transformers
from transformers import masking_utils
from transformers.models.mistral.modeling_mistral import eager_attention_forward

from tests.pytorch.huggingface.models import (
    TOLERANCE,
    assert_same_training,
    assert_trains_as_eager,
    batch,
    eagerly,
    error,
    tiny,
    trained,
)

BLOCKS = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1, -1, -1, -1]]).expand(3, -1)
MARKS = torch.arange(24).view(12, 2) % 5 == 0


def made_mask(model, create=masking_utils.create_causal_mask, padding="left", **overlays):
    live = batch(padding).get("attention_mask")
    return create(model.config, torch.empty(3, 12, 0), live, None, **overlays)


@pytest.mark.parametrize("heads", [1, 4])
def test_a_users_own_mask(heads):
    """It replaces the causal mask."""
    model, tokens = tiny("llama"), batch()
    keep = (torch.rand(3, heads, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    live = torch.ones(3, 12, dtype=torch.bool)
    bias = torch.randn(keep.shape).masked_fill(~keep, torch.finfo(torch.float32).min)
    assert_trains_as_eager(model, {**tokens, "attention_mask": bias}, live)
    additive = torch.where(keep, 0, -torch.inf)
    assert_same_training(
        trained(model, {**tokens, "attention_mask": keep}, live),
        eagerly(trained, model, {**tokens, "attention_mask": additive}, live),
    )


@pytest.mark.parametrize(
    ("overlay", "is_traced"),
    [
        ({"block_sequence_ids": BLOCKS}, True),
        ({"or_mask_function": lambda b, h, i, j: j < 4 + b}, True),
        ({"and_mask_function": lambda b, h, i, j: (i - j) % 2 == 0}, True),
        ({"or_mask_function": lambda b, h, i, j: MARKS[j].cumsum(0)[1] > 0}, False),
    ],
    ids=["image_blocks", "prefix", "dilated", "untraceable"],
)
@pytest.mark.parametrize("padding", [None, "left"])
def test_a_function_laid_over_a_window(overlay, is_traced, padding, calls):
    def run(model):
        create = masking_utils.create_sliding_window_causal_mask
        inputs = batch(padding)
        live = inputs.get("attention_mask", torch.ones(3, 12)).bool()
        mask = made_mask(model, create, padding, **overlay)
        return trained(model, {**inputs, "attention_mask": mask}, live)

    model = tiny("mistral")
    assert_same_training(run(model), eagerly(run, model))
    assert [call["mask_mod"] is not None for call in calls] == [is_traced] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, :, -2:],
        lambda mask: mask + 1,
        lambda mask: torch.ones(2, 1, 1) + mask,
        lambda mask: 1.0 - mask,
        lambda mask: mask == 0,
        lambda mask: mask.repeat(1, 2, 1, 1),
        lambda mask: mask.to(torch.float64),
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.nn.functional.pad(mask, (0, 2)),
        lambda mask: torch.where(torch.tensor(False), 1.0, other=mask),
        lambda mask: torch.tensor([*mask.shape, mask.size(-1), mask.ndim, mask.dim()]),
    ],
)
def test_used_as_a_tensor_it_is_eager_attentions(use):
    model = tiny("llama")
    assert torch.equal(use(made_mask(model)), use(eagerly(made_mask, model)))


def test_a_move_to_its_own_device_builds_nothing():
    mask = made_mask(tiny("llama"))
    assert mask.to(torch.device("cpu"), non_blocking=True) is mask


def test_it_keeps_the_length_that_a_static_cache_had():
    model = tiny("llama")
    cache = transformers.StaticCache(config=model.config, max_cache_len=8)
    cache.update(*torch.zeros(2, 1, 2, 3, 16), 0)
    mask = masking_utils.create_causal_mask(model.config, torch.empty(1, 2, 0), None, cache)
    cache.update(*torch.zeros(2, 1, 2, 2, 16), 0)
    assert (mask == 0).sum(-1).flatten().tolist() == [4, 5]


@pytest.mark.parametrize(
    "arguments",
    [
        {"is_causal": True},
        {"is_causal": True, "sliding_window": 3},
        {"is_causal": False, "sliding_window": 3},
        {"is_causal": False, "sliding_window": (1, -1)},
        {"indices": torch.tensor([[[0, 5], [1, -1], [2, 3], [4, 0]]])},
        {"sinks": torch.linspace(-2, 2, 8).view(1, 2, 4, 1)},
    ],
    ids=["causal", "causal_window", "window", "uneven_window", "selected_keys", "sink_a_query"],
)
def test_a_layer_with_no_mask(arguments):
    query, (key, value) = torch.randn(1, 2, 4, 16), torch.randn(2, 1, 2, 6, 16)
    back = torch.arange(2, 6)[:, None] - torch.arange(6)
    keep = back >= (0 if arguments.get("is_causal") else -6)
    if "sliding_window" in arguments:
        keep &= back.abs() < 3 if arguments["sliding_window"] == 3 else back <= 1
    if "indices" in arguments:
        keep &= (arguments["indices"][0, :, :, None] == torch.arange(6)).any(1)
    scores = (query @ key.mT / 4).masked_fill(~keep, -torch.inf)
    sinks = arguments.get("sinks", torch.full((1, 2, 4, 1), -torch.inf))
    expected = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :6] @ value

    attend = transformers.AttentionInterface()["sdpa_graph"]
    output, weights = attend(torch.nn.Module(), query, key, value, None, **arguments)
    assert weights is None
    assert error(output, expected.transpose(1, 2)) < TOLERANCE


@pytest.mark.parametrize("hints", [{}, {"is_causal": True}, {"sliding_window": 2}], ids=str)
def test_with_no_mask_a_models_layer_sees_every_key_as_in_eager_attention(hints):
    layer = tiny("mistral").model.layers[0].self_attn
    query, (key, value) = torch.randn(1, 4, 4, 16), torch.randn(2, 1, 2, 6, 16)
    outputs = [
        attend(layer, query, key, value, None, scaling=0.25, dropout=0.5, **hints)[0]
        for attend in (transformers.AttentionInterface()["sdpa_graph"], eager_attention_forward)
    ]
    assert error(*outputs) < TOLERANCE


@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, -1e9])
def test_left_padding_in_the_usual_four_axis_mask(lowest):
    """The padding's own rows are all `lowest`, and the loss reads them too."""
    inputs = batch("left")
    keep = inputs["attention_mask"].bool()[:, None, None] & torch.ones(12, 12).tril().bool()
    inputs["attention_mask"] = torch.where(keep, 0.0, lowest)
    assert_trains_as_eager(tiny("llama"), inputs, torch.ones(3, 12, dtype=torch.bool))


@pytest.mark.parametrize(
    "write",
    [
        lambda mask: mask.__setitem__((..., 0), 0.0),
        lambda mask: mask.masked_fill_(torch.arange(12) == 0, 0.0),
        lambda mask: mask[..., 0].zero_(),
    ],
    ids=["assignment", "method", "view"],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_what_a_model_writes_to_its_mask_counts(write, mode):
    @mode()
    def run(model):
        mask = made_mask(model)
        write(mask)
        return model(batch("left")["input_ids"], attention_mask=mask).logits

    model = tiny("llama")
    assert error(run(model), eagerly(run, model)) < TOLERANCE


def test_a_mask_that_was_only_read_stays_a_band(calls):
    model = tiny("llama")
    mask = made_mask(model, padding=None)
    assert mask[0, 0, 0, 0] == 0
    model(**batch(), attention_mask=mask)
    assert [(call["window"], call["attn_mask"]) for call in calls] == [((None, 0), None)] * 2


def test_a_mask_made_for_other_keys_is_refused():
    model = tiny("llama")
    with pytest.raises(ValueError, match="made a mask for 12 keys, but the layer has 9"):
        model(**batch(length=9), attention_mask=made_mask(model))


@pytest.mark.parametrize("padding", [None, "left"])
def test_a_models_own_sequence_numbers_may_recur(padding):
    """ESM C lays the numbers of its chains over the mask."""
    chains = masking_utils.packed_sequence_mask_function(torch.arange(36).view(3, 12) // 2 % 3)

    def run(model):
        create = masking_utils.create_bidirectional_mask
        mask = made_mask(model, create, padding, and_mask_function=chains)
        return model(**batch(), attention_mask=mask).logits

    model = tiny("llama")
    assert error(run(model), eagerly(run, model)) < TOLERANCE
