"""Each variant in torch: the tensors that it takes, and its scores and mask as functions."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from sdpa_graph.bench import ports, storage
from sdpa_graph.bench.cases import SOFTCAP, Shape, Variant
from sdpa_graph.nodes.dtypes import DataType

# Of (score, b, h, i, j) and of (b, h, i, j), as FlexAttention takes them.
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

DIFFER_BY_HEAD = (Variant.ALIBI, Variant.BIAS, Variant.RELATIVE_BIAS, Variant.DROPOUT)
DIFFER_BY_SEQUENCE = (
    *(Variant.PADDED, Variant.PACKED, Variant.DOCUMENTS, Variant.PREFIX_LM),
    Variant.DROPOUT,
)


def option_tensors(shape: Shape, dtype: DataType, device: storage.Device) -> dict[str, Tensor]:
    """By port, all that the shape's options take but for scales."""
    generator = torch.Generator(device).manual_seed(1)

    def filled(port: str) -> Tensor:
        x = storage.allocate(shape, dtype, port, device)
        if x.is_floating_point():
            return x.normal_(generator=generator)
        return x.copy_(_integers(shape, port).view(x.shape))

    return {port: filled(port) for port in ports.option_inputs(shape) if "scale" not in port}


def _integers(shape: Shape, port: str) -> Tensor:
    if port in ports.PAGE_TABLES:
        return storage.page_table(shape, "cpu")
    if port in ports.OFFSETS.values():
        _, heads, _, features = shape.dims(port.removeprefix("offsets_"))
        return storage.sequence_starts(shape, "cpu") * heads * features
    match port:
        case "seq_len_q" if shape.is_decoding:
            return torch.full((shape.batch,), shape.queries)
        case "seq_len_q" | "seq_len_kv":
            return torch.tensor(shape.lengths)
        case "prefixes":
            return torch.tensor(shape.prefixes)
        case "documents":
            return torch.repeat_interleave(torch.tensor(shape.documents).flatten())
    return torch.tensor(1)  # dropout's seed and offset


def score_mod(shape: Shape, tensors: Mapping[str, Tensor]) -> ScoreMod | None:
    match shape.variant:
        case Variant.ALIBI:
            # The slopes of a number of heads that is a power of two.
            step = -8 / shape.heads
            return lambda s, b, h, i, j: s + torch.exp2(step * (h + 1)) * (j - i)
        case Variant.BIAS:
            bias = tensors["bias"][0]
            return lambda s, b, h, i, j: s + bias[h, i, j]
        case Variant.SOFTCAP:
            return lambda s, b, h, i, j: SOFTCAP * torch.tanh(s / SOFTCAP)
        case Variant.RELATIVE_BIAS:
            table, centre = tensors["table"], shape.length - 1
            return lambda s, b, h, i, j: s + table[h, i - j + centre]
    return None


def mask_mod(shape: Shape, tensors: Mapping[str, Tensor]) -> MaskMod | None:
    own = _variant_mask(shape, tensors)
    if not shape.causal:
        return own
    if own is None:
        return lambda b, h, i, j: j <= i
    return lambda b, h, i, j: (j <= i) & own(b, h, i, j)


def _variant_mask(shape: Shape, tensors: Mapping[str, Tensor]) -> MaskMod | None:
    if window := shape.window:
        return lambda b, h, i, j: j > i - window
    if shape.is_uneven:
        lengths = tensors["seq_len_kv"].flatten()
        return lambda b, h, i, j: torch.maximum(i, j) < lengths[b]
    if shape.variant is Variant.DOCUMENTS:
        documents = tensors["documents"]
        return lambda b, h, i, j: documents[b, i] == documents[b, j]
    if shape.variant is Variant.PREFIX_LM:
        prefixes = tensors["prefixes"]
        return lambda b, h, i, j: (j <= i) | (j < prefixes[b])
    return None
