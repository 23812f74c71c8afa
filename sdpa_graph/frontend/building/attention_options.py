"""Sorts the arguments of an attention method into a node's fields, ports and callbacks."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sdpa_graph.frontend.arguments import as_flag, as_int, as_member, wrong_type
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.attention import CALLBACKS, AttentionNode, Sdpa, SdpaBackward, captured_ports
from sdpa_graph.nodes.enums import AttentionImplementation, DiagonalAlignment

# The 16-bit and the FP8 methods spell these differently. Within each, the later one wins.
_LEFT_EDGE = ("sliding_window_length", "sliding_window", "diagonal_band_left_bound", "left_bound")
_CAUSAL_FLAGS = ("use_causal_mask", "use_causal_mask_bottom_right")
_RIGHT_BOUND = ("diagonal_band_right_bound", "right_bound")
_FLAGS = (
    *("use_padding_mask", "use_alibi_mask", "use_deterministic_algorithm"),
    *("unfuse_fma", "stats_use_log2"),
)
_COUNTS = (
    *("paged_attention_max_seq_len_kv", "max_total_seq_len_q", "max_total_seq_len_kv"),
    *("kv_splits", "kv_split_size"),
)
_MASK_PORTS = ("dropout_mask", "dropout_scale", "dropout_scale_inv")

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """`outputs` are the results that the caller declared and passed in."""

    fields: Arguments
    inputs: Arguments
    outputs: Arguments
    callbacks: dict[str, Callable[..., Any]]
    has_stats: bool


def read_options(kind: type[AttentionNode], arguments: Mapping[str, Any]) -> Options:
    """Malformed and contradictory options raise RuntimeError, as they do in cuDNN frontend."""
    given = {name: value for name, value in arguments.items() if _is_given(name, value)}
    has_stats = issubclass(kind, Sdpa) and _wants_stats(kind, given)
    fields = _take_band(kind, given) | _take_scale(kind, given) | _take_dropout(kind, given)
    fields |= {name: bool(given.pop(name)) for name in _FLAGS if name in given}
    fields |= {name: as_int(given.pop(name), name) for name in _COUNTS if name in given}
    if (engine := given.pop("implementation", None)) is not None:
        fields["implementation"] = as_member(engine, AttentionImplementation, "implementation")
    if "alibi_slopes" in given:
        fields["use_alibi_mask"] = True
    callbacks = _take_callbacks(kind, given)

    inputs = {port: given.pop(port, None) for port in kind.INPUTS}
    inputs |= {port: given.pop(port) for port in kind.OPTIONAL_INPUTS if port in given}
    outputs = {port: given.pop(port) for port in kind.OPTIONAL_OUTPUTS if port in given}
    gradients = given.pop("captured_gradients", {})
    if not isinstance(gradients, Mapping):
        raise wrong_type("captured_gradients", "a dict from tensors to their gradients", gradients)
    for number, pair in enumerate(gradients.items()):
        tensor_port, gradient_port = captured_ports(number)
        inputs[tensor_port], outputs[gradient_port] = pair
    assert not given, f"{', '.join(given)} would be ignored"
    return Options(fields, inputs, outputs, callbacks, has_stats)


def _is_given(name: str, value: object) -> bool:
    return as_flag(value, name) if name in (*_FLAGS, *_CAUSAL_FLAGS) else value is not None


def _wants_stats(kind: type[AttentionNode], given: Arguments) -> bool:
    if ("generate_stats" in given) == ("is_inference" in given):
        raise RuntimeError(
            f"{kind.KIND}: pass exactly one of generate_stats and is_inference; "
            "generate_stats=True gives the Stats that the backward pass needs"
        )
    if "is_inference" in given:
        return not as_flag(given.pop("is_inference"), "is_inference")
    return as_flag(given.pop("generate_stats"), "generate_stats")


def _take_band(kind: type[AttentionNode], given: Arguments) -> Arguments:
    alignment = given.pop("diagonal_alignment", DiagonalAlignment.TOP_LEFT)
    alignment = as_member(alignment, DiagonalAlignment, "diagonal_alignment")
    if "use_causal_mask" in given and alignment is DiagonalAlignment.BOTTOM_RIGHT:
        raise RuntimeError(
            f"{kind.KIND}: use_causal_mask is aligned top left, but diagonal_alignment is "
            "BOTTOM_RIGHT; pass use_causal_mask_bottom_right instead"
        )
    if "use_causal_mask_bottom_right" in given:
        alignment = DiagonalAlignment.BOTTOM_RIGHT

    fields: Arguments = {"diagonal_alignment": alignment}
    for field, names in (("left_bound", _LEFT_EDGE), ("right_bound", _CAUSAL_FLAGS + _RIGHT_BOUND)):
        rivals = [name for name in names if name in given]
        if len(rivals) > 1 and kind is not SdpaBackward:  # where cuDNN lets the later one win
            raise RuntimeError(
                f"{kind.KIND}: {' and '.join(rivals)} set the same edge of the mask; pass only one"
            )
        for name in rivals:
            bound = given.pop(name)
            if name in _CAUSAL_FLAGS:
                bound = 0
            if isinstance(bound, bool) or not isinstance(bound, numbers.Integral):
                raise RuntimeError(f"{kind.KIND}: {name} must be an integer or None, not {bound!r}")
            fields[field] = int(bound)
    return fields


def _is_float(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)


def _take_scale(kind: type[AttentionNode], given: Arguments) -> Arguments:
    if isinstance(given.get("attn_scale"), GraphTensor):
        return {}  # it is a port
    scale = given.pop("attn_scale", 1.0)
    if not _is_float(scale):
        raise RuntimeError(
            f"{kind.KIND}: attn_scale must be a float, such as 1.0, or a graph's tensor, "
            f"not {scale!r}"
        )
    return {"attn_scale": float(scale)}


def _take_dropout(kind: type[AttentionNode], given: Arguments) -> Arguments:
    """Puts the tuple's tensors back under their ports' names."""
    if "dropout" not in given:
        return {}
    is_backward = issubclass(kind, SdpaBackward)
    match dropout := given.pop("dropout"):
        case (p, GraphTensor() as seed, GraphTensor() as offset) if _is_float(p):
            given |= {"seed": seed, "offset": offset}
            return {"dropout_probability": float(p)}
        case (GraphTensor(), GraphTensor()):
            pass
        case (GraphTensor(), GraphTensor(), GraphTensor()) if is_backward:
            pass
        case _:
            masks = "(mask, scale, scale_inv)" if is_backward else "(mask, scale)"
            raise RuntimeError(
                f"{kind.KIND}: dropout must be (probability, seed, offset) or {masks}, "
                "where the probability is a float and the others are the graph's tensors"
            )
    given |= zip(_MASK_PORTS, dropout, strict=False)
    return {}


def _take_callbacks(kind: type[AttentionNode], given: Arguments) -> dict[str, Callable[..., Any]]:
    if "fn" in given:
        if "score_mod" in given:
            raise RuntimeError(f"{kind.KIND}: fn is another name for score_mod; pass only one")
        given["score_mod"] = given.pop("fn")
    callbacks = {name: given.pop(name) for name in CALLBACKS if name in given}
    for name, callback in callbacks.items():
        if not callable(callback):
            raise wrong_type(name, "a function", callback)
    return callbacks
