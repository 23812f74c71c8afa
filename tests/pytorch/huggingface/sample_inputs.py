"""Inputs for any architecture, guessed from its signature and tried on eager attention."""

import inspect
import itertools

import torch

from tests.pytorch.huggingface.miniatures import FIRST_SPECIAL_TOKEN, WIDTH, UnbuildableError

ROWS, WORDS = 2, 12


@torch.no_grad()
def sample_inputs(model):
    """The first guess that the model takes. Guesses with images or sound come first."""
    names = inspect.signature(model.forward).parameters
    torch.manual_seed(1)
    failures = []
    for media in itertools.chain(_images(model.config, names), _sounds(model.config, names), [{}]):
        try:
            inputs = {**media, **_text(model, names, media), **_decoder_text(model, names)}
            model(**inputs)
        except Exception as error:
            failures.append(repr(error))
        else:
            return inputs
    raise UnbuildableError(failures[0])


def _setting(config, *names, default=None):
    """From the config of a tower, or else from the model's."""
    towers = ("vision_config", "audio_config", "encoder_config", "backbone_config")
    parts = [*(getattr(config, tower, None) for tower in towers), config]
    values = (getattr(part, name, None) for part in parts for name in names)
    return next((value for value in values if value is not None), default)


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _images(config, names):
    if "flattened_patches" in names:
        places = torch.arange(16.0)[:, None].expand(ROWS, 16, 2)
        yield {"flattened_patches": torch.cat([places, torch.randn(ROWS, 16, WIDTH)], dim=2)}
    known = ("pixel_values", "pixel_values_videos", *["hidden_states"] * ("grid_thw" in names))
    name = next((name for name in known if name in names), None)
    if name is None:
        return
    channels = _setting(config, "num_channels", "in_channels", default=3)
    patch = _pair(_setting(config, "patch_size", default=16))
    size = _pair(_setting(config, "image_size", default=4 * patch[0]))
    size = size if max(size) <= 256 else (64, 64)
    patch_values = channels * patch[0] * patch[1]
    grid = next((name for name in ("image_grid_thw", "grid_thw") if name in names), None)
    if grid is not None:
        frames = _setting(config, "temporal_patch_size", "patch_temporal", default=1)
        for shape in ((frames * patch_values,), (patch_values,), (channels, *patch)):
            yield {name: torch.randn(ROWS * 16, *shape), grid: torch.tensor([[1, 4, 4]] * ROWS)}
    if "spatial_shapes" in names:
        yield {
            name: torch.randn(ROWS, 16, patch_values),
            "spatial_shapes": torch.tensor([[4, 4], [2, 4]]),
            "pixel_attention_mask": (torch.arange(16) < torch.tensor([[16], [8]])).long(),
        }
    extras = {
        "qformer_input_ids": _words(),
        "input_points": torch.rand(ROWS, 1, 2, 2) * size[0],
        "image_attention_mask": torch.arange(WORDS).expand(ROWS, -1)[..., None] > 2,
    }
    extras = {name: value for name, value in extras.items() if name in names}
    for frames in ((), (1,), (2,), (3,), (_setting(config, "num_frames", default=4),)):
        images = {name: torch.randn(ROWS, *frames, channels, *size), **extras}
        yield images
        if "image_sizes" in names:
            yield {**images, "image_sizes": torch.tensor([size] * ROWS)}


def _sounds(config, names):
    if "input_values" in names:
        for shape in ((4000,), (1, 4000), (_setting(config, "max_length", default=1), 128)):
            yield {"input_values": torch.randn(ROWS, *shape)}
    if "input_features" in names:
        sizes = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        bins = _setting(config, *sizes, "input_dim", default=80)
        frames = 2 * _setting(config, "max_source_positions", default=32)
        for shape in ((64, bins), (bins, frames), (64, 128), (64, 320)):
            features = {"input_features": torch.randn(ROWS, *shape)}
            for name in {"input_features_mask", "feature_attention_mask"} & names.keys():
                features[name] = torch.ones(ROWS, 64 if shape[0] == 64 else frames, dtype=int)
            yield features
    if "past_values" in names:
        series = torch.randn(ROWS, _setting(config, "context_length", default=32))
        yield from ({"past_values": series[..., None]}, {"past_values": series})


def _words(count=WORDS):
    return torch.randint(4, FIRST_SPECIAL_TOKEN // 8, (ROWS, count))


def _text(model, names, media):
    if "input_ids" not in names or "flattened_patches" in media:
        return {} if media else {"inputs_embeds": torch.randn(ROWS, WORDS, WIDTH)}
    kind = "image" if "pixel_values" in media else "audio"
    placeholder = getattr(model.config, f"{kind}_token_id", None)
    features_of = getattr(model.base_model, f"get_{kind}_features", None)
    if not media or placeholder is None or features_of is None:
        boxes = {"bbox": torch.zeros(ROWS, WORDS, 4, dtype=int)} if "bbox" in names else {}
        return {"input_ids": _words(), **boxes}
    count = getattr(model.config, "num_query_tokens", None)
    if count is None:
        features = features_of(**media, return_dict=True).pooler_output
        count = sum(part.numel() // part.shape[-1] for part in features) // ROWS
    tokens = _words(WORDS + count)
    tokens[:, WORDS // 2 : WORDS // 2 + count] = placeholder
    kinds = (name for name in ("mm_token_type_ids", "token_type_ids") if name in names)
    return {"input_ids": tokens, **dict.fromkeys(kinds, (tokens == placeholder).long())}


def _decoder_text(model, names):
    if "decoder_input_ids" not in names:
        return {}
    return {"decoder_input_ids": _words(getattr(model.config, "canvas_length", 7))}
