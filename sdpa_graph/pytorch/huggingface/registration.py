"""Enters the attention function and the mask function in Transformers' registries."""

import functools
from typing import Any

import torch

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.pytorch.calls.checks import check_backend
from sdpa_graph.pytorch.fp8 import Fp8Attention
from sdpa_graph.pytorch.huggingface.conventions import files_of

NAME = "sdpa_graph"
# These take their mask for a boolean one, so eager attention's hides what it should show.
_MISREAD_THEIR_MASK = ("nemotron_asr_streaming_encoder",)


def register_transformers(*, backend: str = "auto", fp8: bool = False) -> None:
    """Lets Transformers' models take `attn_implementation="sdpa_graph"`.

    The latest call sets its arguments for every model, loaded or not.

    Args:
        backend: As for `attention`.
        fp8: Layers run `Fp8Attention`'s default recipe, except while they decode from a cache.
    """
    check_backend(backend, torch.device("meta"))
    if not isinstance(fp8, bool):
        raise wrong_type("fp8", "True or False", fp8)
    try:
        import transformers
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise ModuleNotFoundError(
            "register_transformers needs Transformers: pip install 'sdpa_graph[transformers]'",
            name=error.name,
        ) from error

    from sdpa_graph.pytorch.huggingface.layer import attend
    from sdpa_graph.pytorch.huggingface.masks import make_mask

    # Block scaling has no state, so one module serves every layer on every device.
    in_fp8 = Fp8Attention("block", backend=backend, device="cpu") if fp8 else None
    transformers.AttentionInterface.register(
        NAME, functools.partial(attend, backend=backend, in_fp8=in_fp8)
    )
    transformers.AttentionMaskInterface.register(
        NAME, functools.partial(make_mask, backend=backend)
    )
    _replace_model_check(transformers.PreTrainedModel)


@functools.cache
def _replace_model_check(base: Any) -> None:
    """Makes the check of a model against our name ask the right question.

    Transformers takes any name with "sdpa" in it for PyTorch's attention, and so would turn away
    the models with softcap or sinks. It has no hook for this. Other names are checked as before.
    """
    check_other_name = base.get_correct_attn_implementation

    @functools.wraps(check_other_name)
    def check(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention != NAME:
            return check_other_name(model, requested_attention, *args, **kwargs)
        if not (model._supports_attention_backend or model._can_set_attn_implementation()):  # noqa: SLF001
            raise ValueError(
                f'{type(model).__name__} cannot take attn_implementation="{NAME}": it computes '
                'attention itself, and not through AttentionInterface. Use "eager" for it.'
            )
        if model.config.model_type in _MISREAD_THEIR_MASK:
            raise ValueError(
                f'{type(model).__name__} cannot take attn_implementation="{NAME}": it reads an '
                'additive mask as a boolean one. Use "sdpa" for it.'
            )
        _enter_in_own_tables(type(model))
        return NAME

    base.get_correct_attn_implementation = check


def _enter_in_own_tables(model_class: type) -> None:
    """Some models, such as SAM, look the name up to choose a class for some of their layers.

    Those layers compute attention themselves, so they stay as they are under eager attention.
    """
    for file in files_of(model_class):
        for name, table in file.items():
            if name.endswith("ATTENTION_CLASSES") and "eager" in table:
                table.setdefault(NAME, table["eager"])
