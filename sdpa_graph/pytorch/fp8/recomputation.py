"""Gives a recomputed forward the scales of its first run, which backwards have since moved on."""

import torch

from sdpa_graph.pytorch.fp8 import calibration
from sdpa_graph.pytorch.fp8.regions import notes_of, surrounding_regions
from sdpa_graph.pytorch.ops.interception import define_op, needs_dispatcher


def forward_scale(scale: torch.Tensor) -> torch.Tensor:
    """What a forward should read in place of the state's `scale`."""
    return scale_op(scale) if needs_dispatcher([scale]) else _of_first_run(scale)


def _of_first_run(scale: torch.Tensor) -> torch.Tensor:
    entered, repeated = surrounding_regions()
    module = scale.data_ptr()  # all that a compiled graph is sure to share with it
    if repeated:
        noted = [notes[module] for notes in map(notes_of, repeated) if module in notes]
        if not noted:
            raise RuntimeError(
                'Fp8Attention("delayed") is called during backward, and cannot tell which forward '
                "this repeats and so which scales it had: recompute with "
                'torch.utils.checkpoint(use_reentrant=False), or use scaling="current"'
            )
        scale = noted[0]
    elif entered:
        scale = calibration.copy_of(scale)
    for region in entered:
        notes_of(region).setdefault(module, scale)
    return scale


def _copy_for_forward(scale: torch.Tensor) -> torch.Tensor:
    return calibration.copy_of(_of_first_run(scale))


# A compiled graph may itself be recomputed, so this must run at each call and never be replayed.
scale_op = define_op(
    "sdpa_graph::fp8_forward_scale",
    _copy_for_forward,
    torch.empty_like,
    tags=(torch.Tag.cudagraph_unsafe,),
)
