"""Declares each option of attention, once.

These tables are read by the checks, the custom ops' schemas, autograd, the graphs, warm calls,
DTensors and context parallel. A new option is a row here, and its lines in `signatures.py`.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch

from sdpa_graph.pytorch.calls import scalars, shapes
from sdpa_graph.pytorch.calls.checks import FLOATS, INTEGERS


class Scalar(NamedTuple):
    """Marks a field of `Options` that holds the argument of the same name."""

    check: Callable[[str, Any], Any]  # of (name, argument), which gives the field's value
    node_field: str = ""  # that takes the value as it is, in the attention nodes that have it


class Options(NamedTuple):
    """What is fixed in a graph. `prepare` derives the fields that are not marked."""

    dtype: torch.dtype  # of O and of the gradients of Q, K and V
    scale: Annotated[float | None, Scalar(scalars.checked_scale)]
    dropout_p: float
    # Query i sees the keys from i + shift - left to i + shift + right.
    left: int | None
    right: int | None
    bottom_right: bool
    softcap: Annotated[float | None, Scalar(scalars.checked_softcap)]
    alibi: bool
    deterministic: Annotated[bool, Scalar(scalars.possibly_set, "use_deterministic_algorithm")]
    mods: str  # the traced program of score_mod and mask_mod, or ""
    backend: str
    return_lse: Annotated[bool, Scalar(scalars.is_set)]  # to the caller, who may merge it
    # Of a backward with INT8 scores whose rows have other keys too, as its node has them.
    is_partial: bool = False
    omits_row_terms: bool = False
    # Whether the mask_mod of `mods` is only a ring's way to apply the band.
    masks_band_only: bool = False
    mask_gain: float | None = None  # multiplies a float mask


class Extent(NamedTuple):
    """What a tensor has one entry for."""

    # Where the caller's tensor has them, counted from its end. DTensors are divided along these.
    batch_axis: int | None = None
    head_axis: int | None = None
    # Of (name, tensor, scores, form). It checks the shape, and gives the tensor as a call has it.
    fit: Any = None


PER_SCORE = Extent(-4, -3, shapes.fitted_per_score)
PER_HEAD = Extent(-2, -1, shapes.fitted_per_head)
PER_SEQUENCE, PER_PAGE, PER_BOUNDARY = Extent(-1), Extent(-2), Extent()

# As a `gradient_port`: the node has none, and finds the gradient as it does for a mod's tensors.
CAPTURED = "captured"


class TensorOption(NamedTuple):
    argument: str
    name: str  # in a call
    extent: Extent
    dtypes: tuple[torch.dtype, ...]
    port: str = ""  # of the attention nodes
    gradient_port: str = ""  # of the backward ones, if it has a gradient
    # It acts as one more key of every row: it counts without keys, and once if they are in parts.
    is_extra_key: bool = False


# Together these give the scores their shape, so they are checked and bound as a group.
SEQUENCE_OPTIONS = (
    TensorOption("cu_seqlens", "cu_seqlens_q", PER_BOUNDARY, INTEGERS),
    TensorOption("cu_seqlens_kv", "cu_seqlens_kv", PER_BOUNDARY, INTEGERS),
    TensorOption("page_table", "page_table", PER_PAGE, INTEGERS),
    TensorOption("seqlens_q", "seqlens_q", PER_SEQUENCE, INTEGERS),
    TensorOption("seqlens_kv", "seqlens_kv", PER_SEQUENCE, INTEGERS),
)
# Each of these is checked against that shape, and goes to a port.
SCORE_OPTIONS = (
    TensorOption("attn_mask", "mask", PER_SCORE, (torch.bool, *FLOATS), "bias", "dBias"),
    TensorOption("alibi", "slopes", PER_HEAD, FLOATS, "alibi_slopes", CAPTURED),
    TensorOption(
        "sinks", "sinks", PER_HEAD, FLOATS, "sink_token", "dSink_token", is_extra_key=True
    ),
)
TENSOR_OPTIONS = (*SEQUENCE_OPTIONS, *SCORE_OPTIONS)

SCALAR_OPTIONS: dict[str, Scalar] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
# The argument that each tensor of a call comes from.
ARGUMENT_OF = {"q": "query", "k": "key", "v": "value"}
ARGUMENT_OF |= {option.name: option.argument for option in TENSOR_OPTIONS}
# Besides the tensors that a `score_mod` captures.
DIFFERENTIABLE = ("q", "k", "v", *(x.name for x in SCORE_OPTIONS if x.gradient_port))
EXTRA_KEYS = tuple(option.name for option in SCORE_OPTIONS if option.is_extra_key)
