"""Builds a call's backward beside its forward, so that their kernels compile at the same time."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import torch

from sdpa_graph.pytorch.calls.call import Call, Results
from sdpa_graph.pytorch.ops import dispatch, launches
from sdpa_graph.pytorch.ops.autograd import has_gradient

_MAX_KINDS = 512
_foreseen: set[Hashable] = set()


def attend(call: Call) -> Results:
    """`ops.attend`, for a call that may be the first of its kind."""
    tensors, options, _ = call
    has_kernels = options.backend != "reference" and (
        tensors["q"].is_cuda or options.backend == "interpreter"
    )
    if (
        not has_kernels
        or dispatch.needs_dispatcher(tensors.values())
        or not dispatch.is_recorded(tensors.values())
    ):
        return dispatch.attend(call)
    wanted = [
        name for name, x in tensors.items() if x.requires_grad and has_gradient(name, options)
    ]
    heads = (tensors[name].shape[1::2] for name in "qkv")
    kind = options, tuple(tensors), tuple(wanted), *heads
    if not wanted or kind in _foreseen:
        return dispatch.attend(call)
    if len(_foreseen) >= _MAX_KINDS:
        _foreseen.clear()
    _foreseen.add(kind)
    with ThreadPoolExecutor(1) as pool:
        with torch.no_grad():
            # An error is dropped here, since backward meets it again if it is ever called.
            pool.submit(launches.backward_builder(call, wanted))
        return dispatch.attend(call)
