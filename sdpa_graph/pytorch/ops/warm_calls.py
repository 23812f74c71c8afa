"""The warm path: a call like an earlier one only allocates and launches.

Checking arguments and laying out results depend on the tensors' metadata and not on their contents,
and they take longer than the launch. So a first call leaves a `_WarmCall` for the later ones.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from sdpa_graph.backends.torch_private import has_profiler
from sdpa_graph.pytorch import signatures, tracing
from sdpa_graph.pytorch.calls.arguments import captured_by, prepare, prepare_tensors
from sdpa_graph.pytorch.calls.call import Call, Tensors
from sdpa_graph.pytorch.calls.options import ARGUMENT_OF, Options
from sdpa_graph.pytorch.calls.seeds import draw_seed
from sdpa_graph.pytorch.calls.shapes import FOUR_AXES, Form
from sdpa_graph.pytorch.ops import autograd
from sdpa_graph.pytorch.ops.call_keys import describe
from sdpa_graph.pytorch.ops.interception import needs_dispatcher, profiled
from sdpa_graph.pytorch.ops.routes import Route
from sdpa_graph.pytorch.runtime.cache import LAUNCHES
from sdpa_graph.pytorch.runtime.replay import Replay, aliases
from sdpa_graph.pytorch.runtime.storage import refuse_freed
from sdpa_graph.pytorch.signatures import Arguments
from sdpa_graph.pytorch.tracing import Mods

Pick = Callable[[list[Any]], Sequence[Any]]

_NO_MODS = {"score_mod": None, "mask_mod": None}


class _WarmCall(NamedTuple):
    replay: Replay | None  # None if the call does more than launch
    form: Form  # what is left to do to its results
    # Takes the call's tensors, or addresses, from the caller's, which a seed follows. None if they
    # must be made anew: by a cast, a copy, or a view that more than a launch has to see.
    pick: Pick | None
    names: tuple[str, ...]
    options: Options
    integers: tuple[int, ...]


def attend(route: Route, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """What the caller is given. `args` starts with the operands, and nothing intercepts ops."""
    if has_profiler():
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if tensors and not needs_dispatcher(tensors):
            return profiled(route.event, tensors, _attend, route, args, kwargs)
    return _attend(route, args, kwargs)


def attend_cold(route: Route, arguments: Arguments, mods: Mods | None = None) -> Any:
    """It keeps nothing, so it can be traced."""
    call, form = _checked(route, arguments, mods)
    return returned(call.options, form, *route.attend(call))


def returned(options: Options, form: Form, o: torch.Tensor, lse: torch.Tensor | None) -> Any:
    if options.return_lse and lse is not None:
        return form.restore(o, lse)
    return form.restore_output(o)


def _attend(route: Route, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    mods = None
    score_mod, mask_mod = kwargs.get("score_mod"), kwargs.get("mask_mod")
    if score_mod is not None or mask_mod is not None:
        if tracing.is_block_mask(mask_mod) or not isinstance(args[0], torch.Tensor):
            return _attend_without_key(route, args, kwargs, None)
        mods, kwargs = tracing.trace(score_mod, mask_mod, args[0].device), kwargs | _NO_MODS
    warm: _WarmCall | None
    try:
        key, tensors, addresses, needs_grad = describe(route.facts, args, kwargs, mods)
        if route.sees_aliases and key is not None:
            key = key, *aliases(addresses)
        warm = LAUNCHES.get(key)
    except (RuntimeError, TypeError):  # a tensor that is not dense, or an argument with no hash
        key = warm = None
    if key is None:
        return _attend_without_key(route, args, kwargs, mods)
    if warm is None:
        return _attend_first(route, args, kwargs, mods, key, needs_grad)

    replay, form, pick, names, options, integers = warm
    if pick is None:
        tensors = [*prepare_tensors(route.bind(args, kwargs), mods).values()]
        addresses, pick = [*map(torch.Tensor.data_ptr, tensors)], tuple
    elif options.dropout_p:
        tensors.append(seed := draw_seed(tensors[0].device))
        addresses.append(seed.data_ptr())

    if replay is not None and not needs_grad:
        results = replay(pick(addresses))
        o, lse = results["o"], results.get("lse")
    else:
        picked = pick(tensors)
        call = Call(dict(zip(names, picked)), options, integers)  # noqa: B905 (time)
        if replay is None:
            o, lse = route.attend(call)
        else:
            forward = partial(replay, pick(addresses))
            o, lse = autograd.apply_directly(forward, route.backward, call, *picked)
    return o if form is FOUR_AXES and not options.return_lse else returned(options, form, o, lse)


def _attend_first(
    route: Route,
    args: tuple[Any, ...],
    kwargs: Arguments,
    mods: Mods | None,
    key: Hashable,
    needs_grad: bool,
) -> Any:
    """Without autograd, results are allocated in the caller's shapes, which saves their views."""
    call, form = _checked(route, route.bind(args, kwargs), mods)
    tensors, options, integers = call
    if needs_dispatcher(tensors.values()):
        return returned(options, form, *route.attend(call))
    folded, left = (form, FOUR_AXES) if form.has_features and not needs_grad else (FOUR_AXES, form)
    # Views that were made with gradients off could not be changed in place with them on.
    with torch.no_grad() if needs_grad else nullcontext():
        first = route.first_forward(call, needs_grad, folded)
    results, replay = first or ({}, None)
    pick = _picker(call, _by_argument(args, kwargs, mods), replay is not None and not needs_grad)
    later = left if replay else form
    LAUNCHES.add(key, _WarmCall(replay, later, pick, tuple(tensors), options, integers))

    if first is None:
        return returned(options, form, *route.attend(call))
    if needs_grad:
        o, lse = autograd.apply_directly(results.copy, route.backward, call, *tensors.values())
        return returned(options, left, o, lse)
    return returned(options, left, results["o"], results.get("lse"))


def _attend_without_key(
    route: Route, args: tuple[Any, ...], kwargs: Arguments, mods: Mods | None
) -> Any:
    arguments = route.bind(args, kwargs)
    refuse_freed(arguments)  # before a cast or a copy reads one
    for tensor in mods.tensors if mods else ():
        refuse_freed({"a tensor that a mod captures": tensor})
    return attend_cold(route, arguments, mods)


def _checked(route: Route, arguments: Arguments, mods: Mods | None) -> tuple[Call, Form]:
    call, form = prepare(arguments, mods)
    route.check(call)
    return call, form


def _by_argument(args: tuple[Any, ...], kwargs: Arguments, mods: Mods | None) -> Tensors:
    """The caller's tensors, in the order of `describe`."""
    given = dict(zip(signatures.NAMES, args, strict=False)) | kwargs
    given |= captured_by(mods) if mods else {}
    return {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}


def _picker(call: Call, given: Tensors, takes_views: bool) -> Pick | None:
    """By name and not by identity, since a tensor that is given twice may later be two."""
    places = {argument: at for at, argument in enumerate(given)}
    sources = []
    for name, tensor in call.tensors.items():
        if name == "seed":
            sources.append(len(given))
            continue
        argument = ARGUMENT_OF.get(name, name)
        if argument == "cu_seqlens_kv" and argument not in given:
            argument = "cu_seqlens"
        source = given[argument]
        if tensor is not source and not (takes_views and tensor.data_ptr() == source.data_ptr()):
            return None
        sources.append(places[argument])
    return itemgetter(*sources)
