"""The stretches of a forward pass that backward may run again, as activation checkpointing does.

Torch hands a recomputation nothing of its first run but the random state. Yet every kind has one
object that is there both times, and dies with the autograd graph: the context of an autograd
function (reentrant checkpoints and compiled graphs), or the frame behind a checkpoint's hooks.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.autograd.function import FunctionCtx

from sdpa_graph.backends.torch_private import (
    checkpoint_frames,
    current_node,
    is_in_compiled_autograd,
    saved_tensor_hooks,
)

_NOTES = "_sdpa_graph_notes"


class Regions(NamedTuple):
    entered: list[object]  # in their first run
    repeated: list[object]  # that backward is running again, if it is running anything


def surrounding_regions() -> Regions:
    regions = Regions(list(_function_contexts()), [])
    for pack, _ in saved_tensor_hooks():
        entered, repeated = checkpoint_frames(pack)
        regions.entered.extend(entered)
        regions.repeated.extend(repeated)
    if (node := current_node()) is not None or is_in_compiled_autograd():
        regions.repeated.append(node)
    return regions


def notes_of(region: object) -> dict[Any, Any]:
    """What the first run left for the later ones. Torch's own nodes, and None, take no notes."""
    notes: dict[Any, Any] = getattr(region, "__dict__", {}).setdefault(_NOTES, {})
    return notes


def _function_contexts() -> Iterator[FunctionCtx]:
    """Of the autograd functions whose `forward` is running. Only the call stack has them."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        # Reading a frame's variables keeps them alive until it ends, so modules are passed over.
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            if isinstance(ctx := frame.f_locals.get(code.co_varnames[0]), FunctionCtx):
                yield ctx
        frame = frame.f_back
