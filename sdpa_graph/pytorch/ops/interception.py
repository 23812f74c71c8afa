"""Whether a call must cross a custom op. Plain eager calls skip the dispatcher to save time."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch

from sdpa_graph.backends.torch_private import (
    has_dispatch_mode,
    has_func_transform,
    has_function_mode,
    has_jit_trace,
    has_profiler,
    is_fake,
    profiler_event,
)
from sdpa_graph.pytorch.ops import flops
from sdpa_graph.pytorch.runtime.recording import RECORDINGS
from sdpa_graph.pytorch.runtime.storage import PLAIN_TENSORS, has_memory

Result = TypeVar("Result")


def is_intercepted() -> bool:
    """Whether a compiler, a tracer or a mode is watching torch's ops."""
    return bool(
        torch.compiler.is_compiling()
        or has_dispatch_mode()
        or has_function_mode()
        or has_func_transform()
        or has_jit_trace()
    )


def needs_dispatcher(tensors: Collection[torch.Tensor]) -> bool:
    """Whether anything could tell a direct launch from a call of the op."""
    if is_intercepted():
        if torch.compiler.is_compiling():
            if _is_compiled_dry_run(tensors):
                from sdpa_graph.pytorch.ops.dry_runs import keep_ops

                keep_ops()
            return True
        flops.inform_running_counters()
        return not _is_dry_run(tensors)
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_neg():  # whose memory holds the negatives
            return True
        if not has_memory(tensor):
            return not _is_dry_run(tensors)
    return tensor.is_meta


def _is_dry_run(tensors: Collection[torch.Tensor]) -> bool:
    """Recorded meta tensors go the way of real ones, as an op saves more and has other kernels.

    A function mode is no obstacle, since `torch.device("meta")` is one.
    """
    if not RECORDINGS or has_dispatch_mode() or has_func_transform() or has_jit_trace():
        return False
    return all(type(x) in PLAIN_TENSORS and x.is_meta for x in tensors)


def _is_compiled_dry_run(tensors: Collection[torch.Tensor]) -> bool:
    """Dynamo guards what is read, so a frame of real tensors must not reach RECORDINGS."""
    is_meta = any(x.is_meta for x in tensors)
    return torch.compiler.is_dynamo_compiling() and is_meta and len(RECORDINGS) > 0


def profiled(
    op: str, tensors: Iterable[torch.Tensor], run: Callable[..., Result], *arguments: Any
) -> Result:
    """`run(*arguments)`, which skips the dispatcher, with the event that `op` would have had."""
    if not has_profiler():
        return run(*arguments)
    with profiler_event(op, list(tensors)):
        return run(*arguments)


def define_op(name: str, run: Callable[..., Any], fake: Callable[..., Any], **details: Any) -> Any:
    """While a recording is open, meta tensors take `run`, whose graphs then only note the call."""

    def without_data(*arguments: Any) -> Any:
        return (run if RECORDINGS and not _has_fake(arguments) else fake)(*arguments)

    op = torch.library.custom_op(name, run, **{"mutates_args": (), **details})
    op.register_fake(without_data)
    return op


def _has_fake(arguments: Iterable[object]) -> bool:
    return any(_has_fake(x) if isinstance(x, list) else is_fake(x) for x in arguments)
