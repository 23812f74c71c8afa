"""Repeats a function's allocations and launches, without the Python that chose them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from sdpa_graph.backends.torch_interop import allocator
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.calls.call import Call, Tensors
from sdpa_graph.pytorch.runtime.cache import LAUNCH_LOG, LAUNCHES, key_of
from sdpa_graph.pytorch.runtime.planning import Launch

Replay = Callable[[list[int]], Tensors]  # of the addresses of a call's tensors


def replayed(function: Callable[[Call], Tensors], call: Call) -> Tensors:
    """`function(call)`, which must leave a result to its graphs once it gives it to one.

    What it does may depend on the tensors' metadata and on which of them are one, and no more.
    """
    key, addresses = key_of(call.tensors, [function, call.options, call.integers])
    if key is None:
        return function(call)
    key = key, *map(addresses.index, addresses)
    replay: Replay | None = LAUNCHES.get(key)
    if replay is not None:
        return replay(addresses)
    log: list[tuple[Launch, Mapping[str, torch.Tensor]]] = []
    token = LAUNCH_LOG.set(log)
    try:
        results = function(call)
    finally:
        LAUNCH_LOG.reset(token)

    places = {id(x): n for n, x in enumerate([*call.tensors.values(), *results.values()])}
    launched = {id(x) for _, tensors in log for x in tensors.values()}
    # Or else it has copied an input, or filled a result itself.
    if {*map(id, results.values())} <= launched <= places.keys():
        steps = [(launch, [places[id(x)] for x in given.values()]) for launch, given in log]
        likes = {name: (tuple(x.shape), x.stride(), x.dtype) for name, x in results.items()}
        LAUNCHES.add(key, partial(_replay, steps, likes))
    return results


def _replay(
    steps: Sequence[tuple[Launch, Sequence[int]]],
    likes: Mapping[str, tuple[Shape, Shape, torch.dtype]],
    addresses: list[int],
) -> Tensors:
    allocate = allocator(steps[0][0].call.device)
    results = {name: allocate(*like) for name, like in likes.items()}
    addresses += map(torch.Tensor.data_ptr, results.values())
    for launch, places in steps:
        launch.run([addresses[place] for place in places], allocate)
    return results
