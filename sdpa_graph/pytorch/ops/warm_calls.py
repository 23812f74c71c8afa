"""The warm path of `attention`: a call like an earlier one only allocates and launches.

Checking arguments and laying out results depend on the tensors' metadata and not on their contents,
and they take longer than the launch. So a first call only makes its `_WarmCall`, and then takes the
same path as every later one.
"""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from sdpa_graph.backends.torch_private import has_autocast, has_profiler
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch import signatures, tracing
from sdpa_graph.pytorch.calls.arguments import captured_by, prepare, prepare_tensors
from sdpa_graph.pytorch.calls.call import Call, Results, Tensors
from sdpa_graph.pytorch.calls.options import ARGUMENT_OF, Options
from sdpa_graph.pytorch.calls.seeds import draw_seed
from sdpa_graph.pytorch.calls.shapes import FOUR_AXES, Form
from sdpa_graph.pytorch.ops import autograd, dispatch, launches
from sdpa_graph.pytorch.ops.interception import needs_dispatcher, profiled
from sdpa_graph.pytorch.runtime.cache import LAUNCHES
from sdpa_graph.pytorch.runtime.storage import (
    FAR_FROM_NULL,
    PLAIN_TENSORS,
    has_memory,
    refuse_freed,
)
from sdpa_graph.pytorch.signatures import Arguments, bind
from sdpa_graph.pytorch.tracing import Mods

Pick = Callable[[list[torch.Tensor]], Collection[torch.Tensor]]

_NO_MODS = {"score_mod": None, "mask_mod": None}
_SCALARS = frozenset({bool, int, float, str})


class _WarmCall(NamedTuple):
    forward: launches.Forward
    form: Form | None  # what is left to do to its results
    # Takes the call's tensors from the caller's, which a seed follows. None if they must be made
    # anew: by a cast, a copy, or a view that autograd has to see.
    pick: Pick | None
    names: tuple[str, ...]
    options: Options
    integers: tuple[int, ...]


def attend(args: tuple[Any, ...], kwargs: Arguments) -> Results:
    """`args` starts with the operands. Nothing may be intercepting torch's ops."""
    if has_profiler():
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if tensors and not needs_dispatcher(tensors):
            return profiled(dispatch.FORWARD, tensors, _attend, args, kwargs)
    return _attend(args, kwargs)


def _attend(args: tuple[Any, ...], kwargs: Arguments) -> Results:
    mods = None
    score_mod, mask_mod = kwargs.get("score_mod"), kwargs.get("mask_mod")
    if (score_mod is not None or mask_mod is not None) and isinstance(args[0], torch.Tensor):
        mods, kwargs = tracing.trace(score_mod, mask_mod, args[0].device), kwargs | _NO_MODS
    warm: _WarmCall | None
    try:
        key, tensors, needs_grad = _describe(args, kwargs, mods)
        warm = LAUNCHES.get(key)
    except (RuntimeError, TypeError):  # a tensor that is not dense, or an argument with no hash
        key = warm = None
    if key is None:
        return _attend_without_key(args, kwargs, mods)

    if warm is None:
        call, form = prepare(bind(signatures.attention, args, kwargs), mods)
        if needs_dispatcher(call.tensors.values()) or not launches.is_one_launch(call):
            return form.restore(*dispatch.attend(call))
        warm = _warm_call(call, form, needs_grad, _by_argument(args, kwargs, mods))
        LAUNCHES.add(key, warm)
        picked: Collection[torch.Tensor] = call.tensors.values()
    elif warm.pick is None:
        picked = prepare_tensors(bind(signatures.attention, args, kwargs), mods).values()
    else:
        if warm.options.dropout_p:
            tensors.append(draw_seed(tensors[0].device))
        picked = warm.pick(tensors)

    addresses = [*map(torch.Tensor.data_ptr, picked)]
    if needs_grad:
        call = Call(dict(zip(warm.names, picked)), warm.options, warm.integers)  # noqa: B905 (time)
        forward = partial(warm.forward, addresses)
        o, lse = autograd.apply_directly(forward, dispatch.backward, call, *picked)
    else:
        results = warm.forward(addresses)
        o, lse = results["o"], results["lse"]
    return (o, lse) if warm.form is None else warm.form.restore(o, lse)


def _describe(
    args: tuple[Any, ...], kwargs: Arguments, mods: Mods | None
) -> tuple[Hashable, list[torch.Tensor], bool]:
    """All that `prepare` depends on, the tensors, and `needs_grad`.

    There is no key if some tensor needs the dispatcher to bring out its values.
    """
    facts: list[Any] = [len(args), *kwargs, has_autocast() and _autocast_types()]
    values, tensors = [*args, *kwargs.values()], []
    if mods is not None:
        values += mods.tensors
        facts += mods.program, *mods.integers
    for x in values:
        if x is None:
            facts.append(x)
        elif (kind := type(x)) in PLAIN_TENSORS:
            tensors.append(x)
            address = x.data_ptr()
            facts += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % VECTOR_BYTES
            if address <= FAR_FROM_NULL and not has_memory(x):
                return None, [], False
        elif kind in _SCALARS:  # 1, 1.0 and True are equal, but the checks tell them apart
            facts += kind, x
        elif isinstance(x, (tuple, list)):
            facts += (*map(type, x),), (*x,)
        elif isinstance(x, torch.Tensor):
            return None, [], False
        else:
            facts += kind, x
    facts.append(needs_grad := autograd.needs_grad(tensors))
    return tuple(facts), tensors, needs_grad


def _autocast_types() -> tuple[object, ...]:
    return tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")
    )


def _attend_without_key(args: tuple[Any, ...], kwargs: Arguments, mods: Mods | None) -> Results:
    arguments = bind(signatures.attention, args, kwargs)
    refuse_freed(arguments)  # before a cast or a copy reads one
    for tensor in mods.tensors if mods else ():
        refuse_freed({"a tensor that a mod captures": tensor})
    call, form = prepare(arguments, mods)
    return form.restore(*dispatch.attend(call))


def _by_argument(args: tuple[Any, ...], kwargs: Arguments, mods: Mods | None) -> Tensors:
    """The caller's tensors, in the order of `_describe`."""
    given = dict(zip(signatures.NAMES, args, strict=False)) | kwargs
    given |= captured_by(mods) if mods else {}
    return {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}


def _warm_call(call: Call, form: Form, needs_grad: bool, given: Tensors) -> _WarmCall:
    """Without autograd, results are allocated in the caller's shapes, which saves their views."""
    is_folded = form == FOUR_AXES or (form.has_features and not needs_grad)
    wanted = autograd.wanted_by(call) if needs_grad else ()
    forward = launches.prepared_forward(call, needs_grad, form if is_folded else FOUR_AXES, wanted)
    pick, names = _picker(call, given, takes_views=not needs_grad), tuple(call.tensors)
    return _WarmCall(forward, None if is_folded else form, pick, names, call.options, call.integers)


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
