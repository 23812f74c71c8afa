"""Attention in float64, written from CK's definitions and not from the graph."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sdpa_graph.bench.ck.graphs import Buffers

_BLOCK_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}


def compared_blocks(data: Buffers, b: int, head: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """(name, result, exact value), for one sequence and the query heads that share one key head."""
    p, group = data.problem, data.problem.h // data.problem.h_k
    heads, queries, keys = slice(head * group, (head + 1) * group), p.s[b], p.s_k[b]
    k, v = (data.sequence(port, b)[head].double() for port in "kv")
    dk, dv, (kind, left, right) = torch.zeros_like(k), torch.zeros_like(v), p.mask

    def part(port: str, rows: slice) -> Tensor:
        return data.sequence(port, b).expand(p.h, -1, -1)[heads, rows]

    block_rows = max(_BLOCK_ELEMENTS[data.device] // max(group * keys, 1), 1)
    for start in range(0, queries, block_rows):
        rows = slice(start, min(start + block_rows, queries))
        i = torch.arange(rows.start, rows.stop, device=k.device)[:, None]
        # How far each key lies past its query's diagonal.
        beyond = torch.arange(keys, device=k.device) - i - (keys - queries) * p.is_bottom_right
        is_hidden = ((beyond < -left) & (left >= 0)) | ((beyond > right) & (right >= 0))
        if kind == "g":
            is_hidden = (beyond <= -left) | (beyond >= right)

        q = part("q", rows).double()
        s = p.scale * q @ k.T
        if p.bias.kind == "e":
            s += part("bias", rows)
        elif p.bias.kind == "a":
            # Under a causal mask CK adds slope * j, which differs by a constant in each row.
            s -= s.new_tensor(p.slopes[heads])[:, None, None] * beyond.abs()
        weights = s.masked_fill_(is_hidden, -math.inf).softmax(-1).masked_fill_(is_hidden, 0.0)
        # Dropout's mask is the forward pass's own, so the backward pass must reproduce it.
        gain = part("rng_dump", rows).double() / (1 - p.p_drop) if p.p_drop else 1.0
        kept = weights * gain
        yield "O", part("o", rows), kept @ v
        if p.is_forward:
            continue

        # O is an input of the backward pass, and is taken as it was given.
        do = part("dO", rows).double()
        ds = (do @ v.T).mul_(gain).sub_((do * part("o", rows)).sum(-1, keepdim=True)).mul_(weights)
        if p.dbias:
            yield "dBias", part("dBias", rows), ds
        # CK's tolerances are set for a reference that rounds the operands of these products.
        kept, ds = (x.to(data["q"].dtype).double() for x in (kept, p.scale * ds))
        yield "dQ", part("dQ", rows), ds @ k
        dk += (ds.mT @ q).sum(0)
        dv += (kept.mT @ do).sum(0)
    if not p.is_forward:
        yield "dK", data.sequence("dK", b)[head], dk
        yield "dV", data.sequence("dV", b)[head], dv
