"""Allocates the quantisers' results and runs their graphs, on real or meta tensors.

Keys are live as they are to attention: they exist, and the window of some query reaches them.
Neither are the rows that a call's "shown_q" and "shown_kv" leave out.
"""

from collections.abc import Iterable

import torch

from sdpa_graph.nodes.int8_attention import KEY_BLOCK
from sdpa_graph.pytorch.calls.call import Call, Tensors, changes_scores, has_masks
from sdpa_graph.pytorch.fp8.quantisers import graphs, row_dots
from sdpa_graph.pytorch.fp8.quantisers.graphs import result_name
from sdpa_graph.pytorch.fp8.quantisers.rows import TEMPLATES, Integers, Window
from sdpa_graph.pytorch.fp8.recipe import E4M3
from sdpa_graph.pytorch.runtime.cache import CachedGraph
from sdpa_graph.pytorch.symbolic import presently

_OPERANDS = CachedGraph("fp8_block_operands", graphs.operands)
_GRADIENT = CachedGraph("fp8_block_gradient", graphs.gradient)
_ROW_DOTS = CachedGraph("fp8_block_row_dots", row_dots.row_dots)

_LOCATORS = ("cu_seqlens_q", "seqlens_q", "cu_seqlens_kv", "seqlens_kv")
_SIDES = {"q": "q", "k": "kv", "v": "kv", "d_o": "q"}
_RESULTS = {
    "q": ("q", "q_descale", "score_offset"),
    "k": ("k", "k_descale"),
    "v": ("v", "v_descale"),
}
_OF_GRADIENT = ("d_o", "score_max", "score_sum_exp", "d_lse")


def empty_key_mean(call: Call) -> torch.Tensor:
    k = call.tensors["k"]
    return k.new_empty((_batch(call, "k"), k.shape[1], 1, k.shape[3]), dtype=torch.float32)


def key_mean(call: Call) -> torch.Tensor:
    """Of each sequence's live keys, or of an even sample of them. It is 0 where there are none."""
    mean = empty_key_mean(call)
    if not _has_rows(call, "k"):
        return mean.zero_()
    _run(_OPERANDS, call, "k", _inputs(call, ["k"]), {"key_mean": mean})
    return mean


def empty_quantised_operands(call: Call) -> Tensors:
    return _empty_operands(call) | {"key_mean": empty_key_mean(call)}


def quantised_operands(call: Call, mean: torch.Tensor | None = None) -> Tensors:
    """The operands of `SdpaInt8`, by port. A `mean` that is given is returned as "key_mean"."""
    results = _empty_operands(call)
    present = [name for name in _RESULTS if _has_rows(call, name)]
    outputs = {each: results[each] for name in present for each in _RESULTS[name]}
    for name in results.keys() - outputs.keys():
        results[name].zero_()
    inputs = _inputs(call, present)
    if mean is None and "k" in present:
        mean = outputs["key_mean"] = empty_key_mean(call)
    else:
        mean = inputs["key_mean"] = empty_key_mean(call).zero_() if mean is None else mean
    if present:
        _run(_OPERANDS, call, present[0], inputs, outputs)
    return results | {"key_mean": mean}


def empty_quantised_gradient(call: Call) -> Tensors:
    d_o = call.tensors["d_o"]
    names = ["dO_descale", *(name for name in _OF_GRADIENT[1:] if name in call.tensors)]
    names += ["row_dot"] if _keeps_row_dots(call) else []
    return {"d_o": _empty_like(d_o, E4M3)} | {name: _empty_rows(d_o) for name in names}


def quantised_gradient(call: Call) -> Tensors:
    """What `SdpaInt8Backward` takes of each row: dO and dLSE come divided by its weights' sum."""
    results = empty_quantised_gradient(call)
    if not _has_rows(call, "d_o"):
        return {name: x.zero_() for name, x in results.items()}
    given = [name for name in _OF_GRADIENT if name in call.tensors]
    of_rows = {name: x for name, x in results.items() if name != "row_dot"}
    _run(_GRADIENT, call, "d_o", _inputs(call, given), of_rows)
    if "row_dot" in results:
        factors = _inputs(call, ["o"]) | {"d_o": results["d_o"]}
        _run(_ROW_DOTS, call, "d_o", factors, {"row_dot": results["row_dot"]})
    return results


def _keeps_row_dots(call: Call) -> bool:
    """Where several kernels may read them, backward would keep them by the longest sequence."""
    tensors, options, _ = call
    are_shared = "sinks" in tensors or changes_scores(options) or options.is_partial
    return are_shared and "cu_seqlens_q" in tensors


def _run(graph: CachedGraph[Window], call: Call, of: str, given: Tensors, results: Tensors) -> None:
    """`of` names an operand that has rows."""
    tensors, options, _ = call
    given = given | {name: tensors[name] for name in _LOCATORS if name in tensors}
    shown = sorted({f"shown_{_SIDES[name]}" for name in given if name in _SIDES})
    given |= {name: tensors[name] for name in shown if name in tensors}
    given |= dict.fromkeys(TEMPLATES, given[of])
    given |= {result_name(name): x for name, x in results.items()}
    queries = _longest(call, "d_o" if of == "d_o" else "q")
    keys = 0 if of == "d_o" else _longest(call, "k")
    reach = options.left if options.bottom_right else options.right
    cuts_keys = reach is not None and reach < keys and not _sees_every_key(call, reach)
    integers = Integers(queries, keys, _batch(call, of), reach if reach and cuts_keys else 0)
    window = Window(cuts_keys, cuts_keys and options.bottom_right, has_masks(tensors, options))
    graph(window, given, integers, options.backend)


def _sees_every_key(call: Call, reach: int) -> bool:
    tensors = call.tensors
    q, kv = (tensors.get(f"seqlens_{x}", tensors.get(f"cu_seqlens_{x}")) for x in ("q", "kv"))
    return q is kv if q is not None else _longest(call, "k") <= _longest(call, "q") + reach


def _inputs(call: Call, names: Iterable[str]) -> Tensors:
    """A packed sequence is found by its rows' stride, so rows that share memory are copied."""
    inputs = {name: call.tensors[name].resolve_neg() for name in names}
    if "cu_seqlens_q" in call.tensors or "cu_seqlens_kv" in call.tensors:
        return {name: x if x.stride(2) else x.contiguous() for name, x in inputs.items()}
    return inputs


def _batch(call: Call, name: str) -> int:
    starts = call.tensors.get(f"cu_seqlens_{_SIDES[name]}")
    return call.tensors[name].shape[0] if starts is None else starts.shape[0] - 1


def _longest(call: Call, name: str) -> int:
    if f"cu_seqlens_{_SIDES[name]}" in call.tensors:
        return call.integers[_SIDES[name] == "kv"]
    return call.tensors[name].shape[2]


def _has_rows(call: Call, name: str) -> bool:
    return call.tensors[name].numel() > 0 and _batch(call, name) > 0 and _longest(call, name) > 0


def _empty_operands(call: Call) -> Tensors:
    q, k, v = (call.tensors[name] for name in "qkv")
    batch, blocks = _batch(call, "k"), (_longest(call, "k") + KEY_BLOCK - 1) // KEY_BLOCK
    return {
        "q": _empty_like(q, torch.int8),
        "k": _empty_like(k, torch.int8),
        "v": _empty_like(v, E4M3),
        "q_descale": _empty_rows(q),
        "score_offset": _empty_rows(q),
        "k_descale": k.new_empty((batch, k.shape[1], blocks, 1), dtype=torch.float32),
        "v_descale": v.new_empty((batch, v.shape[1], blocks, 1), dtype=torch.float32),
    }


def _empty_like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the same order of axes, which results and gradients then take too."""
    layout = torch.preserve_format if presently(x.stride(3) == 1) else torch.contiguous_format
    return torch.empty_like(x, dtype=dtype, memory_format=layout)


def _empty_rows(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape[:3], dtype=torch.float32)
