"""The four composite attention nodes. They exist only until `expand`."""

from dataclasses import dataclass
from typing import ClassVar

from sdpa_graph.nodes.operations import Node

LENGTH_PORTS = ("seq_len_q", "seq_len_kv")


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionNode(Node):
    IS_FP8: ClassVar[bool] = False
    OPTIONAL_PORTS = (*LENGTH_PORTS, "Stats")

    attn_scale: float = 1.0
    # Query i sees the keys j <= i + right_bound. 0 is causal, None is unbounded.
    right_bound: int | None = None
    use_padding_mask: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Sdpa(AttentionNode):
    KIND = "sdpa"
    INPUTS: ClassVar[tuple[str, ...]] = ("q", "k", "v", *LENGTH_PORTS)
    OUTPUTS: ClassVar[tuple[str, ...]] = ("O", "Stats")


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaBackward(AttentionNode):
    KIND = "sdpa_backward"
    INPUTS: ClassVar[tuple[str, ...]] = ("q", "k", "v", "o", "dO", "stats", *LENGTH_PORTS)
    OUTPUTS: ClassVar[tuple[str, ...]] = ("dQ", "dK", "dV")


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaFp8(Sdpa):
    KIND = "sdpa_fp8"
    IS_FP8 = True
    INPUTS = (
        *Sdpa.INPUTS,
        *("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o"),
    )
    OUTPUTS = (*Sdpa.OUTPUTS, "amax_s", "amax_o")


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaFp8Backward(SdpaBackward):
    KIND = "sdpa_fp8_backward"
    IS_FP8 = True
    INPUTS = (
        *SdpaBackward.INPUTS,
        *("descale_q", "descale_k", "descale_v", "descale_o", "descale_dO", "descale_s"),
        *("descale_dP", "scale_s", "scale_dQ", "scale_dK", "scale_dV", "scale_dP"),
    )
    OUTPUTS = (*SdpaBackward.OUTPUTS, "amax_dQ", "amax_dK", "amax_dV", "amax_dP")


def is_scalar_port(port: str) -> bool:
    return port.startswith(("scale_", "descale_", "amax_"))
