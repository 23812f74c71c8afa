"""Finds arguments that differ between ranks, which would hang a ring or corrupt its results."""

import json
import zlib
from collections.abc import Mapping

import torch

from sdpa_graph.pytorch.distributed.ring import Ring


def check_agreement(ring: Ring, arguments: Mapping[str, object], device: torch.device) -> None:
    """Every rank raises, or none does. The values in tensors are not compared."""
    device = torch.device("cpu") if ring.reaches_host else device
    text = json.dumps({name: _described(x) for name, x in arguments.items()}).encode()
    summary = torch.tensor([len(text), zlib.crc32(text)], device=device)
    summaries = torch.stack(ring.gather(summary)).tolist()
    if all(other == summaries[0] for other in summaries):
        return

    padded = list(text.ljust(max(length for length, _ in summaries)))
    texts = ring.gather(torch.tensor(padded, dtype=torch.uint8, device=device))
    first, *others = (json.loads(bytes(text.tolist())) for text in texts)
    rank, other = next((rank, x) for rank, x in enumerate(others, 1) if x != first)
    differences = (
        f"{name} is {first.get(name)} on rank 0, but {other.get(name)} on rank {rank}"
        for name in first | other
        if first.get(name) != other.get(name)
    )
    raise ValueError(f"the ranks of the group must make the same call: {'; '.join(differences)}")


def _described(argument: object) -> str:
    if isinstance(argument, torch.Tensor):
        is_recorded = argument.requires_grad and torch.is_grad_enabled()
        gradient = " with a gradient" if is_recorded else ""
        return f"{tuple(argument.shape)} {argument.dtype}{gradient}"
    return "a function" if callable(argument) else repr(argument)
