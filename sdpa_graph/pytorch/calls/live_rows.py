"""Which rows of an operand attention reads, for code that must pass over the others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_graph.pytorch.calls.options import Options

# Of every sequence, or as (batch,) of each.
Lengths = Tensor | int

_FARTHEST = 2**32  # no length is greater, and sums of it do not wrap


def seen_keys(
    options: Options, queries: Lengths, keys: Lengths, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """Where the keys in some query's window start and stop, unless those are surely all."""
    reach = options.left if options.bottom_right else options.right
    if reach is None or queries is keys:
        return None
    if isinstance(queries, int) and isinstance(keys, int) and keys <= queries + reach:
        return None
    queries, keys = (
        x.long() if isinstance(x, Tensor) else torch.full((1,), x, device=device)
        for x in (queries, keys)
    )
    count = keys.minimum(queries + min(reach, _FARTHEST)) * (queries > 0)
    first = keys - count if options.bottom_right else torch.zeros_like(count)
    return first, first + count


def rows_between(first: Lengths, stop: Tensor, rows: int, starts: Tensor | None) -> Tensor:
    """A mask of each sequence's rows from `first` to `stop`, as (batch or 1, 1, rows, 1).

    With several rows of bounds, their masks follow each other. Nothing is read out of bounds,
    whatever the tensors hold.
    """
    row, stop = torch.arange(rows, device=stop.device), torch.atleast_2d(stop)
    if starts is None:
        is_between = row < stop[..., None]
        if isinstance(first, Tensor):
            is_between &= row >= first[..., None]
        return is_between.transpose(0, 1).flatten(1)[:, None, :, None]
    # A row that comes before the first sequence or after the last is in one of length 0.
    sequence = torch.searchsorted(starts.contiguous(), row, right=True)
    is_between = row < F.pad(starts[:-1] + stop, (1, 1))[..., sequence]
    if isinstance(first, Tensor):
        is_between &= row >= F.pad(starts[:-1] + first, (1, 1))[..., sequence]
    return is_between.reshape(1, 1, -1, 1)
