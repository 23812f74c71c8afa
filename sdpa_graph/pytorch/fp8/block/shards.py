"""Quantises a rank's shard once for the whole ring, so that K and V travel in 8 bits.

Each half is quantised by itself, since a block of the ring may take only one.
"""

from collections.abc import Sequence

import torch

from sdpa_graph.pytorch.calls.call import OF_KEYS, OF_QUERIES, Call, Tensors
from sdpa_graph.pytorch.distributed.blocks import Blocks
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.fp8 import quantisers
from sdpa_graph.pytorch.runtime.storage import in_memory


def quantised_operands(call: Call, ring: Ring) -> Tensors:
    halves = _halves(call, ring, "q", "k", "v")
    queries = [_emptied(half, "k", "v") for half in halves]
    # A half's keys are live even where it has no query, so the two sides go apart.
    keys = [_emptied(half, "q").without("seqlens_q", "cu_seqlens_q") for half in halves]
    operands = {"key_mean": (mean := _mean_of_all_keys(keys, ring))}
    for side, names in ((queries, OF_QUERIES), (keys, OF_KEYS)):
        parts = [quantisers.quantised_operands(half, mean) for half in side]
        operands |= _joined(parts, names, call.tensors)
    return operands


def quantised_gradient(call: Call, ring: Ring) -> Tensors:
    parts = [quantisers.quantised_gradient(half) for half in _halves(call, ring, "d_o")]
    return _joined(parts, OF_QUERIES, call.tensors)


def _halves(call: Call, ring: Ring, *operands: str) -> list[Call]:
    call = call.with_tensors({name: in_memory(call.tensors[name]) for name in operands})
    return Blocks(call, ring.rank, ring.size).halves()


def _emptied(call: Call, *names: str) -> Call:
    return call.with_tensors({name: call.tensors[name][:, :, :0] for name in names})


def _mean_of_all_keys(halves: Sequence[Call], ring: Ring) -> torch.Tensor:
    """Every rank adds the same terms in the same order, and so has the same bits."""
    terms = []
    for half in halves:
        mean, lengths = quantisers.key_mean(half), half.tensors.get("seqlens_kv")
        count = torch.ones_like(mean) * (1 if lengths is None else lengths[:, None, None, None])
        terms.append(torch.stack([mean * count, count]))
    total, count = torch.stack(ring.gather(terms[0] + terms[1])).sum(0).unbind()
    return total / count.clamp(min=1)


def _joined(parts: Sequence[Tensors], names: Sequence[str], wide: Tensors) -> Tensors:
    """An operand keeps its order of axes, which results and gradients then take too."""
    joined = {}
    for name in filter(parts[0].__contains__, names):
        out = torch.empty_like(wide[name], dtype=parts[0][name].dtype) if name in wide else None
        joined[name] = torch.cat([part[name] for part in parts], 2, out=out)
    return joined
