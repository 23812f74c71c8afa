"""A tiny random model of any architecture, made by shrinking its default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

WIDTH, HEADS, WINDOW, VOCABULARY = 32, 2, 5, 256
FIRST_SPECIAL_TOKEN = 200
MOST_PARAMETERS = 30_000_000

# An architecture is built with the first of these heads that it has.
_CLASS_NAMES = (
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)
ARCHITECTURES = sorted({name for names in _CLASS_NAMES for name in names})

_DEPTH = r"(^|_)(layers?|depths?|blocks)$"
# The most that a setting may be, by the first pattern that its name matches. None leaves it.
_LIMITS = {
    r"vocab": VOCABULARY,
    r"max_source_positions": 32,
    r"max_.*position|positions|mel|patch_size|kernel|stride|rate|feature_size|fft|hop|grid": None,
    r"sliding_window$|attention_chunk_size|local_attention$|attention_window_size": WINDOW,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"head_(dim|size)|^d_(kv|head)$|kv_channels|d_head$": WIDTH // HEADS,
    r"(^|_)heads?$": HEADS,
    _DEPTH: 2,
    r"^(n_groups?|num_group|topk_group)$|first_k_dense": 1,
    r"index_topk|indexer_budget": 4,
    r"canvas_length": 8,
    r"num_queries": 6,
    r"experts|top_?k$|moe_k": 2,
    r"image_size|window|scale|factor|ratio|seq|len": None,
    r"size$|dims?$|sizes$|channels|width|rank|embd|^d_|_d_": WIDTH,
    r"dff|n_inner|hidden|chunk|filters|upsample_groups|d_ssm": WIDTH,
}
# What a config leaves as None, though its model needs it.
_NEEDED = {
    "vocab_size": VOCABULARY,
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "index_head_dim": WIDTH // HEADS,
    "moe_intermediate_size": WIDTH,
    "vocabulary_map": {"<image>": VOCABULARY - 1},
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_experts_per_tok", "top_k_experts"), 2),
    **dict.fromkeys(("n_shared_experts", "index_n_heads", "index_kv_heads"), 1),
}
# What some releases cannot do without, though the default config lacks it.
_TOWERS = {"diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}}}
# What the rules above get wrong, by the config's type.
_EXCEPTIONS = {
    "align_vision_model": {"width_coefficient": 1.0, "depth_coefficient": 0.1},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"num_hidden_layers": 2},
    "bridgetower_vision_model": {"hidden_size": 64},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "dense"]},
    "dory": {"n_recurrent_layers": 1, "num_hidden_layers": 16},
    "dots3_note_text": {"head_dim": 8},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3": {"mm_tokens_per_image": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_pool_size": 2},
    "layoutlmv3": {"coordinate_size": 4, "shape_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 48},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mobilebert": {"intra_bottleneck_size": WIDTH},
    "moonshine_streaming": {"num_key_value_heads": HEADS},
    "recurrent_gemma": {"block_types": ["attention", "recurrent"]},
    "sam_hq_vision_model": {"num_pos_feats": WIDTH // 2, "global_attn_indexes": [1]},
    "sam_vision_model": {"num_pos_feats": WIDTH // 2, "window_size": 2},
    "step3p5": {"sliding_window": WINDOW},
    "t5gemma2_encoder": {"mm_tokens_per_image": 4},
    "videoprism_vision_model": {"image_size": 72},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"mamba_headdim": 16},
    **{name: {"image_token_index": FIRST_SPECIAL_TOKEN} for name in ("blip-2", "instructblip")},
}


class UnbuildableError(Exception):
    """No tiny model that eager attention can run was found."""


def miniature(name):
    """The model with eager attention."""
    class_name = next(names[name] for names in _CLASS_NAMES if name in names)
    try:
        model_class = getattr(
            transformers, class_name if isinstance(class_name, str) else class_name[0]
        )
        config = transformers.AutoConfig.for_model(name, **_TOWERS.get(name, {}))
        parts = (part for part in vars(config).values() if type(part) is model_class.config_class)
        config = next(parts, config)  # a causal head may belong to the decoder alone
        _shrink(config, special_tokens={})
        with torch.device("meta"):
            count = _loaded(model_class, config, "eager").num_parameters()
        if count > MOST_PARAMETERS:
            raise MemoryError(f"{count} parameters")
        torch.manual_seed(0)
        model = _loaded(model_class, config, "eager")
    except Exception as error:
        raise UnbuildableError(repr(error)) from error
    _enliven(model)
    return model


def twin(model):
    """The same model, loaded with our attention."""
    torch.manual_seed(0)
    ours = _loaded(type(model), model.config, "sdpa_graph")
    ours.load_state_dict(model.state_dict())
    return ours


def _loaded(model_class, config, implementation):
    config = copy.deepcopy(config)
    options = {"attn_implementation": implementation, "experts_implementation": "eager"}
    return model_class._from_config(config, dtype=torch.float32, **options).float().eval()


@torch.no_grad()
def _enliven(model):
    """As initialised, attention is a plain average, and many gates after it are shut."""
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.numel():
            parameter.normal_(std=max(parameter[0].numel(), WIDTH) ** -0.5)
        elif parameter.is_floating_point():
            parameter.add_(torch.rand_like(parameter), alpha=0.3)


def _shrink(config, special_tokens):
    settings = vars(config)
    before = dict(settings)
    for name, value in before.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, special_tokens)
        elif value is None:
            settings[name] = _NEEDED.get(name)
        elif re.search(r"token_(ids?|index)$|_id$|padding_idx", name):
            settings[name] = _renumbered(value, special_tokens)
        elif not name.startswith("_"):
            limit = next((most for key, most in _LIMITS.items() if re.search(key, name)), None)
            settings[name] = _limited(value, limit)
    _keep_each_kind_of_layer(settings, before)
    _fit_the_rest(settings, before, config.model_type)
    settings.update(_EXCEPTIONS.get(config.model_type, {}))


def _is_count(value):
    return type(value) is int


def _limited(value, limit):
    if isinstance(value, list | tuple):
        return type(value)(_limited(item, limit) for item in value)
    return min(value, limit) if limit and _is_count(value) else value


def _renumbered(token, special_tokens):
    if isinstance(token, list):
        return [_renumbered(item, special_tokens) for item in token]
    if not _is_count(token) or token < 4:
        return token
    return special_tokens.setdefault(token, FIRST_SPECIAL_TOKEN + len(special_tokens))


def _keep_each_kind_of_layer(settings, before):
    """Lists with an entry for each layer are cut to the layers that differ in attention."""
    depth_name = next((n for n in ("num_hidden_layers", "num_layers", "depth") if n in before), "")
    depth = before.get(depth_name)
    if not _is_count(depth) or depth <= 2 or "depths" in before:
        return
    kinds = before.get("layer_types") or before.get("layers_block_type") or [None]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else [0, 1]
    settings[depth_name] = len(kept)
    for name, value in before.items():
        if isinstance(value, list | tuple) and len(value) == depth:
            settings[name] = [settings[name][index] for index in kept]


def _fit_the_rest(settings, before, model_type):
    """Settings that must agree with those that have shrunk."""
    if _is_count(before.get("num_key_value_heads")) and "kv_lora_rank" not in before:
        if before["num_key_value_heads"] != before.get("num_attention_heads"):
            settings["num_key_value_heads"] = 1
    if before.get("qk_rope_head_dim") and before.get("head_dim") == before["qk_rope_head_dim"]:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if "depths" in before and len(before["depths"]) == before.get("num_layers"):
        settings["num_layers"] = before["num_layers"]
    if "image_embedding_size" in before:
        settings["image_embedding_size"] = 4
    if "num_kv_shared_layers" in before:
        settings["num_kv_shared_layers"] = 0
    if _is_count(before.get("image_size")) and _is_count(before.get("patch_size")):
        if "depths" not in before:
            settings["image_size"] = 4 * before["patch_size"]
    for name in ("mamba_expand", "expand"):
        if name in before:
            settings[name] = 1
    rope = before.get("rope_parameters")
    if isinstance(rope, dict) and re.search(
        r"vl|omni|glm.*(v|ocr|image)|qwen(3_5|4)|cosmos", model_type
    ):
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
