"""Holds results to attention in float64, written from CK's definitions and not from the graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sdpa_graph.bench.ck.data import Data
from sdpa_graph.bench.ck.problem import BiasKind, CkProblem, Mask, MaskKind

_BLOCK_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}


@dataclass
class Deviation:
    """Of one result. An element is wrong past `tolerance * (1 + |exact|)`."""

    largest: float = 0.0
    wrong: int = 0
    elements: int = 0

    def __add__(self, other: "Deviation") -> "Deviation":
        largest = max(self.largest, other.largest)
        return Deviation(largest, self.wrong + other.wrong, self.elements + other.elements)


def deviations(data: Data) -> Iterator[tuple[str, Deviation]]:
    """A block at a time, so a result's name comes many times."""
    problem = data.problem
    for b in range(problem.batch):
        for head in range(problem.key_heads):
            for port, got, exact in _blocks(data, b, head):
                gap = (got.double() - exact).abs().nan_to_num(math.inf, math.inf)
                wrong = int((gap > problem.tolerance * (1 + exact.abs())).sum())
                if gap.numel():
                    yield port, Deviation(gap.max().item(), wrong, gap.numel())


def _blocks(data: Data, b: int, head: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """(name, result, exact value) for the query heads that share one key head."""
    problem = data.problem
    group = problem.heads // problem.key_heads
    heads = slice(head * group, (head + 1) * group)
    queries, keys = problem.queries.lengths[b], problem.keys.lengths[b]
    k, v = (data.sequence(port, b)[head].double() for port in "kv")
    dk, dv, dtype = torch.zeros_like(k), torch.zeros_like(v), data.buffers["q"].dtype

    def part(port: str, rows: slice) -> Tensor:
        whole = data.sequence(port, b)
        return whole.expand(problem.heads, -1, -1)[heads, rows]

    block_rows = max(_BLOCK_ELEMENTS[data.device] // max(group * keys, 1), 1)
    for start in range(0, queries, block_rows):
        rows = slice(start, min(start + block_rows, queries))
        i = torch.arange(rows.start, rows.stop, device=k.device)[:, None]
        diagonal = i + (keys - queries) * problem.mask.is_bottom_right
        beyond = torch.arange(keys, device=k.device) - diagonal

        q = part("q", rows).double()
        s = problem.scale * q @ k.T
        if problem.bias.kind is BiasKind.ELEMENTWISE:
            s += part("bias", rows)
        elif problem.bias.kind is BiasKind.ALIBI:
            # Under a causal mask CK adds slope * j, which differs by a constant in each row.
            s -= s.new_tensor(problem.slopes[heads])[:, None, None] * beyond.abs()
        is_visible = _is_visible(problem.mask, beyond)
        p = s.masked_fill_(~is_visible, -math.inf).softmax(-1).masked_fill_(~is_visible, 0.0)
        gain = _dropout_gain(problem, part("rng_dump", rows)) if "rng_dump" in data.buffers else 1.0
        kept = p * gain
        yield "O", part("o", rows), kept @ v
        if problem.is_forward:
            continue

        # O is an input of the backward pass, and is taken as it was given.
        do = part("dO", rows).double()
        ds = (do @ v.T).mul_(gain).sub_((do * part("o", rows)).sum(-1, keepdim=True)).mul_(p)
        if problem.has_dbias:
            yield "dBias", part("dBias", rows), ds
        # CK's tolerances are set for a reference that rounds the operands of these products.
        kept, ds = (x.to(dtype).double() for x in (kept, problem.scale * ds))
        yield "dQ", part("dQ", rows), ds @ k
        dk += (ds.mT @ q).sum(0)
        dv += (kept.mT @ do).sum(0)
    if not problem.is_forward:
        yield "dK", data.sequence("dK", b)[head], dk
        yield "dV", data.sequence("dV", b)[head], dv


def _is_visible(mask: Mask, beyond: Tensor) -> Tensor:
    """`beyond` is how far each key lies past its query's diagonal."""
    if mask.kind is MaskKind.GENERIC:
        return (-mask.left < beyond) & (beyond < mask.right)
    return ((beyond >= -mask.left) | (mask.left < 0)) & ((beyond <= mask.right) | (mask.right < 0))


def _dropout_gain(problem: CkProblem, survives: Tensor) -> Tensor:
    """The mask is the forward pass's own, so the backward pass must reproduce it."""
    return survives.double() / (1 - problem.dropout.probability)
