"""What a warm call is known by: the caller's own arguments, less the tensors' contents."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from sdpa_graph.backends.torch_private import has_autocast
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.sequences import BOUNDS, known_bound
from sdpa_graph.pytorch.ops import autograd
from sdpa_graph.pytorch.runtime.storage import FAR_FROM_NULL, PLAIN_TENSORS, has_memory
from sdpa_graph.pytorch.signatures import Arguments
from sdpa_graph.pytorch.tracing import Mods

_SCALARS = frozenset({bool, int, float, str})


def operands_first(
    signature: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments
) -> tuple[Any, ...]:
    """Takes those that were given by keyword out of `kwargs`."""
    signature(*args, **kwargs)  # which refuses a call that lacks one
    return (*args, *[kwargs.pop(name) for name in signatures.NAMES[len(args) : 3]])


def read_bounds(kwargs: Arguments) -> None:
    """A warm call is known by its tensors' metadata, so a number must not stay inside one."""
    for name in BOUNDS:
        bound = kwargs.get(name)
        if bound is not None and type(bound) is not int:
            known = known_bound(name, bound)
            kwargs[name] = bound if known is None else known


def describe(
    route: Hashable, args: tuple[Any, ...], kwargs: Arguments, mods: Mods | None
) -> tuple[Hashable, list[torch.Tensor], list[int], bool]:
    """All that `prepare` depends on, the tensors, their addresses, and `needs_grad`.

    There is no key if some tensor needs the dispatcher to bring out its values.
    """
    facts: list[Any] = [route, len(args), *kwargs, has_autocast() and _autocast_types()]
    values, tensors, addresses = [*args, *kwargs.values()], [], []
    if mods is not None:
        values += mods.tensors
        facts += mods.program, *mods.integers
    for x in values:
        if x is None:
            facts.append(x)
        elif (kind := type(x)) in PLAIN_TENSORS:
            tensors.append(x)
            addresses.append(address := x.data_ptr())
            facts += x.dtype, x.shape, x.stride(), x.device, x.is_neg(), address % VECTOR_BYTES
            if address <= FAR_FROM_NULL and not has_memory(x):
                return None, [], [], False
        elif kind in _SCALARS:  # 1, 1.0 and True are equal, but the checks tell them apart
            facts += kind, x
        elif isinstance(x, (tuple, list)):
            facts += (*map(type, x),), (*x,)
        elif isinstance(x, torch.Tensor):
            return None, [], [], False
        else:
            facts += kind, x
    facts.append(needs_grad := autograd.needs_grad(tensors))
    return tuple(facts), tensors, addresses, needs_grad


def _autocast_types() -> tuple[object, ...]:
    return tuple(
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cuda", "cpu")
    )
