"""Allocates a call's results and runs its graphs: what the custom ops do on real tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

from sdpa_graph.backends.torch_interop import allocator
from sdpa_graph.pytorch.calls.call import (
    SAVED_RESULTS,
    Call,
    Tensors,
    gradient_name,
    has_listed_keys,
)
from sdpa_graph.pytorch.graphs import attention as graphs
from sdpa_graph.pytorch.ops import lengths, residuals
from sdpa_graph.pytorch.runtime.cache import CachedGraph, run
from sdpa_graph.pytorch.symbolic import presently

Outputs = tuple[torch.Tensor, ...]  # the SAVED_RESULTS, or only O and the log-sum-exp
RepeatedForward = Callable[[list[int]], Outputs]

_FORWARD, _BACKWARD = CachedGraph(graphs.forward), CachedGraph(graphs.backward)
_OF_QUERIES = ("q", "d_o", "d_lse")
_OPERANDS = (*_OF_QUERIES, "k", "v")


def named(results: Outputs) -> Tensors:
    return dict(zip(SAVED_RESULTS, results, strict=False))


def _empty_output(call: Call) -> torch.Tensor:
    """It has Q's order of axes, so that undoing a transposition copies nothing."""
    q, features = call.tensors["q"], call.tensors["v"].shape[3]
    if presently(features == q.shape[3]) and presently(q.stride(3) == 1):
        return torch.empty_like(q, dtype=call.options.dtype)
    order = (0, 2, 1, 3) if presently(q.stride(1) < q.stride(2)) else (0, 1, 2, 3)
    shape = *q.shape[:3], features
    return torch.empty_permuted(shape, order, dtype=call.options.dtype, device=q.device)


def empty_results(call: Call, for_backward: bool = False) -> Outputs:
    """Each has a storage of its own, as a trace expects."""
    o = _empty_output(call)
    lse = o.new_empty(o.shape[:3], dtype=torch.float32)
    return (o, lse, torch.empty_like(lse)) if for_backward else (o, lse)


def new_results(call: Call, for_backward: bool = False) -> Outputs:
    """`empty_results`, but a log-sum-exp that the caller is given has its residual with it."""
    if not call.options.returns_lse:
        return empty_results(call, for_backward)
    o = _empty_output(call)
    like = torch.empty(o.shape[:3], device="meta")
    lse = residuals.empty_lse(like.shape, like.stride(), allocator(o.get_device()))
    return o, lse, residuals.residual_of(lse)


def empty_gradients(call: Call, wanted: Sequence[str]) -> Tensors:
    tensors, gradients = call.tensors, {}
    for name in wanted:
        x, dtype = tensors[name], call.options.dtype if name in ("q", "k", "v") else None
        keeps_order = dtype is not None and presently(x.stride(3) == 1)
        layout = torch.preserve_format if keeps_order else torch.contiguous_format
        gradients[gradient_name(name)] = torch.empty_like(x, dtype=dtype, memory_format=layout)
    if "descale_q" in tensors:
        gradients["amax_dP"] = tensors["lse"].new_empty(())
    return gradients


def forward(call: Call, for_backward: bool = False) -> Outputs:
    results = new_results(call, for_backward)
    if not _has_queries(call):
        _clear(*results)
    else:
        tensors, options, integers = _fitted(
            call if _has_keys(call) else _with_one_hidden_key(call)
        )
        _FORWARD(options, _in_rows(tensors) | named(results), integers, options.backend)
    _require_no_rows(call, results)
    return results


def is_repeatable(call: Call) -> bool:
    """Whether `forward` neither copies, makes up nor reads any tensor."""
    is_plain = _has_queries(call) and _has_keys(call) and not _reads_lengths(call)
    return is_plain and _in_rows(call.tensors) is call.tensors


def repeated_forward(call: Call, results: Outputs, returned: Outputs) -> RepeatedForward:
    """A repeatable `forward`, for tensors with the same layouts.

    It takes their addresses, and gives O and the log-sum-exp the layouts that are `returned`.
    """
    tensors, options, integers = call
    if options.returns_lse:
        results = *results[:2], residuals.residual_of(results[1])
    launch = _FORWARD.launch_for(options, tensors | named(results), integers, options.backend)
    o_layout, lse_layout = ((tuple(x.shape), x.stride(), x.dtype) for x in returned[:2])
    has_residual, device = len(results) == len(SAVED_RESULTS), tensors["q"].get_device()

    def repeat(addresses: list[int]) -> Outputs:
        allocate = allocator(device)
        o = allocate(*o_layout)
        if options.returns_lse:
            lse = residuals.empty_lse(*lse_layout[:2], allocate)
            outputs: Outputs = o, lse, residuals.residual_of(lse)
        elif has_residual:
            outputs = o, allocate(*lse_layout), allocate(*lse_layout)
        else:
            outputs = o, allocate(*lse_layout)
        run(launch, [*addresses, *map(torch.Tensor.data_ptr, outputs)], device, allocate)
        return outputs

    return repeat


def _clear(o: torch.Tensor, lse: torch.Tensor, residual: torch.Tensor | None = None) -> None:
    o.zero_()
    lse.fill_(-math.inf)
    if residual is not None:
        residual.zero_()


def backward(call: Call, wanted: Sequence[str]) -> Tensors:
    gradients = empty_gradients(call, wanted)
    if not (_has_queries(call) and _has_keys(call)):
        for gradient in gradients.values():
            gradient.zero_()
        if "sinks" in wanted and _has_queries(call):
            gradients["d_sinks"] = backward(_with_one_hidden_key(call), ["sinks"])["d_sinks"]
        _require_no_rows(call, gradients.values())
        return gradients

    tensors, options, integers = _with_gradients(_fitted(call), gradients)
    _BACKWARD(options, tensors, integers, options.backend)
    if "page_table" in tensors:
        for name, pages in _of_keys(gradients).items():
            _add_to_pages(pages.zero_(), tensors[name], tensors["page_table"])
    return gradients


def backward_builder(call: Call, wanted: Sequence[str]) -> Callable[[], object]:
    """Builds, on any thread, the backward that a forward call is most likely to be followed by."""
    if not (_has_queries(call) and _has_keys(call)):
        return lambda: None
    results = named(empty_results(call, for_backward=True))
    call = call._replace(tensors=call.tensors | results | {"d_o": results["o"]})
    tensors, options, integers = _with_gradients(call, empty_gradients(call, wanted))
    return partial(_BACKWARD.launch_for, options, tensors, integers, options.backend)


def _with_gradients(call: Call, gradients: Tensors) -> Call:
    """As the backward graph takes it."""
    tensors, options, integers = call
    if "page_table" in tensors:
        results = gradients | {
            name: _unpaged_like(call, x) for name, x in _of_keys(gradients).items()
        }
    else:  # the tuned kernels compute all three
        unwanted = [name for name in "qkv" if gradient_name(name) not in gradients]
        results = empty_gradients(call, unwanted) | gradients
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    return Call(_in_rows(tensors) | results, options, integers)


def _has_queries(call: Call) -> bool:
    starts = call.tensors.get("cu_seqlens_q")
    if starts is not None and (call.integers[0] == 0 or len(starts) == 1):
        return False
    return call.tensors["q"].numel() > 0


def _has_keys(call: Call) -> bool:
    return call.tensors["k"].numel() > 0 and (call.integers[1] > 0 or not has_listed_keys(call))


def _require_no_rows(call: Call, results: Iterable[torch.Tensor]) -> None:
    """No graph sees the lengths of a side that has no rows, so they are checked here."""
    for side, has_rows in (("q", _has_queries(call)), ("kv", _has_keys(call))):
        if not has_rows and (factor := lengths.require_zero(call, side)) is not None:
            for x in results:
                x.mul_(factor)
            return


def _reads_lengths(call: Call) -> bool:
    """The reference back end holds as many scores as the bounds allow, and may synchronise."""
    tensors, backend = call.tensors, call.options.backend
    is_reference = backend == "reference" or (backend == "auto" and tensors["q"].is_cpu)
    return is_reference and ("cu_seqlens_q" in tensors or "page_table" in tensors)


def _fitted(call: Call) -> Call:
    return lengths.with_tight_bounds(call) if _reads_lengths(call) else call


def _with_one_hidden_key(call: Call) -> Call:
    """For rows that have nothing but their sinks: a graph has no empty axis."""
    tensors, (most_queries, *_) = call.tensors, call.integers
    q, starts = tensors["q"], tensors.get("cu_seqlens_q")
    batch = len(q) if starts is None else len(starts) - 1
    of_queries = (*_OF_QUERIES, *SAVED_RESULTS, "sinks", "seqlens_q", "cu_seqlens_q", "descale_q")
    kept = {name: tensors[name] for name in of_queries if name in tensors}
    kept |= {name: q.new_zeros((batch, 1, 1, tensors[name].shape[3])) for name in "kv"}
    kept["seqlens_kv"] = q.new_zeros(batch, dtype=torch.int32)
    return Call(kept, call.options._replace(dropout_p=0.0, mods=""), (most_queries, 0))


def _in_rows(tensors: Tensors) -> Tensors:
    """Copies an operand that does not lie in rows of its own, such as the gradient of a sum.

    The tuned kernels then take it, which saves far more than the copy costs. A cache may be huge.
    """
    for name in _OF_QUERIES if "page_table" in tensors else _OPERANDS:
        if name in tensors:
            stride = tensors[name].stride()
            if stride[2] == 0 or stride[3:] not in ((1,), ()):
                tensors = {**tensors, name: tensors[name].contiguous()}
    return tensors


def _of_keys(gradients: Tensors) -> Tensors:
    return {name: gradients[name] for name in ("d_k", "d_v") if name in gradients}


def _unpaged_like(call: Call, pages: torch.Tensor) -> torch.Tensor:
    batch, (_, heads, _, features) = len(call.tensors["page_table"]), pages.shape
    return pages.new_empty((batch, heads, call.integers[1], features), dtype=torch.float32)


def _add_to_pages(pages: torch.Tensor, rows: torch.Tensor, table: torch.Tensor) -> None:
    """Sequences may share a page. An entry that names no page has no gradient."""
    count, _, page_size, _ = pages.shape
    keys = torch.arange(rows.shape[2], device=rows.device)
    page = table[:, keys // page_size].long()
    exists = (page >= 0) & (page < count)
    terms = (rows.transpose(1, 2) * exists[..., None, None]).to(pages.dtype)
    place = page.clamp(0, count - 1), keys % page_size
    pages.transpose(1, 2).index_put_(place, terms, accumulate=True)
