"""Checks the arguments that say where each sequence lies and how long it is."""

from typing import NamedTuple

import torch

from sdpa_graph.pytorch.call import Tensors
from sdpa_graph.pytorch.checks import INTEGERS, check_tensor, checked_count, wrong_shape


class Sequences(NamedTuple):
    seqlens_q: torch.Tensor | None
    seqlens_kv: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    cu_seqlens_kv: torch.Tensor | None
    max_seqlen: int | None
    max_seqlen_kv: int | None
    page_table: torch.Tensor | None

    def checked(self, query: torch.Tensor, key: torch.Tensor) -> tuple[Tensors, int, int, int]:
        """Their tensors by name, the batch size, and the most queries and keys (or else 0)."""
        self._check_combination()
        tensors: Tensors = {}
        batch, most_queries, most_keys = query.shape[0], 0, 0
        if (starts := self.cu_seqlens) is not None:
            check_tensor("cu_seqlens", starts, INTEGERS, query.device)
            if starts.ndim != 1 or starts.shape[0] == 0:
                raise wrong_shape("cu_seqlens", starts, "must be (sequences + 1,)")
            tensors["cu_seqlens_q"], batch = starts, starts.shape[0] - 1
            most_queries = _bound("max_seqlen", self.max_seqlen, query.shape[2])

        if (table := self.page_table) is not None:
            check_tensor("page_table", table, INTEGERS, query.device)
            if table.ndim != 2 or table.shape[0] != batch or table.shape[1] == 0:
                raise wrong_shape("page_table", table, f"must be ({batch}, pages a sequence)")
            tensors["page_table"] = table
            most_keys = _bound("max_seqlen_kv", self.max_seqlen_kv, table.shape[1] * key.shape[2])
        elif self.cu_seqlens_kv is not None:
            tensors["cu_seqlens_kv"] = _vector(
                "cu_seqlens_kv", self.cu_seqlens_kv, batch + 1, query
            )
            most_keys = _bound("max_seqlen_kv", self.max_seqlen_kv, key.shape[2])
        elif starts is not None:
            if key.shape[2] != query.shape[2]:
                raise ValueError(
                    f"key has {key.shape[2]} tokens and query has {query.shape[2]}, "
                    "so cu_seqlens cannot serve both: pass cu_seqlens_kv"
                )
            tensors["cu_seqlens_kv"], most_keys = starts, most_queries
            if self.max_seqlen_kv is not None:
                most_keys = _bound("max_seqlen_kv", self.max_seqlen_kv, key.shape[2])

        for name, lengths in (("seqlens_q", self.seqlens_q), ("seqlens_kv", self.seqlens_kv)):
            if lengths is not None:
                tensors[name] = _vector(name, lengths, batch, query)
        return tensors, batch, most_queries, most_keys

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


def _vector(name: str, tensor: torch.Tensor, size: int, query: torch.Tensor) -> torch.Tensor:
    check_tensor(name, tensor, INTEGERS, query.device)
    if tensor.ndim != 1 or tensor.shape[0] != size:
        raise wrong_shape(name, tensor, f"must be ({size},)")
    return tensor


def _bound(name: str, given: int | None, capacity: int) -> int:
    return capacity if given is None else min(checked_count(name, given), capacity)
