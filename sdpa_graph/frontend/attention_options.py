"""Reads the options of an attention method, and refuses those that the compiler lacks."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sdpa_graph.frontend.arguments import as_flag, as_member, refuse
from sdpa_graph.frontend.enums import AttentionImplementation, DiagonalAlignment
from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.nodes.attention import AttentionNode, Sdpa, SdpaBackward

# The 16-bit and the FP8 methods spell these differently.
_WINDOW = ("sliding_window_length", "sliding_window")
_LEFT_BOUND = ("diagonal_band_left_bound", "left_bound")
_RIGHT_BOUND = ("diagonal_band_right_bound", "right_bound")
_CAUSAL_FLAGS = ("use_causal_mask", "use_causal_mask_bottom_right")
_OTHER_FLAGS = ("unfuse_fma", "stats_use_log2")


@dataclass(frozen=True)
class Options:
    attn_scale: float
    right_bound: int | None
    use_padding_mask: bool
    has_stats: bool


def read_options(kind: type[AttentionNode], arguments: Mapping[str, Any]) -> Options:
    """Malformed and contradictory options raise RuntimeError, as they do in cuDNN frontend."""
    given = {name: value for name, value in arguments.items() if _is_given(name, value)}
    _check_band(kind, given)
    has_stats = issubclass(kind, Sdpa) and _wants_stats(kind, given)
    attn_scale = _take_scale(kind, given)
    right_bound = _take_right_bound(given)
    use_padding_mask = bool(given.pop("use_padding_mask", False))
    implementation = given.pop("implementation", AttentionImplementation.AUTO)
    as_member(implementation, AttentionImplementation, "implementation")
    refuse(kind.KIND, {_described(name, value): True for name, value in given.items()})
    return Options(attn_scale, right_bound, use_padding_mask, has_stats)


def _is_given(name: str, value: object) -> bool:
    if name.startswith("use_") or name in _OTHER_FLAGS:
        return as_flag(value, name)
    if name == "diagonal_alignment" and value is not None:
        return as_member(value, DiagonalAlignment, name) is not DiagonalAlignment.TOP_LEFT
    return value is not None


def _described(name: str, value: object) -> str:
    """Says which value is refused, where other values of the argument are supported."""
    if name == "attn_scale":
        return "attn_scale as a tensor"
    return f"{name}={value}" if name in (*_RIGHT_BOUND, "diagonal_alignment") else name


def _check_band(kind: type[AttentionNode], given: Mapping[str, Any]) -> None:
    for name in (*_WINDOW, *_LEFT_BOUND, *_RIGHT_BOUND):
        bound = given.get(name, 0)
        if isinstance(bound, bool) or not isinstance(bound, numbers.Integral):
            raise RuntimeError(f"{kind.KIND}: {name} must be an integer or None, not {bound!r}")
    if kind is SdpaBackward:
        return  # where cuDNN lets the later argument win
    for same_edge in ((*_CAUSAL_FLAGS, *_RIGHT_BOUND), (*_WINDOW, *_LEFT_BOUND)):
        rivals = [name for name in same_edge if name in given]
        if len(rivals) > 1:
            raise RuntimeError(
                f"{kind.KIND}: {' and '.join(rivals)} set the same edge of the mask; pass only one"
            )


def _wants_stats(kind: type[AttentionNode], given: dict[str, Any]) -> bool:
    if ("generate_stats" in given) == ("is_inference" in given):
        raise RuntimeError(
            f"{kind.KIND}: pass exactly one of generate_stats and is_inference; "
            "generate_stats=True gives the Stats that the backward pass needs"
        )
    if "is_inference" in given:
        return not as_flag(given.pop("is_inference"), "is_inference")
    return as_flag(given.pop("generate_stats"), "generate_stats")


def _take_scale(kind: type[AttentionNode], given: dict[str, Any]) -> float:
    if isinstance(given.get("attn_scale"), GraphTensor):
        return 1.0  # left in `given`, to be refused
    scale = given.pop("attn_scale", 1.0)
    if isinstance(scale, numbers.Integral) or not isinstance(scale, numbers.Real):
        raise RuntimeError(f"{kind.KIND}: attn_scale must be a float, such as 1.0, not {scale!r}")
    return float(scale)


def _take_right_bound(given: dict[str, Any]) -> int | None:
    causal = [name for name in _RIGHT_BOUND if given.get(name) == 0]
    causal += ["use_causal_mask"] if "use_causal_mask" in given else []
    for name in causal:
        del given[name]
    return 0 if causal else None
