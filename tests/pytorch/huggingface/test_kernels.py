"""Gemma 2 (softcap, windows) and gpt-oss (sinks, windows) through the generated kernels."""

import copy

import pytest
import torch

import sdpa_graph
from sdpa_graph.pytorch.huggingface import layer
from tests.pytorch.huggingface.models import (
    TOLERANCE,
    assert_generates_as_eager,
    assert_same_generation,
    assert_trains_as_eager,
    batch,
    eagerly,
    error,
    generated,
    gradient_error,
    tiny,
    trained,
)

both_models = pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
both_paddings = pytest.mark.parametrize("padding", [None, "left"])
both_caches = pytest.mark.parametrize("cache", ["dynamic", "static"])
# Several tiles long, with a window that ends inside one.
GPU_SIZES = {"head_dim": 64, "sliding_window": 70}
GPU_LENGTH = 200


@both_models
@both_paddings
def test_interpreted_training(name, padding, calls):
    sdpa_graph.register_transformers(backend="interpreter")
    assert_trains_as_eager(tiny(name), batch(padding))
    assert [call["backend"] for call in calls] == ["interpreter"] * 2


@both_models
@pytest.mark.parametrize(("padding", "cache"), [(None, "dynamic"), ("left", "static")])
def test_interpreted_generation(name, padding, cache, calls):
    sdpa_graph.register_transformers(backend="interpreter")
    inputs = batch(padding, length=4)  # the window of 5 fills on the way
    assert_generates_as_eager(tiny(name), inputs, new_tokens=4, cache_implementation=cache)
    assert [call["backend"] for call in calls] == ["interpreter"] * 8


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("gemma2", {"softcap": None}),
        ("gemma2", {"window": (None, 0)}),
        ("gemma2", {"scale": None}),
        ("gpt_oss", {"sinks": None}),
        ("gpt_oss", {"window": (None, 0)}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("sizes", "length"), [({}, 12), (GPU_SIZES, GPU_LENGTH)], ids=["cpu", "gpu"]
)
def test_the_models_show_a_feature_that_is_left_out(name, left_out, sizes, length, monkeypatch):
    def forgetful(*tensors, **arguments):
        return sdpa_graph.attention(*tensors, **{**arguments, **left_out})

    monkeypatch.setattr(layer, "attention", forgetful)
    model, inputs = tiny(name, **sizes), batch("left", length)
    logits, _ = trained(model, inputs)
    assert error(logits, eagerly(trained, model, inputs)[0]) > 500 * TOLERANCE


@pytest.mark.gpu
@both_models
@both_paddings
def test_fp32_training_on_a_gpu(name, padding, calls):
    assert_trains_as_eager(tiny(name, **GPU_SIZES).cuda(), batch(padding, GPU_LENGTH, "cuda"))
    assert len(calls) == 2


@pytest.mark.gpu
@both_models
@both_paddings
@both_caches
def test_fp32_generation_on_a_gpu(name, padding, cache, calls):
    model, inputs = tiny(name, **GPU_SIZES).cuda(), batch(padding, 67, "cuda")
    assert_generates_as_eager(model, inputs, cache_implementation=cache, disable_compile=True)
    assert len(calls) == 14


@pytest.mark.gpu
@both_models
def test_generate_compiles_its_steps_on_a_gpu(name):
    """With a static cache, `generate` compiles the model and replays it as a CUDA graph."""
    torch.compiler.reset()
    model, inputs = tiny(name, **GPU_SIZES).cuda(), batch("left", 40, "cuda")
    actual = generated(model, inputs, cache_implementation="static")
    assert_same_generation(actual, eagerly(generated, model, inputs))


def in_both_types(name, device):
    """A bf16 model, and an fp32 one with the same weights."""
    model = tiny(name, **GPU_SIZES).to(device, torch.bfloat16)
    return model, copy.deepcopy(model).float()


def assert_bf16_trains_as_well_as_eager(name, padding, device):
    (model, exact_model), inputs = in_both_types(name, device), batch(padding, GPU_LENGTH, device)
    exact = eagerly(trained, exact_model, inputs)
    actual, eager = trained(model, inputs), eagerly(trained, model, inputs)
    assert error(actual[0], exact[0]) <= 2 * error(eager[0], exact[0])
    # The experts' gradients are summed in bf16, and their error would hide attention's.
    actual, eager, exact = (
        {name: gradient for name, gradient in gradients.items() if "self_attn" in name}
        for _, gradients in (actual, eager, exact)
    )
    assert gradient_error(actual, exact) <= 2 * gradient_error(eager, exact)


def assert_bf16_generates_as_well_as_eager(name, padding, cache, device):
    """A near tie may go either way in bf16, so eager attention is given our tokens."""
    (model, exact_model), inputs = in_both_types(name, device), batch(padding, 67, device)
    tokens, logits = generated(model, inputs, cache_implementation=cache, disable_compile=True)
    live = torch.ones_like(tokens)
    live[:, :67] = inputs.get("attention_mask", 1)

    @torch.no_grad()
    def replayed(model):
        positions = (live.cumsum(1) - 1).clamp(min=0)
        return model(tokens, attention_mask=live, position_ids=positions).logits[:, 66:-1]

    exact = eagerly(replayed, exact_model)
    assert error(logits, exact) <= 2 * error(eagerly(replayed, model), exact)


@pytest.mark.gpu
@both_models
@both_paddings
def test_bf16_training_on_a_gpu(name, padding, calls):
    assert_bf16_trains_as_well_as_eager(name, padding, "cuda")
    assert len(calls) == 2


@pytest.mark.gpu
@both_models
@both_paddings
@both_caches
def test_bf16_generation_on_a_gpu(name, padding, cache, calls):
    assert_bf16_generates_as_well_as_eager(name, padding, cache, "cuda")
    assert len(calls) == 14


@both_models
def test_bf16_on_the_reference_back_end(name):
    assert_bf16_trains_as_well_as_eager(name, "left", "cpu")
    assert_bf16_generates_as_well_as_eager(name, "left", "static", "cpu")
