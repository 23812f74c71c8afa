"""Allocates a call's results and runs its graphs: what the custom ops do on real tensors."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from sdpa_graph.backends.torch_interop import allocator_beside
from sdpa_graph.pytorch.calls.call import (
    OF_KEYS,
    OF_QUERIES,
    SAVED_RESULTS,
    SHIFTS,
    Call,
    Tensors,
    changes_scores,
    gradient_name,
    has_int8_scores,
    has_listed_keys,
)
from sdpa_graph.pytorch.calls.options import EXTRA_KEYS
from sdpa_graph.pytorch.calls.shapes import FOUR_AXES, Form
from sdpa_graph.pytorch.graphs import attention as graphs
from sdpa_graph.pytorch.graphs.declarations import GraphCall
from sdpa_graph.pytorch.ops import lengths, residuals
from sdpa_graph.pytorch.runtime.cache import LAUNCHES, CachedGraph, Launched, key_of
from sdpa_graph.pytorch.runtime.planning import Launch
from sdpa_graph.pytorch.runtime.replay import Replay, forbid_replay, is_logged, replay_of
from sdpa_graph.pytorch.symbolic import presently

_FORWARD = CachedGraph("attention", graphs.forward)
_BACKWARD = CachedGraph("attention_backward", graphs.backward)
_QUERY_OPERANDS = ("q", "d_o", "d_lse")
_OPERANDS = (*_QUERY_OPERANDS, "k", "v")


def result_names(call: Call, for_backward: bool) -> tuple[str, ...]:
    """What forward gives. With INT8 scores, only a caller has a use for the log-sum-exp."""
    return_lse = call.options.return_lse
    if has_int8_scores(call.tensors):
        return (SAVED_RESULTS if return_lse else ("o",)) + (SHIFTS if for_backward else ())
    return SAVED_RESULTS if for_backward or return_lse else SAVED_RESULTS[:2]


def _empty_output(call: Call) -> torch.Tensor:
    """It has Q's order of axes, so that undoing a transposition copies nothing."""
    q, features = call.tensors["q"], call.tensors["v"].shape[3]
    if presently(features == q.shape[3]) and presently(q.stride(3) == 1):
        return torch.empty_like(q, dtype=call.options.dtype)
    order = (0, 2, 1, 3) if presently(q.stride(1) < q.stride(2)) else (0, 1, 2, 3)
    shape = *q.shape[:3], features
    return torch.empty_permuted(shape, order, dtype=call.options.dtype, device=q.device)


def empty_results(call: Call, for_backward: bool = False) -> Tensors:
    """Each has a storage of its own, as a trace expects."""
    o, (_, *of_rows) = _empty_output(call), result_names(call, for_backward)
    return {"o": o} | {name: o.new_empty(o.shape[:3], dtype=torch.float32) for name in of_rows}


def new_results(call: Call, for_backward: bool = False) -> Tensors:
    """`empty_results`, but a log-sum-exp that the caller is given has its residual with it."""
    results = empty_results(call, for_backward)
    if call.options.return_lse:
        like = results["lse"]
        lse = residuals.empty_lse(like.shape, like.stride(), allocator_beside(like))
        results |= {"lse": lse, "lse_residual": residuals.residual_of(lse)}
    return results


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


def forward(call: Call, for_backward: bool = False) -> Tensors:
    """The results that `result_names` lists."""
    key, addresses = key_of(call.tensors, [call.options, call.integers, for_backward])
    run: Replay | None = None if is_logged() else LAUNCHES.get(key)
    if run is None:
        if key is None or is_logged() or not is_one_launch(call):
            return _unprepared_forward(call, for_backward)
        LAUNCHES.add(key, run := prepared_forward(call, for_backward))
    return run(addresses)


def _unprepared_forward(call: Call, for_backward: bool) -> Tensors:
    results = new_results(call, for_backward)
    if not _has_queries(call):
        _clear(results)
    else:
        tensors, options, integers = _fitted(
            call if _has_keys(call) else _with_one_hidden_key(call)
        )
        _FORWARD(options, _in_rows(tensors) | results, integers, options.backend)
    _require_no_rows(call, results.values())
    return results


def is_one_launch(call: Call) -> bool:
    """Whether `forward` neither copies, makes up nor reads any tensor."""
    is_plain = _has_queries(call) and _has_keys(call) and not _reads_lengths(call)
    return is_plain and _in_rows(call.tensors) is call.tensors


def prepared_forward(
    call: Call, for_backward: bool, form: Form = FOUR_AXES, wanted: Sequence[str] = ()
) -> Replay:
    """For a call that `is_one_launch`, and any other whose tensors have the same metadata.

    Its results are in that form already. `wanted` is what a backward is likely to ask for.
    """
    results = new_results(call, for_backward)
    launch = _planned_forward(call, results, wanted)
    launched = Launched(launch, call.tensors | results)
    return replay_of(call.tensors, [launched], in_form(form, results))


def in_form(form: Form, results: Tensors) -> Tensors:
    """Views of a forward's results, in the caller's shapes. The form must have features."""
    if form == FOUR_AXES:
        return results
    return {name: form.restore_output(x) for name, x in results.items()}


def _planned_forward(call: Call, results: Tensors, wanted: Sequence[str]) -> Launch:
    """If it has to compile, the backward that is most likely to follow compiles beside it."""
    tensors, options, integers = call
    own = _FORWARD.describe(options, tensors | results, integers, options.backend)
    if not wanted:
        return _FORWARD.plan(own)
    with ThreadPoolExecutor(1) as pool:
        # An error is dropped here, since backward meets it again if it is ever called.
        return _FORWARD.plan(
            own, lambda: pool.submit(_BACKWARD.plan, _likely_backward(call, results, wanted))
        )


def _likely_backward(call: Call, results: Tensors, wanted: Sequence[str]) -> GraphCall:
    call = call._replace(tensors=call.tensors | results | {"d_o": results["o"]})
    tensors, options, integers = _with_gradients(call, empty_gradients(call, wanted))
    return _BACKWARD.describe(options, tensors, integers, options.backend)


def _clear(results: Tensors) -> None:
    for name, x in results.items():
        x.fill_(-math.inf if name in ("lse", "score_max") else 0)


def backward(call: Call, wanted: Sequence[str]) -> Tensors:
    gradients = empty_gradients(call, wanted)
    if not (_has_queries(call) and _has_keys(call)):
        for gradient in gradients.values():
            gradient.zero_()
        if _has_queries(call) and (of_rows := [name for name in wanted if name in EXTRA_KEYS]):
            found = backward(_with_one_hidden_key(call), of_rows)
            gradients |= {name: found[name] for name in map(gradient_name, of_rows)}
        _require_no_rows(call, gradients.values())
        return gradients

    tensors, options, integers = _with_gradients(_fitted(call), gradients)
    _BACKWARD(options, tensors, integers, options.backend)
    if "page_table" in tensors:
        for name, pages in _of_keys(gradients).items():
            _add_to_pages(pages.zero_(), tensors[name], tensors["page_table"])
    return gradients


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
    if has_int8_scores(tensors) and "cu_seqlens_q" in tensors and changes_scores(options):
        results["row_sums"] = torch.empty_like(tensors["dO_descale"])  # packed, unlike workspace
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
    if "cu_seqlens_q" not in tensors and "page_table" not in tensors:
        return False
    q = tensors["q"]
    return q.is_cpu if backend == "auto" else backend == "reference" and not q.is_meta


def _fitted(call: Call) -> Call:
    if not _reads_lengths(call):
        return call
    forbid_replay()
    return lengths.with_tight_bounds(call)


def _with_one_hidden_key(call: Call) -> Call:
    """For rows that have nothing but their sinks: a graph has no empty axis."""
    tensors, (most_queries, *_) = call.tensors, call.integers
    q, starts = tensors["q"], tensors.get("cu_seqlens_q")
    batch = len(q) if starts is None else len(starts) - 1
    of_queries = (*OF_QUERIES, *EXTRA_KEYS, "seqlens_q", "cu_seqlens_q", "descale_q")
    kept = {name: tensors[name] for name in of_queries if name in tensors}
    for name in (*OF_KEYS, "key_mean"):
        if name in tensors:
            kept[name] = tensors[name].new_zeros((batch, 1, 1, tensors[name].shape[3]))
    kept["seqlens_kv"] = q.new_zeros(batch, dtype=torch.int32)
    return Call(kept, call.options._replace(dropout_p=0.0, mods=""), (most_queries, 0))


def _in_rows(tensors: Tensors) -> Tensors:
    """Copies an operand that does not lie in rows of its own, such as the gradient of a sum.

    The tuned kernels then take it, which saves far more than the copy costs. A cache may be huge.
    """
    for name in _QUERY_OPERANDS if "page_table" in tensors else _OPERANDS:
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
