"""Choosing the implementation, and what it refuses."""

import sys
import warnings

import pytest
import torch
import transformers

import sdpa_graph
from tests.pytorch.huggingface.miniatures import ARCHITECTURES, miniature, twin
from tests.pytorch.huggingface.models import batch, tiny


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"sdpa_graph\[transformers\]"):
        sdpa_graph.register_transformers()


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match=r"backend must be one of .*, not 'cuda'"):
        sdpa_graph.register_transformers(backend="cuda")


def test_the_latest_backend_serves_a_loaded_model(calls):
    model, check = tiny("llama"), transformers.PreTrainedModel.get_correct_attn_implementation
    sdpa_graph.register_transformers(backend="reference")
    model(**batch())
    assert [call["backend"] for call in calls] == ["reference"] * 2
    assert transformers.PreTrainedModel.get_correct_attn_implementation is check


def test_switching_a_loaded_model(calls):
    model = tiny("gpt_oss")
    for name, count in [("eager", 0), ("sdpa_graph", 2), ("eager", 2)]:
        model.set_attn_implementation(name)
        model(**batch())
        assert len(calls) == count


def test_other_names_are_checked_as_before():
    with pytest.raises(ValueError, match="scaled_dot_product_attention"):
        tiny("gpt_oss").set_attn_implementation("sdpa")


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=8, hidden_size=8, n_layer=1, n_head=1)
    with pytest.raises(ValueError, match=r"BloomModel cannot take .* computes attention itself"):
        transformers.AutoModel.from_config(config, attn_implementation="sdpa_graph")


@pytest.mark.parametrize("name", ["head_mask", "block_indices", "block_table"])
def test_an_argument_that_cannot_be_applied_is_refused(name):
    with pytest.raises(ValueError, match=f"cannot apply {name}"):
        tiny("llama")(**batch(), **{name: torch.ones(4)})


@pytest.mark.parametrize(
    ("name", "value"), [("output_attentions", True), ("segment_mask", torch.ones(12))]
)
def test_an_argument_that_has_no_effect_is_warned_of(name, value):
    with pytest.warns(UserWarning, match=name):
        tiny("llama")(**batch(), **{name: value})


def test_a_trainers_keywords_pass_in_silence(calls):
    inputs = batch("right")
    with warnings.catch_warnings(action="error"):
        tiny("llama")(
            **inputs, labels=inputs["input_ids"], num_items_in_batch=20, output_hidden_states=True
        )
    assert len(calls) == 2


def test_continuous_batching_is_refused():
    config = transformers.GenerationConfig(max_new_tokens=2, eos_token_id=2)
    with pytest.raises(ValueError, match="sdpa_graph"):
        tiny("llama").init_continuous_batching(generation_config=config)


def test_a_model_that_misreads_an_additive_mask_is_refused():
    if "nemotron_asr_streaming_encoder" not in ARCHITECTURES:
        pytest.skip("this Transformers lacks it")
    with pytest.raises(ValueError, match="reads an additive mask as a boolean one"):
        twin(miniature("nemotron_asr_streaming_encoder"))


def test_an_argument_that_only_the_models_eager_attention_knows_is_refused(monkeypatch):
    def eager_attention_forward(module, query, key, value, attention_mask, decay=None, **kwargs):
        raise NotImplementedError

    class Layer(torch.nn.Module):
        pass

    monkeypatch.setitem(globals(), "eager_attention_forward", eager_attention_forward)
    attend, operands = transformers.AttentionInterface()["sdpa_graph"], torch.randn(3, 1, 1, 4, 16)
    with pytest.raises(ValueError, match="cannot apply decay"):
        attend(Layer(), *operands, None, decay=0.5)
