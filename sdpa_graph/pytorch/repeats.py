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
from sdpa_graph.pytorch import launches, ops
from sdpa_graph.pytorch.arguments import prepare
from sdpa_graph.pytorch.call import Call, Options
from sdpa_graph.pytorch.shapes import FOUR_AXES

_MAX_REPEATS = 2048
_RENAMED = {"query": "q", "key": "k", "value": "v", "attn_mask": "mask", "alibi": "slopes"}
# Which argument each of a call's tensors comes from.
_SOURCES = {_RENAMED.get(x, x): at for at, x in enumerate(inspect.signature(prepare).parameters)}


class _Repeat(NamedTuple):
    sources: dict[str, int]
    options: Options
    integers: tuple[int, ...]
    forward: launches.Forward


_repeats: dict[Hashable, _Repeat] = {}
_adding = threading.Lock()


def attend(arguments: tuple[Any, ...]) -> ops.Results:
    """Takes the arguments of `prepare`. Nothing may be intercepting torch's ops."""
    facts: list[Any] = [torch._C._is_any_autocast_enabled() and _autocast_types()]
    for x in arguments:
        if x is not None and type(x) in ops.PLAIN_TENSORS:
            try:
                offset = x.data_ptr() % VECTOR_BYTES
                facts += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), offset
            except RuntimeError:  # sparse or nested, which `prepare` will say
                facts.append(x)
        else:
            facts.append(x)
    key = tuple(facts)
    try:
        sources, options, integers, forward = _repeats[key]
    except (KeyError, TypeError):  # the second for a list
        pass
    else:
        tensors = {name: arguments[at] for name, at in sources.items()}
        return ops.attend_directly(Call(tensors, options, integers), forward)

    call, form = prepare(*arguments)
    results = ops.attend(call)
    if form is FOUR_AXES:
        _remember(key, arguments, call, results)
    return form.restore(*results)


def _autocast_types() -> tuple[object, ...]:
    return tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")
    )


def _remember(
    key: tuple[Any, ...], arguments: tuple[Any, ...], call: Call, results: ops.Results
) -> None:
    """Only a call that takes its arguments as they are: no view, no cast, no seed and no mod."""
    given = sum(isinstance(x, torch.Tensor | list) for x in arguments)
    if (
        call.options.mods
        or given != len(call.tensors)
        or ops.needs_dispatcher(call.tensors.values())
    ):
        return
    if not all(
        name in _SOURCES and x is arguments[_SOURCES[name]] for name, x in call.tensors.items()
    ):
        return
    if (forward := launches.repeatable_forward(call, results)) is not None:
        sources = {name: _SOURCES[name] for name in call.tensors}
        with _adding:
            if len(_repeats) >= _MAX_REPEATS:
                del _repeats[next(iter(_repeats))]
            _repeats[key] = _Repeat(sources, call.options, call.integers, forward)
