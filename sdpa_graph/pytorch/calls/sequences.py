"""Checks the arguments that say where each sequence lies and how long it is."""

import torch

from sdpa_graph.backends.torch_private import has_dispatch_mode, has_jit_trace
from sdpa_graph.pytorch.calls.call import Tensors
from sdpa_graph.pytorch.calls.checks import INTEGERS, check_tensor, checked_count, wrong_shape
from sdpa_graph.pytorch.calls.options import SEQUENCE_OPTIONS
from sdpa_graph.pytorch.calls.shapes import Scores
from sdpa_graph.pytorch.signatures import Arguments
from sdpa_graph.pytorch.symbolic import certainly, minimum, presently

Bound = int | torch.Tensor | None

BOUNDS = ("max_seqlen", "max_seqlen_kv")
_ARGUMENTS = (*(option.argument for option in SEQUENCE_OPTIONS), *BOUNDS)
_VECTORS = ("cu_seqlens_kv", 1), ("seqlens_q", 0), ("seqlens_kv", 0)  # with entries past the batch


def add_sequences(tensors: Tensors, arguments: Arguments) -> tuple[int, int]:
    """Adds the SEQUENCE_OPTIONS that are given, whose sizes `checked_scores` checks.

    Returns the most queries and the most keys of a packed or paged sequence, or else 0.
    """
    for name in _ARGUMENTS:
        if arguments[name] is not None:
            break
    else:
        return 0, 0
    _check_combination(arguments)
    query, key = tensors["q"], tensors["k"]
    for option in SEQUENCE_OPTIONS:
        if (tensor := arguments[option.argument]) is not None:
            check_tensor(option.argument, tensor, option.dtypes, query.device)
            tensors[option.name] = tensor
    if "cu_seqlens_q" in tensors and "cu_seqlens_kv" not in tensors and "page_table" not in tensors:
        if presently(key.shape[2] != query.shape[2]):
            raise ValueError(
                f"key has {key.shape[2]} tokens and query has {query.shape[2]}, "
                "so cu_seqlens cannot serve both: pass cu_seqlens_kv"
            )
        tensors["cu_seqlens_kv"] = tensors["cu_seqlens_q"]
    return _longest(arguments, query, key)


def sides_are_alike(arguments: Arguments) -> bool:
    """Whether `cu_seqlens` alone describes the queries and the keys."""
    given = [x.argument for x in SEQUENCE_OPTIONS if arguments[x.argument] is not None]
    return given == ["cu_seqlens"]


def _check_combination(arguments: Arguments) -> None:
    is_packed, is_paged = arguments["cu_seqlens"] is not None, arguments["page_table"] is not None
    if arguments["max_seqlen"] is not None and not is_packed:
        raise ValueError("max_seqlen is given without cu_seqlens")
    if arguments["max_seqlen_kv"] is not None and not (is_packed or is_paged):
        raise ValueError("max_seqlen_kv is given without cu_seqlens or page_table")
    if arguments["cu_seqlens_kv"] is not None and not is_packed:
        raise ValueError("cu_seqlens_kv is given without cu_seqlens")
    if is_paged and arguments["cu_seqlens_kv"] is not None:
        raise ValueError("cu_seqlens_kv is given with page_table: pass seqlens_kv instead")
    if is_paged and arguments["seqlens_kv"] is None:
        raise ValueError("page_table needs seqlens_kv, the number of keys in each sequence")


def _longest(arguments: Arguments, query: torch.Tensor, key: torch.Tensor) -> tuple[int, int]:
    queries = 0
    if arguments["cu_seqlens"] is not None:
        queries = _at_most(known_bound("max_seqlen", arguments["max_seqlen"]), query.shape[2])
    given, table = arguments["max_seqlen_kv"], arguments["page_table"]
    bound = known_bound("max_seqlen_kv", given)
    if table is not None:
        if bound is None and given is not None:
            bound = _columns(arguments["attn_mask"])  # as many as the bound that cannot be read
        return queries, _at_most(bound, _pages_a_sequence(table) * key.shape[2])
    if arguments["cu_seqlens_kv"] is not None or given is not None:
        return queries, _at_most(bound, key.shape[2])
    return queries, queries


def known_bound(name: str, bound: Bound) -> int | None:
    """A bound only saves time, so it is None if a read would wait for a GPU or break a trace."""
    if not isinstance(bound, torch.Tensor):
        return None if bound is None else checked_count(name, bound)
    check_tensor(name, bound, INTEGERS)
    if bound.ndim != 0:
        raise wrong_shape(name, bound, "must be an int, or a tensor with no axes")
    if torch.compiler.is_compiling() or not bound.is_cpu or has_dispatch_mode() or has_jit_trace():
        return None
    return checked_count(name, bound.item())


def checked_scores(tensors: Tensors, integers: tuple[int, ...]) -> Scores:
    """The shape of a call's scores, with which its lengths, starts and pages must agree."""
    (batch, heads, queries, _), keys = tensors["q"].shape, tensors["k"].shape[2]
    if (starts := tensors.get("cu_seqlens_q")) is not None:
        if starts.ndim != 1 or certainly(starts.shape[0] == 0):
            raise wrong_shape("cu_seqlens", starts, "must be (sequences + 1,)")
        batch, queries = starts.shape[0] - 1, checked_count("max_seqlen", integers[0])
    if (table := tensors.get("page_table")) is not None:
        if certainly(_pages_a_sequence(table) == 0) or certainly(table.shape[0] != batch):
            raise wrong_shape("page_table", table, f"must be ({batch}, pages a sequence)")
    if starts is not None or table is not None:
        keys = checked_count("max_seqlen_kv", integers[1])
    for name, extra in _VECTORS:
        if (vector := tensors.get(name)) is not None:
            if vector.ndim != 1 or certainly(vector.shape[0] != batch + extra):
                raise wrong_shape(name, vector, f"must be ({batch + extra},)")
    return batch, heads, queries, keys


def _pages_a_sequence(table: torch.Tensor) -> int:
    return table.shape[1] if table.ndim == 2 else 0


def _columns(mask: object) -> int | None:
    if (keys := getattr(mask, "seq_len_kv", None)) is not None:
        return keys  # type: ignore[no-any-return]
    if isinstance(mask, torch.Tensor) and mask.ndim > 0 and not certainly(mask.shape[-1] == 1):
        return mask.shape[-1]
    return None


def _at_most(bound: int | None, capacity: int) -> int:
    return capacity if bound is None else minimum(bound, capacity)
