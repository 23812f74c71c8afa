"""Finds bands and packed sequences in the mask functions that Transformers composes.

They are closures. A part is known by its code object, so nothing of a model's own is ever taken
for one, and a part that a later release rewrites is only run the general way.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

from sdpa_graph.pytorch.huggingface.pattern import Band, Rule


class Structure(NamedTuple):
    band: Band
    # (batch, length): the number of each token's sequence within its row.
    sequence_ids: Tensor | None = None


def recognise(function: Rule) -> Structure | None:
    """What `function` keeps, or None if that is more than a band and packing."""
    if function is masking_utils.causal_mask_function:
        return Structure(Band(right=0))
    if function is masking_utils.bidirectional_mask_function:
        return Structure(Band())
    match _origin(function):
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            return Structure(Band(left=size - 1))
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(reach)} if reach >= 0:
            return Structure(Band(reach, reach))
        case "packed_sequence_mask_function", {"packed_sequence_mask": sequence_ids}:
            return Structure(Band(), sequence_ids)
        case "and_masks", {"mask_functions": (first, second)}:
            return _intersect(first, second)
    return None


def _intersect(first_function: Rule, second_function: Rule) -> Structure | None:
    second = recognise(second_function)
    if second is None:
        return None
    if second.sequence_ids is not None:
        match _origin(first_function):
            # Positions rise by one within a sequence, so a band is the same in them as in indices.
            case "remap_positions_for_packed_sequence", {"mask_function": function}:
                first_function = function
    first = recognise(first_function)
    if first is None or first.sequence_ids is not None:
        return None
    left, right = map(_tighter, first.band, second.band)
    return Structure(Band(left, right), second.sequence_ids)


def _tighter(first: int | None, second: int | None) -> int | None:
    return min((bound for bound in (first, second) if bound is not None), default=None)


def _origin(function: Callable[..., Any]) -> tuple[str, dict[str, Any]] | None:
    """The function of masking_utils that made this closure, and the values that it holds."""
    if getattr(function, "__globals__", None) is not vars(masking_utils):
        return None
    code = function.__code__
    values = (cell.cell_contents for cell in function.__closure__ or ())
    return code.co_qualname.partition(".")[0], dict(zip(code.co_freevars, values, strict=True))
