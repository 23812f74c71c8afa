"""Tiny random models of many architectures, each beside its twin with eager attention.

`pytest -m sweep -rs` runs every architecture that Transformers has.
"""

import inspect

import pytest
import torch
from huggingface_hub import constants

from tests.pytorch.huggingface.miniatures import ARCHITECTURES, UnbuildableError, miniature, twin
from tests.pytorch.huggingface.models import TOLERANCE, error, gradient_error
from tests.pytorch.huggingface.sample_inputs import sample_inputs

FEW = [
    *("gemma3_text", "recurrent_gemma", "deepseek_v32", "doge", "diffusion_gemma"),
    *("siglip2", "beit", "sam", "git", "llava", "qwen2_vl"),
    *("whisper", "wav2vec2", "mt5"),
]
SEQUENCES = ("input_ids", "input_values", "input_features")
# Their layers have more queries or keys than the text has tokens, so its lengths are refused.
ADD_TOKENS = ("deepseek_v4", "diffusion_gemma", "videoprism")
LENGTHS_REFUSAL = "needs cu_seq_lens_q and cu_seq_lens_k to rise"
OUR_REFUSAL = 'cannot take attn_implementation="sdpa_graph"'


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A few default configs would fetch another from the Hub."""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def results_in(output):
    """Every floating tensor, at every position: those of padding too."""
    if isinstance(output, dict):
        output = [part for name, part in output.items() if "attentions" not in name]
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in results_in(part)]
    is_result = torch.is_tensor(output) and output.is_floating_point() and output.any()
    return [output.nan_to_num(nan=torch.nan, posinf=0, neginf=0)] if is_result else []


def trained(model, inputs):
    model.zero_grad()
    results = results_in(model(**inputs))
    torch.manual_seed(3)
    sum((result * torch.randn(result.shape)).mean() for result in results).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.numel()}
    return results, {name: gradient for name, gradient in gradients.items() if gradient is not None}


def generated(model, inputs):
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    output = model.generate(**inputs, max_new_tokens=3, do_sample=False, num_beams=1, **options)
    return results_in(output.logits), {}


def padded(inputs, side):
    """The last row loses six words, which is more than a window, or a quarter of its sound."""
    name = next(name for name in SEQUENCES if name in inputs)
    rows, length = inputs[name].shape[:2]
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, : 6 if name == "input_ids" else length // 4] = 0
    return {**inputs, "attention_mask": mask if side == "left" else mask.flip(1)}


def with_lengths(inputs):
    """Each row is one sequence, so the text's layers are unchanged, and no tower may change."""
    rows, length = inputs["input_ids"].shape
    starts = torch.arange(rows + 1, dtype=torch.int32) * length
    lengths = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    return {**inputs, **lengths, "max_length_q": length, "max_length_k": length}


def trials(model, inputs):
    yield "whole", trained, inputs
    takes_a_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if takes_a_mask and inputs.keys() & SEQUENCES:
        yield "padded on the right", trained, padded(inputs, "right")
        yield "padded on the left", trained, padded(inputs, "left")
    if "input_ids" in inputs and not model.config.is_encoder_decoder:
        yield "with the text's lengths", trained, with_lengths(inputs)
    if model.can_generate():
        prompt = padded(inputs, "left") if "input_ids" in inputs else inputs
        yield "with its own cache", generated, prompt
        yield "with a static cache", generated, {**prompt, "cache_implementation": "static"}


def differences(eager, ours, inputs):
    """The error of each trial that eager attention can run, and without NaN."""
    errors = {}
    for title, run, arguments in trials(eager, inputs):
        try:
            torch.manual_seed(2)
            expected, expected_gradients = run(eager, arguments)
        except Exception:
            continue
        if any(result.isnan().any() for result in expected):
            continue
        torch.manual_seed(2)
        try:
            actual, gradients = run(ours, arguments)
        except ValueError as refusal:
            if LENGTHS_REFUSAL in str(refusal) and eager.config.model_type in ADD_TOKENS:
                continue
            raise
        pairs = zip(actual, expected, strict=True)
        errors[title] = torch.tensor([error(*pair) for pair in pairs]).max().item()
        if expected_gradients:
            errors[f"{title}, gradients"] = gradient_error(gradients, expected_gradients)
    return errors


def assert_small(errors):
    assert not {title: size for title, size in errors.items() if not size < TOLERANCE}


@pytest.mark.parametrize("name", FEW)
def test_a_few_architectures(name, calls):
    if name not in ARCHITECTURES:
        pytest.skip("this Transformers lacks it")
    eager = miniature(name)
    errors = differences(eager, twin(eager), sample_inputs(eager))
    assert "whole, gradients" in errors
    assert calls
    assert_small(errors)


def test_a_window_that_is_passed_without_a_mask_hides_nothing():
    """DiffusionGemma's decoder sees its whole canvas, and what its cache has kept of the prompt."""
    if "diffusion_gemma" not in ARCHITECTURES:
        pytest.skip("this Transformers lacks it")
    eager = miniature("diffusion_gemma")
    tokens = torch.randint(4, 20, (1, 28), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": tokens[:, :20], "decoder_input_ids": tokens[:, 20:]}
    assert error(twin(eager)(**inputs).logits, eager(**inputs).logits) < TOLERANCE


@pytest.mark.sweep
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture(name, calls):
    try:
        eager = miniature(name)
        ours, inputs = twin(eager), sample_inputs(eager)
    except UnbuildableError:
        pytest.skip("no tiny model was found")
    except ValueError as refusal:
        if OUR_REFUSAL not in str(refusal):
            raise
        pytest.skip("refused on loading")
    errors = differences(eager, ours, inputs)
    if not errors:
        pytest.skip("no tiny model was found")
    assert_small(errors)
    if not calls:
        pytest.skip("it never calls the attention function")
