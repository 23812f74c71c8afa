"""Tiny random models, and comparisons of a model with itself under eager attention."""

import torch
import transformers

VOCABULARY = 64
WINDOW = 5

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_CAUSAL, _SEQ2SEQ = transformers.AutoModelForCausalLM, transformers.AutoModelForSeq2SeqLM
_MODELS = {
    "llama": (_CAUSAL, _DECODER),
    "mistral": (_CAUSAL, {**_DECODER, "sliding_window": WINDOW}),
    "qwen3": (_CAUSAL, {**_DECODER, **_ALTERNATING, "use_sliding_window": True}),
    "gemma2": (
        _CAUSAL,
        {**_DECODER, **_ALTERNATING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 7},
    ),
    # Every token takes both experts, so that rounding cannot send one to another expert.
    "gpt_oss": (
        _CAUSAL,
        {
            **_DECODER,
            **_ALTERNATING,
            "num_local_experts": 2,
            "num_experts_per_tok": 2,
            "experts_implementation": "batched_mm",
        },
    ),
    "llama4_text": (
        _CAUSAL,
        {
            **_DECODER,
            "attention_chunk_size": 4,
            "no_rope_layers": [1, 0],
            "moe_layers": [],
            "intermediate_size_mlp": 32,
        },
    ),
    "gpt2": (
        _CAUSAL,
        {
            **_TOKENS,
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 2,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
    "bert": (transformers.AutoModelForMaskedLM, {**_TOKENS, **_ENCODER}),
    "modernbert": (
        transformers.AutoModelForMaskedLM,
        {**_TOKENS, **_ENCODER, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "vit": (
        transformers.AutoModelForImageClassification,
        {**_ENCODER, "image_size": 12, "patch_size": 4},
    ),
    "t5": (
        _SEQ2SEQ,
        {
            **_TOKENS,
            "d_model": 32,
            "d_kv": 16,
            "d_ff": 32,
            "num_layers": 2,
            "num_decoder_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "bart": (
        _SEQ2SEQ,
        {
            **_TOKENS,
            "d_model": 32,
            "forced_eos_token_id": None,
            **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
            **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
            **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
        },
    ),
}


def tiny(name, **changes):
    """Its scores and sinks are of order 1. As initialised, attention would be a plain average."""
    auto_class, settings = _MODELS[name]
    config = transformers.AutoConfig.for_model(name, **{**settings, **changes})
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="sdpa_graph")
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            if path.endswith("sinks"):
                parameter.normal_(mean=1.0)
            elif parameter.ndim > 1:
                parameter.normal_(std=32**-0.5)
    return model.eval()


def batch(padding=None, length=12, device="cpu"):
    """Three rows, of which the first is full."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, VOCABULARY, (3, length), generator=generator)
    if padding is None:
        return {"input_ids": tokens.to(device)}
    live = torch.arange(length) < torch.tensor([[length], [length - 3], [2]])
    if padding == "left":
        live = live.flip(1)
    elif padding == "holes":
        live = torch.rand(3, length, generator=generator) < 0.6
        live[0], live[:, -1] = True, True
    return {"input_ids": (tokens * live).to(device), "attention_mask": live.long().to(device)}


def trained(model, inputs, live=None):
    """The logits of the live positions, and each parameter's gradient of a loss on them."""
    logits = model(**inputs).logits
    if live is None and "attention_mask" in inputs and not model.config.is_encoder_decoder:
        live = inputs["attention_mask"].bool()
    logits = (logits.flatten(0, -2) if live is None else logits[live]).float()
    targets = torch.arange(len(logits), device=logits.device) % logits.shape[-1]
    model.zero_grad()
    torch.nn.functional.cross_entropy(logits, targets).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return logits.detach(), gradients


def generated(model, inputs, new_tokens=7, **options):
    """The tokens, and the logits of every step."""
    result = model.generate(
        **inputs,
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits, dim=1)


def _switch(model, name):
    """Part by part, because T5's stacks have configs that some releases do not reach."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(name)


def eagerly(run, model, *args, **kwargs):
    _switch(model, "eager")
    try:
        return run(model, *args, **kwargs)
    finally:
        _switch(model, "sdpa_graph")


def error(actual, expected):
    """The largest difference, as a share of the largest expected value."""
    return ((actual.float() - expected).abs().max() / expected.abs().max()).item()


def gradient_error(actual, expected):
    """The worst parameter's. A key's bias has no true gradient, so tiny ones get a floor."""
    assert actual.keys() == expected.keys()
    floor = 1e-2 * max(gradient.abs().max() for gradient in expected.values())
    errors = [
        (actual[name].float() - gradient).abs().max() / gradient.abs().max().clamp(min=floor)
        for name, gradient in expected.items()
    ]
    return torch.stack(errors).max().item()


# For fp32, where the two differ only in the order of their sums.
TOLERANCE = 1e-4


def assert_same_training(actual, expected):
    assert error(actual[0], expected[0]) < TOLERANCE
    assert gradient_error(actual[1], expected[1]) < TOLERANCE


def assert_same_generation(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert error(actual[1], expected[1]) < TOLERANCE


def assert_trains_as_eager(model, inputs, live=None):
    assert_same_training(trained(model, inputs, live), eagerly(trained, model, inputs, live))


def assert_generates_as_eager(model, inputs, **options):
    expected = eagerly(generated, model, inputs, **options)
    assert_same_generation(generated(model, inputs, **options), expected)
