"""Checks the arguments that say where each sequence lies and how long it is."""

from typing import NamedTuple

import torch

from sdpa_graph.backends.torch_private import has_dispatch_mode, has_jit_trace
from sdpa_graph.pytorch.calls.call import Tensors
from sdpa_graph.pytorch.calls.checks import INTEGERS, check_tensor, checked_count, wrong_shape
from sdpa_graph.pytorch.calls.shapes import Scores
from sdpa_graph.pytorch.symbolic import certainly, minimum, presently

Bound = int | torch.Tensor | None

_VECTORS = ("cu_seqlens_kv", 1), ("seqlens_q", 0), ("seqlens_kv", 0)  # with entries past the batch


class Sequences(NamedTuple):
    seqlens_q: torch.Tensor | None
    seqlens_kv: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    cu_seqlens_kv: torch.Tensor | None
    max_seqlen: Bound
    max_seqlen_kv: Bound
    page_table: torch.Tensor | None

    def tensors(self, query: torch.Tensor, key: torch.Tensor) -> Tensors:
        """By their names in a call. `checked_scores` checks their sizes."""
        self._check_combination()
        tensors: Tensors = {}
        if (starts := self.cu_seqlens) is not None:
            tensors["cu_seqlens_q"] = _integers("cu_seqlens", starts, query)
        if self.page_table is not None:
            tensors["page_table"] = _integers("page_table", self.page_table, query)
        elif self.cu_seqlens_kv is not None:
            tensors["cu_seqlens_kv"] = _integers("cu_seqlens_kv", self.cu_seqlens_kv, query)
        elif starts is not None:
            if presently(key.shape[2] != query.shape[2]):
                raise ValueError(
                    f"key has {key.shape[2]} tokens and query has {query.shape[2]}, "
                    "so cu_seqlens cannot serve both: pass cu_seqlens_kv"
                )
            tensors["cu_seqlens_kv"] = starts
        for name, lengths in (("seqlens_q", self.seqlens_q), ("seqlens_kv", self.seqlens_kv)):
            if lengths is not None:
                tensors[name] = _integers(name, lengths, query)
        return tensors

    def longest(self, query: torch.Tensor, key: torch.Tensor, mask: object) -> tuple[int, int]:
        """The most queries and the most keys of a packed or paged sequence, or else 0."""
        queries = keys = 0
        if self.cu_seqlens is not None:
            queries = _at_most(known_bound("max_seqlen", self.max_seqlen), query.shape[2])
        bound = known_bound("max_seqlen_kv", self.max_seqlen_kv)
        if self.page_table is not None:
            if bound is None and self.max_seqlen_kv is not None:
                bound = _columns(mask)  # which are as many as the bound that cannot be read
            keys = _at_most(bound, _pages_a_sequence(self.page_table) * key.shape[2])
        elif self.cu_seqlens_kv is not None or self.max_seqlen_kv is not None:
            keys = _at_most(bound, key.shape[2])
        else:
            keys = queries
        return queries, keys

    def _check_combination(self) -> None:
        is_packed, is_paged = self.cu_seqlens is not None, self.page_table is not None
        if self.max_seqlen is not None and not is_packed:
            raise ValueError("max_seqlen is given without cu_seqlens")
        if self.max_seqlen_kv is not None and not (is_packed or is_paged):
            raise ValueError("max_seqlen_kv is given without cu_seqlens or page_table")
        if self.cu_seqlens_kv is not None and not is_packed:
            raise ValueError("cu_seqlens_kv is given without cu_seqlens")
        if is_paged and self.cu_seqlens_kv is not None:
            raise ValueError("cu_seqlens_kv is given with page_table: pass seqlens_kv instead")
        if is_paged and self.seqlens_kv is None:
            raise ValueError("page_table needs seqlens_kv, the number of keys in each sequence")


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


def _integers(name: str, tensor: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    check_tensor(name, tensor, INTEGERS, query.device)
    return tensor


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
