"""Repeats a call that has been seen, with no more work than allocating and launching.

Checking arguments and laying out results depend on the tensors' layouts and not on their contents,
and they take longer than the launch.
"""

import inspect
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch import launches, ops, tracing
from sdpa_graph.pytorch.arguments import draw_seed, prepare, with_mods
from sdpa_graph.pytorch.call import Call, Options, captured_name
from sdpa_graph.pytorch.ops import PLAIN_TENSORS
from sdpa_graph.pytorch.shapes import FOUR_AXES

_MAX_REPEATS = 2048
_RENAMED = {"query": "q", "key": "k", "value": "v", "attn_mask": "mask", "alibi": "slopes"}
_PARAMETERS = inspect.signature(prepare).parameters
_PLACES = {_RENAMED.get(name, name): at for at, name in enumerate(_PARAMETERS)}
_SCORE_MOD, _MASK_MOD = _PLACES["score_mod"], _PLACES["mask_mod"]


class _Repeat(NamedTuple):
    names: tuple[str, ...]  # of the tensors among the inputs, and then of a seed
    options: Options
    integers: tuple[int, ...]
    forward: launches.RepeatedForward


_repeats: dict[Hashable, _Repeat] = {}
_adding = threading.Lock()


def attend(arguments: tuple[Any, ...]) -> ops.Results:
    """Takes the arguments of `prepare`. Nothing may be intercepting torch's ops."""
    inputs, traced = arguments, None
    score_mod, mask_mod = arguments[_SCORE_MOD], arguments[_MASK_MOD]
    if (score_mod is not None or mask_mod is not None) and isinstance(arguments[0], torch.Tensor):
        traced = tracing.trace(score_mod, mask_mod, arguments[0].device)
        arguments = (*arguments[:_SCORE_MOD], None, None, *arguments[_MASK_MOD + 1 :])
        inputs = (*arguments, *traced.tensors, traced.program, *traced.integers)

    facts: list[Any] = [torch._C._is_any_autocast_enabled() and _autocast_types()]
    tensors, addresses = [], []
    try:
        for x in inputs:
            if x is not None and type(x) in PLAIN_TENSORS:
                tensors.append(x)
                addresses.append(address := x.data_ptr())
                x = x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % VECTOR_BYTES
            facts.append(x)
        key: Hashable = tuple(facts)
        repeat = _repeats.get(key)
    except (RuntimeError, TypeError):  # a tensor that is not dense, or a list
        key = repeat = None

    if repeat is not None:
        names, options, integers, forward = repeat
        if options.dropout_p:
            tensors.append(draw_seed(tensors[0].device))
            addresses.append(tensors[-1].data_ptr())
        if not ops.is_recorded(tensors):
            return forward(addresses)
        call = Call(dict(zip(names, tensors, strict=True)), options, integers)
        return ops.record(lambda _: forward(addresses), call, *tensors)

    call, form = prepare(*arguments)
    if traced is not None:
        call = with_mods(call, traced)
    results = ops.attend(call)
    if key is not None and form is FOUR_AXES:
        _remember(key, inputs, call, results)
    return form.restore(*results)


def _autocast_types() -> tuple[object, ...]:
    return tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")
    )


def _remember(key: Hashable, inputs: tuple[Any, ...], call: Call, results: ops.Results) -> None:
    """Only a call that takes all its tensors as they are, with no view and no cast."""
    captured = range(len(inputs) - len(_PARAMETERS))
    known = _PLACES | {captured_name(n): len(_PARAMETERS) + n for n in captured}
    given = {name: x for name, x in call.tensors.items() if name != "seed"}
    if len(given) != sum(isinstance(x, torch.Tensor) for x in inputs):
        return
    if any(name not in known or x is not inputs[known[name]] for name, x in given.items()):
        return
    if ops.needs_dispatcher(given.values()):
        return
    names = tuple(sorted(call.tensors, key=lambda name: known.get(name, len(inputs))))
    if (forward := launches.repeated_forward(call, results, names)) is not None:
        with _adding:
            if len(_repeats) >= _MAX_REPEATS:
                del _repeats[next(iter(_repeats))]
            _repeats[key] = _Repeat(names, call.options, call.integers, forward)
