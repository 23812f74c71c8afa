"""Attention and its gradients, step by step, while K and V go round the ring.

Partial results leave the kernels in fp32 and are summed in fp32, so each is rounded only once.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sdpa_graph.pytorch.calls.call import SAVED_RESULTS, SHIFTS, Call, Tensors, gradient_name
from sdpa_graph.pytorch.distributed.blocks import Block, Blocks, halves_of, keys_of
from sdpa_graph.pytorch.distributed.ring import Ring, Transfer
from sdpa_graph.pytorch.merge.ops import merge_with_residuals
from sdpa_graph.pytorch.ops import dispatch, launches


def forward(call: Call, ring: Ring) -> Tensors:
    blocks = Blocks(call, ring.rank, ring.size)
    if (only := _only_call(call, blocks, ring)) is not None:
        return dispatch.forward(only)

    merged: dict[int, Tensors] = {}
    for step, keys in enumerate(_keys_and_values(call, ring)):
        for block in blocks.at(step):
            found = dispatch.forward(blocks.call(block, keys, torch.float32))
            parts = (x.tensor_split(len(block.rows), 2) for x in found.values())
            for half, *results_of_half in zip(block.rows, *parts, strict=True):
                part = dict(zip(found, results_of_half, strict=True))
                if half in merged:
                    part = _merged([merged[half], part], call.options.backend)
                merged[half] = part

    results = launches.new_results(call, for_backward=True)
    for half, sums in merged.items():
        for name, result in results.items():
            halves_of(result, range(half, half + 1)).copy_(sums[name])
    return results


def _merged(parts: Sequence[Tensors], backend: str) -> Tensors:
    saved = merge_with_residuals([[x[name] for name in SAVED_RESULTS] for x in parts], backend)
    merged = dict(zip(SAVED_RESULTS, saved, strict=True))
    if SHIFTS[0] in parts[0]:
        shifts, totals = (torch.stack([part[name] for part in parts]) for name in SHIFTS)
        largest = shifts.amax(0)
        shares = (shifts - largest.masked_fill(largest.isneginf(), 0)).exp()
        merged |= zip(SHIFTS, (largest, (totals * shares).sum(0)), strict=True)
    return merged


def backward(call: Call, wanted: Sequence[str], ring: Ring) -> Tensors:
    """The sums of dK and dV follow their keys one step behind, and end at their owner."""
    blocks = Blocks(call, ring.rank, ring.size)
    if (only := _only_call(call, blocks, ring)) is not None:
        return dispatch.backward(only, wanted)

    sums = {name: _zeros_like(call.tensors[name]) for name in wanted}
    circulating = [name for name in ("k", "v") if name in wanted]
    amaxes: Tensors = {}
    arriving: Transfer | None = None
    for step, keys in enumerate(_keys_and_values(call, ring)):
        terms: list[tuple[Block, str, Tensor]] = []
        for block in blocks.at(step):
            part = blocks.call(block, keys, torch.float32)
            names = [name for name in wanted if name in part.tensors]
            found = dispatch.backward(part, names) if names else {}
            _keep_amaxes(amaxes, found)
            for name in names:
                if name in circulating and step > 0:
                    terms.append((block, name, found[gradient_name(name)]))
                else:
                    _add(sums[name], found[gradient_name(name)], name, block, blocks)
        if circulating and step > 0:
            # Only now are the earlier ranks' sums needed, so they had the whole step to come.
            so_far = arriving.wait() if arriving else [_zeros_like(sums[n]) for n in circulating]
            for block, name, term in terms:
                _add(so_far[circulating.index(name)], term, name, block, blocks)
            arriving = ring.pass_on(so_far)

    for name, of_other_ranks in zip(circulating, arriving.wait() if arriving else (), strict=False):
        sums[name] += of_other_ranks
    gradients = launches.empty_gradients(call, wanted)
    for name, total in sums.items():
        gradients[gradient_name(name)].copy_(total)
    return gradients | amaxes


def _only_call(call: Call, blocks: Blocks, ring: Ring) -> Call | None:
    """A ring of one may have a single block, and then nothing to sum."""
    if ring.size > 1 or len(own := blocks.at(0)) > 1:
        return None
    return blocks.call(own[0], keys_of(call), call.options.dtype)


def _keys_and_values(call: Call, ring: Ring) -> Iterator[Tensors]:
    """Each step's, with the next step's already under way."""
    held = keys_of(call)
    for _ in range(ring.size - 1):
        transfer = ring.pass_on(list(held.values()))
        yield held
        held = dict(zip(held, transfer.wait(), strict=True))
    yield held


def _add(total: Tensor, term: Tensor, name: str, block: Block, blocks: Blocks) -> None:
    """Adds a block's term to its place in the gradient of the tensor of that name."""
    if name == "mask":
        total = blocks.of_mask(total, block)
    elif name in ("q", "k", "v"):
        total = halves_of(total, block.rows if name == "q" else block.columns)
    total.add_(term)


def _zeros_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=torch.float32)


def _keep_amaxes(amaxes: Tensors, found: Tensors) -> None:
    for name, amax in found.items():
        if name.startswith("amax_"):
            amaxes[name] = torch.maximum(amaxes[name], amax) if name in amaxes else amax
