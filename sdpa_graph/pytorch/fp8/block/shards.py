"""Quantises a rank's shard once for the whole ring, so that K and V travel in 8 bits.

Each half is quantised by itself, since a block of the ring may take only one.
"""

from collections.abc import Sequence

import torch

from sdpa_graph.pytorch.calls.call import OF_KEYS, OF_QUERIES, Call, Tensors
from sdpa_graph.pytorch.distributed.blocks import Blocks
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.fp8 import quantisers
from sdpa_graph.pytorch.fp8.quantisers.rows import SHOWN
from sdpa_graph.pytorch.runtime.storage import in_memory


def quantised_operands(call: Call, ring: Ring) -> Tensors:
    halves = _halves(call, ring, "q", "k", "v")
    # A half's keys are live even where it has no query, so the two sides go apart.
    queries = [half.with_tensors({n: half.tensors[n][:, :, :0] for n in "kv"}) for half in halves]
    keys = [_keys_alone(half) for half in halves]
    if (seen := call.tensors.get("seen_kv")) is not None:
        keys = [_between(half, *seen[:, n]) for n, half in enumerate(keys)]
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
    shown = {name: call.tensors[name].chunk(2, 2) for name in SHOWN if name in call.tensors}
    halves = enumerate(Blocks(call, ring.rank, ring.size).halves())
    return [half.with_tensors({name: x[n] for name, x in shown.items()}) for n, half in halves]


def _keys_alone(half: Call) -> Call:
    """Its Q has a row for each key, and no heads."""
    return half.without("seqlens_q", "cu_seqlens_q").with_tensors({"q": half.tensors["k"][:, :0]})


def _between(keys: Call, first: torch.Tensor, stop: torch.Tensor) -> Call:
    """Only these are live: each has a query of its own, whose window is that one key."""
    k = keys.tensors["k"]
    lengths = keys.tensors.get("seqlens_kv", stop.new_full((len(k),), k.shape[2]))
    stop = stop.clamp(min=0).minimum(lengths)
    count = (stop - first.clamp(min=0)).clamp(min=0)
    keys = keys.with_tensors({"seqlens_q": count, "seqlens_kv": stop})
    return keys._replace(options=keys.options._replace(left=0, right=0, bottom_right=True))


def _mean_of_all_keys(halves: Sequence[Call], ring: Ring) -> torch.Tensor:
    """Every rank adds the same terms in the same order, and so has the same bits."""
    terms = []
    for half in halves:
        mean = quantisers.key_mean(half)
        live = half.tensors.get("seqlens_q", half.tensors.get("seqlens_kv"))
        count = torch.ones_like(mean) * (1 if live is None else live[:, None, None, None])
        if "shown_kv" in half.tensors:  # a hidden half has a mean of 0, which must not count
            count = count * mean.any(3, keepdim=True)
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
