"""What Transformers' conventions tell about a layer that calls the attention function."""

import inspect
import sys
from typing import Any

import torch

# A tower's config may have a vocabulary too: LLaVA's copy of CLIP's does.
_TOWER_SETTINGS = (
    *("image_size", "num_channels", "in_channels"),
    *("num_mel_bins", "conv_dim", "input_feat_per_channel"),
    "cross_attention_frequency",  # a Q-Former
)


def files_of(owner: type) -> list[dict[str, Any]]:
    """The globals of each file that defines the class, or one of its bases."""
    modules = (sys.modules.get(base.__module__) for base in owner.__mro__)
    return [vars(module) for module in modules if module is not None]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def eager_parameters(layer_class: type) -> tuple[str, ...]:
    """What the eager attention in the layer's file reads. It is empty if the file has none."""
    if layer_class not in _eager_parameters:
        _eager_parameters[layer_class] = tuple(
            parameter
            for file in files_of(layer_class)
            for name, function in file.items()
            if name.endswith("eager_attention_forward")
            for parameter in inspect.signature(function).parameters
        )
    return _eager_parameters[layer_class]


# Not functools.cache, which Dynamo would trace through.
_eager_parameters: dict[type, tuple[str, ...]] = {}


def attends_to_text(layer: torch.nn.Module, mask: object) -> bool:
    """False in an image or speech tower, and where the model masks a tower's output itself.

    A model hands the keywords that describe its text to all of these alike.
    """
    config = getattr(layer, "config", None)
    if config is None:
        return True
    if not hasattr(config, "vocab_size") or any(hasattr(config, n) for n in _TOWER_SETTINGS):
        return False
    crosses = "CrossAtt" in type(layer).__name__ or getattr(layer, "is_cross_attention", False)
    return not (crosses and isinstance(mask, torch.Tensor))
