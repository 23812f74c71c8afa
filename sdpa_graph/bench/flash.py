"""FlashAttention as a peer: PyTorch's back end (version 2), and version 3's forward pass."""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from sdpa_graph.backends import torch_private
from sdpa_graph.bench import storage
from sdpa_graph.bench.cases import DROPOUT_RATE, SOFTCAP, Case, Shape, Variant
from sdpa_graph.bench.entrants import Built, Launch
from sdpa_graph.bench.results import Refusal


class TorchFlash:
    _VARIANTS = Variant.WINDOW, Variant.DROPOUT, Variant.PACKED, Variant.DETERMINISTIC

    @property
    def versions(self) -> Mapping[str, str]:
        return {}

    def build(self, case: Case) -> Sequence[Built] | Refusal:
        if case.kind.is_fp8 or case.shape.has_fp8_cache:
            return Refusal("it has no FP8")
        if case.shape.page_size:
            return Refusal("it has no paged cache")
        if case.shape.value_size:
            return Refusal("it needs one head size")
        return _lacking(case.shape, self._VARIANTS) or [partial(self._bind, case)]

    def _bind(self, case: Case, inputs: Mapping[str, Tensor]) -> Launch:
        # The back end's own operators also take a window and packed sequences.
        shape = case.shape
        operands = [_tokens_first(shape, inputs[port]) for port in ("q", "k", "v")]
        starts = _starts(shape, inputs["q"].device)
        rate = DROPOUT_RATE if shape.variant is Variant.DROPOUT else 0.0
        problem = starts, starts, shape.queries, shape.length, rate, shape.causal
        options: dict[str, float] = {"scale": shape.attn_scale}
        if shape.window:
            options |= {"window_size_left": shape.window - 1, "window_size_right": 0}

        def forward() -> Any:
            if rate and not torch.cuda.is_current_stream_capturing():
                torch.cuda.manual_seed(0)  # so that the check knows its mask
            return torch_private.flash_forward(*operands, *problem, False, **options)

        if not case.kind.is_backward:
            return Launch(lambda: {"o": _heads_first(forward()[0])})
        o, stats, *random_state, _ = forward()
        arguments = _tokens_first(shape, inputs["dO"]), *operands, o, stats, *problem, *random_state

        def backward() -> dict[str, Tensor]:
            with _deterministic(shape.variant is Variant.DETERMINISTIC):
                gradients = torch_private.flash_backward(*arguments, **options)
            return dict(zip(case.kind.results, map(_heads_first, gradients), strict=True))

        return Launch(backward)


class Flash3:
    """Its build may leave out windows and pages, and then says so when it is called."""

    _VARIANTS = Variant.WINDOW, Variant.PADDED, Variant.PACKED, Variant.SOFTCAP

    def __init__(self, api: ModuleType) -> None:
        self._api = api

    @property
    def versions(self) -> Mapping[str, str]:
        return {x.name: x.version for x in importlib.metadata.distributions(name="fa3-fwd")}

    def build(self, case: Case) -> Sequence[Built] | Refusal:
        shape = case.shape
        if case.kind.is_backward:
            return Refusal("this build has only the forward pass")
        if shape.has_fp8_cache:
            return Refusal("it needs Q in the type of K and V")
        # Decoding may choose its own splits, and share a tile between heads or not.
        ways = [(0, None), (0, True), (1, None)] if shape.is_decoding else [(1, None)]
        return _lacking(shape, self._VARIANTS) or [partial(self._bind, case, *way) for way in ways]

    def _bind(
        self, case: Case, splits: int, pack_gqa: bool | None, inputs: Mapping[str, Tensor]
    ) -> Launch:
        shape = case.shape
        operands = [_tokens_first(shape, inputs[port]) for port in ("q", "k", "v")]
        options: dict[str, object] = {
            "softmax_scale": shape.attn_scale,
            "causal": shape.causal,
            "window_size": (shape.window - 1, 0) if shape.window else (-1, -1),
            "softcap": SOFTCAP if shape.variant is Variant.SOFTCAP else 0.0,
            "num_splits": splits,
            "pack_gqa": pack_gqa,
        }
        if case.kind.is_fp8:
            for port in ("q", "k", "v"):
                descale = inputs[f"descale_{port}"].view(1, 1)
                options[f"{port}_descale"] = descale.repeat(shape.batch, shape.kv_heads)
        attend = self._api.flash_attn_func
        if shape.page_size:
            attend = self._api.flash_attn_with_kvcache
            options["page_table"] = inputs["paged_attention_k_table"].flatten(1)
            options["cache_seqlens"] = inputs["seq_len_kv"].flatten()
        elif shape.is_uneven:
            attend, starts = self._api.flash_attn_varlen_func, _starts(shape, inputs["q"].device)
            used = inputs["seq_len_kv"].flatten() if starts is None else None
            for side in ("q", "k"):
                options |= {f"cu_seqlens_{side}": starts, f"seqused_{side}": used}
                options[f"max_seqlen_{side}"] = shape.length
        return Launch(lambda: {"o": _heads_first(attend(*operands, **options))})


def _lacking(shape: Shape, variants: Sequence[Variant]) -> Refusal | None:
    is_offered = shape.variant in (Variant.PLAIN, *variants)
    return None if is_offered else Refusal("it lacks this variant")


def _starts(shape: Shape, device: torch.device) -> Tensor | None:
    return storage.sequence_starts(shape, device) if shape.variant is Variant.PACKED else None


def _tokens_first(shape: Shape, x: Tensor) -> Tensor:
    return x[0].transpose(0, 1) if shape.variant is Variant.PACKED else x.transpose(1, 2)


def _heads_first(x: Tensor) -> Tensor:
    return (x if x.dim() == 4 else x[None]).transpose(1, 2)


@contextmanager
def _deterministic(is_wanted: bool) -> Iterator[None]:
    if not is_wanted:
        yield
        return
    # The mode would also fill every new tensor, which is no part of attention.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # The public switch also imports the compiler, to tell it.
    torch_private.set_deterministic(True)
    try:
        yield
    finally:
        torch_private.set_deterministic(False)
