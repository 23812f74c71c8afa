"""Random inputs, laid out as a problem says, and the way back from a layout to a list of tokens."""

import copy
import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.bench.rows.problem import Problem
from sdpa_graph.bench.rows.storage import TOKEN_PORTS, storage_of
from sdpa_graph.nodes.dtypes import FP8_MAX, DataType

OPERANDS = "q", "k", "v", "dO"


class Inputs:
    """`tensors` is what entrants read. Operands are (batch or pages, heads, rows, features) there.

    `values` has the same operands as (tokens, heads, features), in bf16 and with no FP8 scale.
    """

    def __init__(
        self,
        problem: Problem,
        device: str,
        backend: str,
        values: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.problem, self.device, self.backend = problem, device, backend
        self._generator = torch.Generator(device).manual_seed(0)
        self.scales: dict[str, float] = {}  # of FP8 tensors, by lower-case name
        self.values = {
            x: self._rounded(x, values[x] if values else self._draw(x)) for x in OPERANDS
        }
        if problem.latent:
            self.values["v"] = self.values["k"][..., : problem.value_size]
        self.tensors = self._index_tensors() | self._option_tensors()
        self.tensors |= {port: self.stored(port, self.values[port]) for port in ("q", "dO")}
        self.store_cache()

    @property
    def learned(self) -> list[str]:
        """The tensors that have gradients."""
        p = self.problem
        return [
            *"qkv",
            *["bias"] * p.learned_bias,
            *["table"] * p.relative_bias,
            *["sinks"] * p.sinks,
        ]

    def copy_for(self, problem: Problem) -> Self:
        """The same numbers, with K and V in new memory, as `problem` lays them out."""
        other = copy.copy(self)
        other.problem, other.tensors = problem, dict(self.tensors)
        if not problem.page_size:
            other.tensors.pop("page_table", None)
        other.store_cache()
        return other

    def calibrate(self, name: str, amax: float) -> None:
        """Takes the largest power of two that keeps `amax` in range."""
        room = FP8_MAX[DataType.FP8_E4M3] / amax if amax else 1.0
        self.scales[name.lower()] = 2.0 ** math.floor(math.log2(room))

    def allocate(self, port: str, dtype: torch.dtype | None = None) -> Tensor:
        """Zeros. A packed tensor is one sequence of all the tokens."""
        storage = storage_of(self.problem, port)
        dims, dtype = storage.dims, dtype or torch_dtype(storage.dtype)
        if not storage.has_heads_innermost:
            return torch.zeros(dims, dtype=dtype, device=self.device)
        outer, rows = (1, storage.packed_tokens) if storage.packed_tokens else (dims[0], dims[2])
        zeros = torch.zeros(outer, rows, dims[1], dims[3], dtype=dtype, device=self.device)
        return zeros.transpose(1, 2)

    def stored(self, port: str, values: Tensor) -> Tensor:
        x, dtype = self.allocate(port, values.dtype), storage_of(self.problem, port).dtype
        x.transpose(1, 2)[self._places(port)] = values
        return (x.mul_(self.scales[port.lower()]) if dtype in FP8_MAX else x).to(torch_dtype(dtype))

    def unstored(self, port: str, x: Tensor) -> Tensor:
        """A peer may answer FP8 inputs in 16 bits, and then takes no scale."""
        values = x.bfloat16() / self.scales[port.lower()] if x.itemsize == 1 else x
        return values.transpose(1, 2)[self._places(port)]

    def _places(self, port: str) -> tuple[Tensor, Tensor]:
        """Each token's index on the first axis, and its row."""
        p, is_cache = self.problem, TOKEN_PORTS[port] in ("k", "v")
        side, count = ("kv", sum(p.key_lengths)) if is_cache else ("q", sum(p.query_lengths))
        token, starts = torch.arange(count, device=self.device), self.tensors[f"starts_{side}"]
        b = torch.searchsorted(starts, token, right=True) - 1
        row = token - starts[b]
        if is_cache and p.page_size:
            return self.tensors["page_table"][b, row // p.page_size], row % p.page_size
        return (torch.zeros_like(token), token) if p.packed else (b, row)

    def store_cache(self) -> None:
        p, k = self.problem, self.stored("k", self.values["k"])
        v = k[..., : p.value_size] if p.latent else self.stored("v", self.values["v"])
        self.tensors |= {"k": k, "v": v}

    def _draw(self, port: str) -> Tensor:
        p, (_, heads, _, features) = self.problem, storage_of(self.problem, port).dims
        dims = sum(p.key_lengths if port in ("k", "v") else p.query_lengths), heads, features
        return torch.randn(
            dims, generator=self._generator, dtype=torch.bfloat16, device=self.device
        )

    def _rounded(self, port: str, x: Tensor) -> Tensor:
        dtype = storage_of(self.problem, port).dtype
        if dtype not in FP8_MAX:
            return x.bfloat16()
        self.calibrate(port, x.abs().max().item())
        scale = self.scales[port.lower()]
        return (x * scale).to(torch_dtype(dtype)).bfloat16() / scale

    def _index_tensors(self) -> dict[str, Tensor]:
        p, lists = self.problem, dict[str, object]()
        for side, lengths in ("q", p.query_lengths), ("kv", p.key_lengths):
            lists |= {f"seq_len_{side}": lengths, f"starts_{side}": [0, *accumulate(lengths)]}
        if p.prefix_lm:
            lists["prefixes"] = p.prefix_lengths
        tensors = {name: torch.tensor(x) for name, x in lists.items()}
        if p.documents:
            ids = torch.repeat_interleave(torch.tensor(p.document_lengths))
            tensors["documents"] = ids.view(p.batch, -1)
        if p.page_size:  # scattered, as in a cache that has been in use
            is_used = (
                torch.arange(p.pages_a_sequence) * p.page_size < tensors["seq_len_kv"][:, None]
            )
            pages = torch.randperm(int(is_used.sum()), generator=torch.Generator().manual_seed(0))
            tensors["page_table"] = is_used.long().masked_scatter(is_used, pages)
        return {name: x.to(self.device, torch.int32) for name, x in tensors.items()}

    def _option_tensors(self) -> dict[str, Tensor]:
        p, generator = self.problem, self._generator
        wanted = {"bias": p.bias or p.learned_bias, "table": p.relative_bias, "sinks": p.sinks}
        tensors = {x: self.allocate(x).normal_(generator=generator) for x in wanted if wanted[x]}
        if p.sinks:  # near a row's log-sum-exp, so that leaving them out fails the check
            tensors["sinks"] = tensors["sinks"].flatten() + 3
        queries, keys = max(p.query_lengths), max(p.key_lengths)

        def ranks(*dims: int) -> Tensor:
            return torch.rand(dims, generator=generator, device=self.device) + 1

        if p.blocks_seen:  # a block sees itself, and others at random
            rank = ranks(p.heads, queries // p.block_size, keys // p.block_size)
            rank.diagonal(dim1=1, dim2=2).fill_(3)
            chosen = rank.topk(p.blocks_seen).indices
            tensors["blocks"] = torch.zeros_like(rank, dtype=torch.bool).scatter_(2, chosen, True)
        if p.top_k:  # among the keys so far, and then -1
            rank, chosen = ranks(queries, keys).tril_(keys - queries).topk(p.top_k)
            listed = torch.zeros(queries, keys, dtype=torch.bool, device=self.device)
            tensors["listed"] = listed.scatter_(1, chosen, rank > 0)
            tensors["key_indices"] = chosen.where(rank > 0, -1).int()
        return tensors
