"""The mask function, which a model calls once a forward pass for each kind of layer."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from sdpa_graph.pytorch.function import attention
from sdpa_graph.pytorch.huggingface.blind_rows import find_blind_rows
from sdpa_graph.pytorch.huggingface.packing import packing_of
from sdpa_graph.pytorch.huggingface.pattern import Band, LazyMask, Pattern, Rule
from sdpa_graph.pytorch.huggingface.recognition import Structure, recognise


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Rule = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    *,
    backend: str,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> LazyMask | None:
    """The arguments are those of Transformers' own mask functions.

    The offsets are the positions of the first query and the first key. The result is None only
    where eager attention's is.
    """
    if isinstance(attention_mask, LazyMask):
        return attention_mask  # with a static cache, `generate` has made the mask already
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances it in place

    if torch.compiler.is_compiling():
        structure = _promised_structure(
            mask_function, local_size, allow_is_causal_skip, allow_is_bidirectional_skip, config
        )
    else:
        structure = recognise(mask_function)
        if use_vmap and structure is not None and structure.sequence_ids is not None:
            structure = None  # a model's own numbers need not come in runs, as packed ones do

    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    # One wait for the device here spares every layer a mask. Transformers' own functions wait in
    # the same cases, which leave out decoding from a static cache.
    may_wait = allow_is_causal_skip or allow_is_bidirectional_skip
    if padding is not None and may_wait and _is_readable(padding) and padding.all():
        padding = None
    unmasked = structure is not None and structure.band == Band() and structure.sequence_ids is None
    if unmasked and padding is None and allow_is_bidirectional_skip:
        return None

    request = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": padding,
        "use_vmap": use_vmap,
        "device": device,
    }
    sizes = (batch_size, 1, q_length, kv_length)
    pattern = None if structure is None else _place(structure, sizes, q_offset - kv_offset, device)
    if pattern is None and q_length > 1:  # one query's whole mask is no larger than its padding
        rule = masking_utils.add_offsets_to_mask_function(mask_function, q_offset, kv_offset)
        if _is_traceable(rule, has_overlay=use_vmap, device=device):
            pattern = Pattern(rule=rule)
    build_dense = functools.partial(masking_utils.eager_mask, **request, dtype=dtype)
    if pattern is None:
        pattern = Pattern(mask=build_dense())
    elif padding is not None and q_length == 1:
        pattern = _for_one_query(pattern, build_dense())
    elif padding is not None or use_vmap or q_length > kv_length:  # or each sees its own key
        if padding is not None:
            keys = padding[:batch_size, None, None, kv_offset : kv_offset + kv_length]
            pattern = replace(pattern, mask=keys)
        blind_rows = find_blind_rows(pattern, sizes, device, backend)
        if not _is_readable(blind_rows) or blind_rows.any():
            pattern = replace(pattern, blind_rows=blind_rows)
    return LazyMask(pattern, sizes, dtype, torch.device(device), build_dense)


def _is_readable(tensor: Tensor) -> bool:
    return not (is_tracing(tensor) or tensor.is_meta)


def _for_one_query(pattern: Pattern, mask: Tensor) -> Pattern:
    """Eager attention's own mask, with which a decoding step needs no wait and no second call."""
    if pattern.seqlens_kv is None:
        return Pattern(mask=mask)
    sees_a_key = (mask == 0).flatten(1).any(1)
    return Pattern(mask=mask, seqlens_kv=pattern.seqlens_kv.where(sees_a_key, mask.shape[-1]))


def _promised_structure(
    function: Rule, local_size: int | None, causal: bool, bidirectional: bool, config: Any
) -> Structure | None:
    """What can be told without looking into closures, which torch.compile cannot do.

    Transformers allows a mask to be skipped only if nothing was laid over its window or chunks.
    """
    if function is masking_utils.causal_mask_function:
        return Structure(Band(right=0))
    if function is masking_utils.bidirectional_mask_function:
        return Structure(Band())
    if local_size is None:
        return None
    if causal and local_size != getattr(config, "attention_chunk_size", None):
        return Structure(Band(local_size - 1, 0))
    return Structure(Band(local_size, local_size)) if bidirectional else None


def _is_traceable(rule: Rule, has_overlay: bool, device: torch.device | str) -> bool:
    """Transformers' own parts are. A model may lay any function over them."""
    if not has_overlay:
        return True
    if torch.compiler.is_compiling():
        return False  # a failed attempt would break the graph
    nothing = torch.empty(0, 1, 0, 16, dtype=torch.float32, device=device)
    try:
        attention(nothing, nothing, nothing, mask_mod=rule)
    except (TypeError, ValueError):
        return False
    return True


def _place(
    structure: Structure,
    sizes: tuple[int, int, int, int],
    diagonal: int | Tensor,
    device: torch.device | str,
) -> Pattern | None:
    """Puts the band where the first query meets key `diagonal`, if an alignment can."""
    band, sequence_ids = structure
    batch_size, _, q_length, kv_length = sizes
    on_host = not isinstance(diagonal, Tensor)
    if sequence_ids is not None:
        if not (on_host and diagonal == 0 and q_length == kv_length) or is_tracing(sequence_ids):
            return None
        return Pattern(None if band == Band() else band, packing=packing_of(sequence_ids))
    if band == Band():
        return Pattern()
    if on_host and diagonal + q_length == kv_length:
        return Pattern(band)
    if on_host and diagonal == 0:
        return Pattern(band, alignment="top_left")
    if band.right != 0 or (on_host and diagonal + q_length > kv_length):
        return None
    # The keys after the last query are the empty end of a static cache, which is then never read.
    filled = torch.full((batch_size,), q_length, dtype=torch.int32, device=device) + diagonal
    return Pattern(band, seqlens_kv=filled)
