"""Enters the attention function and the mask function in Transformers' registries."""

import functools
from typing import Any

import torch

from sdpa_graph.pytorch.checks import check_backend

NAME = "sdpa_graph"


def register_transformers(*, backend: str = "auto") -> None:
    """Lets Transformers' models take `attn_implementation="sdpa_graph"`.

    `backend` is that of `attention`. The latest call sets it for every model, loaded or not.
    """
    check_backend(backend, torch.device("meta"))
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

    transformers.AttentionInterface.register(NAME, functools.partial(attend, backend=backend))
    transformers.AttentionMaskInterface.register(NAME, make_mask)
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
        if not (model._supports_attention_backend or model._can_set_attn_implementation()):
            raise ValueError(
                f'{type(model).__name__} cannot take attn_implementation="{NAME}": it computes '
                'attention itself, and not through AttentionInterface. Use "eager" for it.'
            )
        return NAME

    base.get_correct_attn_implementation = check
