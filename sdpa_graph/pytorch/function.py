"""`sdpa_graph.attention`: chooses the way that a call takes."""

from typing import Any

import torch

from sdpa_graph.pytorch import signatures, tracing
from sdpa_graph.pytorch.calls.arguments import prepare
from sdpa_graph.pytorch.calls.checks import is_dtensor
from sdpa_graph.pytorch.calls.sequences import BOUNDS, known_bound
from sdpa_graph.pytorch.nested import attend_nested
from sdpa_graph.pytorch.ops import dispatch, warm_calls
from sdpa_graph.pytorch.ops.interception import is_intercepted
from sdpa_graph.pytorch.signatures import Arguments, bind


@signatures.implements(signatures.attention)
def attention(*args: Any, **kwargs: Any) -> Any:
    if len(args) < 3:
        args, kwargs = _operands_first(args, kwargs)
    if "max_seqlen" in kwargs or "max_seqlen_kv" in kwargs:
        _read_bounds(kwargs)
    plain = torch.Tensor
    if type(args[0]) is not plain or type(args[1]) is not plain or type(args[2]) is not plain:
        if any(map(is_dtensor, args[:3])):
            from sdpa_graph.pytorch.distributed.dtensor import attend_sharded

            return attend_sharded(bind(signatures.attention, args, kwargs))
        if any(isinstance(x, torch.Tensor) and x.layout is torch.jagged for x in args[:3]):
            return attend_nested(attention, bind(signatures.attention, args, kwargs))
    if is_intercepted() or ("mask_mod" in kwargs and tracing.is_block_mask(kwargs["mask_mod"])):
        call, form = prepare(bind(signatures.attention, args, kwargs))
        results = form.restore(*dispatch.attend(call))
    else:
        results = warm_calls.attend(args, kwargs)
    return results if kwargs.get("return_lse") else results[0]


def _operands_first(args: tuple[Any, ...], kwargs: Arguments) -> tuple[tuple[Any, ...], Arguments]:
    signatures.attention(*args, **kwargs)  # which refuses a call that lacks one
    by_keyword = [kwargs.pop(name) for name in signatures.NAMES[len(args) : 3]]
    return (*args, *by_keyword), kwargs


def _read_bounds(kwargs: Arguments) -> None:
    """A warm call is known by its tensors' metadata, so a number must not stay inside one."""
    for name in BOUNDS:
        bound = kwargs.get(name)
        if bound is not None and type(bound) is not int:
            known = known_bound(name, bound)
            kwargs[name] = bound if known is None else known
