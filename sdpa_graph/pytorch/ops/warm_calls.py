"""Repeats a call that has been seen, with no more work than allocating and launching.

Checking arguments and laying out results depend on the tensors' layouts and not on their contents,
and they take longer than the launch.
"""

import inspect
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from sdpa_graph.backends.torch_private import has_autocast, has_profiler
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.arguments import draw_seed, prepare, with_mods
from sdpa_graph.pytorch.calls.call import Call, Options, Results, captured_name
from sdpa_graph.pytorch.calls.shapes import FOUR_AXES, Form
from sdpa_graph.pytorch.ops import dispatch, foresight, launches
from sdpa_graph.pytorch.ops.launches import Outputs, RepeatedForward
from sdpa_graph.pytorch.runtime.keeping import Keeper
from sdpa_graph.pytorch.runtime.storage import (
    FAR_FROM_NULL,
    PLAIN_TENSORS,
    has_memory,
    is_freed,
    no_memory,
)

_RENAMED = {
    "query": "q",
    "key": "k",
    "value": "v",
    "attn_mask": "mask",
    "alibi": "slopes",
    "cu_seqlens": "cu_seqlens_q",
}
_PARAMETERS = inspect.signature(prepare).parameters
_PLACES = {_RENAMED.get(name, name): at for at, name in enumerate(_PARAMETERS)}
_SCORE_MOD, _MASK_MOD = _PLACES["score_mod"], _PLACES["mask_mod"]


class _Shortcut(NamedTuple):
    """For a call whose tensors all start where the caller's do, and so need not be made."""

    sources: dict[str, int]  # each one's place among the caller's tensors, which a seed follows
    options: Options
    integers: tuple[int, ...]
    has_views: bool  # which autograd must see


@dataclass(slots=True)
class _Repeat:
    """A call that autograd records has another kernel, so each launch waits until it is needed."""

    shortcut: _Shortcut | None
    # For a shortcut that is not recorded. Its results have the caller's shapes.
    direct: RepeatedForward | None = None
    forwards: dict[bool, RepeatedForward] = field(default_factory=dict)

    def run(self, call: Call, addresses: list[int], for_backward: bool) -> Outputs:
        if (forward := self.forwards.get(for_backward)) is not None:
            return forward(addresses)
        results = launches.forward(call, for_backward)
        self.forwards[for_backward] = launches.repeated_forward(call, results, results)
        return results

    def record(self, call: Call, addresses: list[int]) -> Results:
        return dispatch.record(
            partial(self.run, call, addresses, True), call, *call.tensors.values()
        )


_repeats: dict[Hashable, _Repeat] = {}
_keeper = Keeper()


def attend(arguments: tuple[Any, ...]) -> Results:
    """Takes the arguments of `prepare`. Nothing may be intercepting torch's ops."""
    if has_profiler():
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if tensors and not dispatch.needs_dispatcher(tensors):
            return dispatch.profiled(dispatch.FORWARD, tensors, _attend, arguments)
    return _attend(arguments)


def _attend(arguments: tuple[Any, ...]) -> Results:
    inputs, traced = arguments, None
    score_mod, mask_mod = arguments[_SCORE_MOD], arguments[_MASK_MOD]
    if (score_mod is not None or mask_mod is not None) and isinstance(arguments[0], torch.Tensor):
        traced = tracing.trace(score_mod, mask_mod, arguments[0].device)
        arguments = (*arguments[:_SCORE_MOD], None, None, *arguments[_MASK_MOD + 1 :])
        inputs = (*arguments, *traced.tensors, traced.program, *traced.integers)

    facts: list[Any] = [has_autocast() and _autocast_types()]
    tensors, addresses, all_have_memory = [], [], True
    try:
        for x in inputs:
            if x is None:
                facts.append(x)
            elif (kind := type(x)) in PLAIN_TENSORS:
                tensors.append(x)
                addresses.append(address := x.data_ptr())
                facts += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % VECTOR_BYTES
                if address <= FAR_FROM_NULL and not has_memory(x):
                    all_have_memory = False
            else:  # 1, 1.0 and True are equal, but the checks tell them apart
                facts += (*map(type, x),) if isinstance(x, tuple) else kind, x
        key: Hashable = tuple(facts)
        repeat = _repeats.get(key)
    except (RuntimeError, TypeError):  # a tensor that is not dense, or a list
        key = repeat = None
    if not all_have_memory:
        _refuse_freed(inputs)
        key = repeat = None

    if repeat is not None and repeat.shortcut is not None:
        sources, options, integers, has_views = repeat.shortcut
        is_recorded = dispatch.is_recorded(tensors)
        direct = None if is_recorded else repeat.direct
        if direct is not None or (is_recorded and not has_views):
            if options.dropout_p:
                tensors.append(draw_seed(tensors[0].device))
                addresses.append(tensors[-1].data_ptr())
            located = [addresses[at] for at in sources.values()]
            if direct is not None:
                return direct(located)[:2]  # type: ignore[return-value]
            call = Call({name: tensors[at] for name, at in sources.items()}, options, integers)
            return repeat.record(call, located)

    call, form = prepare(*arguments)
    if traced is not None:
        call = with_mods(call, traced)
    is_recorded = dispatch.is_recorded(call.tensors.values())
    if repeat is None:
        results: Outputs = foresight.attend(call)
        repeat = None if key is None else _remembered(key, inputs, call, form)
    else:
        located = [x.data_ptr() for x in call.tensors.values()]
        results = repeat.record(call, located) if is_recorded else repeat.run(call, located, False)
    returned = form.restore(*results[:2])
    if repeat is not None and repeat.shortcut is not None and not is_recorded:
        repeat.direct = launches.repeated_forward(call, results, returned)
    return returned


def _refuse_freed(inputs: tuple[Any, ...]) -> None:
    """Before a cast or a copy reads one."""
    names = itertools.chain(_PARAMETERS, itertools.repeat("a tensor that a mod captures"))
    for name, x in zip(names, inputs, strict=False):
        if type(x) in PLAIN_TENSORS and is_freed(x):
            raise no_memory(name, x)


def _autocast_types() -> tuple[object, ...]:
    return tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")
    )


def _remembered(key: Hashable, inputs: tuple[Any, ...], call: Call, form: Form) -> _Repeat | None:
    if any(isinstance(x, torch.Tensor) and type(x) not in PLAIN_TENSORS for x in inputs):
        return None  # the key holds such a tensor itself, and not its layout
    if dispatch.needs_dispatcher(call.tensors.values()) or not launches.is_repeatable(call):
        return None
    repeat = _Repeat(_shortcut(inputs, call, form) if form.has_features else None)
    _keeper.add(_repeats, key, repeat)
    return repeat


def _shortcut(inputs: tuple[Any, ...], call: Call, form: Form) -> _Shortcut | None:
    captured = range(len(inputs) - len(_PARAMETERS))
    places = _PLACES | {captured_name(n): len(_PARAMETERS) + n for n in captured}
    if inputs[places["cu_seqlens_kv"]] is None:
        places["cu_seqlens_kv"] = places["cu_seqlens_q"]
    given = [at for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)]
    sources, has_views = {}, form != FOUR_AXES
    for name, x in call.tensors.items():
        if name == "seed":
            sources[name] = len(given)
        elif x.data_ptr() == inputs[places[name]].data_ptr():
            sources[name] = given.index(places[name])
            has_views |= x is not inputs[places[name]]
        else:  # a cast or a copy
            return None
    return _Shortcut(sources, call.options, call.integers, has_views)
