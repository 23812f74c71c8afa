"""What is measured: a pass over a shape, and the tensors that it reads and writes."""

from dataclasses import dataclass
from enum import StrEnum

from sdpa_graph.nodes.dtypes import FLOAT, DataType

_FORWARD_SCALES = ("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
_BACKWARD_SCALES = (
    *("descale_q", "descale_k", "descale_v", "descale_o", "descale_dO", "descale_s", "descale_dP"),
    *("scale_s", "scale_dQ", "scale_dK", "scale_dV", "scale_dP"),
)
_FORWARD_AMAXES = ("amax_s", "amax_o")
_BACKWARD_AMAXES = ("amax_dQ", "amax_dK", "amax_dV", "amax_dP")


class Mask(StrEnum):
    NONE = "none"
    CAUSAL = "causal"


class Pass(StrEnum):
    BF16_FORWARD = "bf16-fwd"
    BF16_BACKWARD = "bf16-bwd"
    FP8_FORWARD = "fp8-fwd"
    FP8_BACKWARD = "fp8-bwd"

    @property
    def is_fp8(self) -> bool:
        return self in (Pass.FP8_FORWARD, Pass.FP8_BACKWARD)

    @property
    def is_backward(self) -> bool:
        return self in (Pass.BF16_BACKWARD, Pass.FP8_BACKWARD)

    @property
    def dtype(self) -> DataType:
        return DataType.FP8_E4M3 if self.is_fp8 else DataType.BFLOAT16

    @property
    def method(self) -> str:
        """The name of the graph's method that adds this pass."""
        return "sdpa" + "_fp8" * self.is_fp8 + "_backward" * self.is_backward

    @property
    def inputs(self) -> tuple[str, ...]:
        tensors = ("q", "k", "v", "o", "dO", "stats") if self.is_backward else ("q", "k", "v")
        scales = _BACKWARD_SCALES if self.is_backward else _FORWARD_SCALES
        return tensors + scales if self.is_fp8 else tensors

    @property
    def results(self) -> tuple[str, ...]:
        """The outputs that have the pass's own dtype."""
        return ("dQ", "dK", "dV") if self.is_backward else ("o",)

    @property
    def outputs(self) -> tuple[str, ...]:
        """In the order in which the method returns them."""
        tensors = self.results if self.is_backward else (*self.results, "stats")
        amaxes = _BACKWARD_AMAXES if self.is_backward else _FORWARD_AMAXES
        return tensors + amaxes if self.is_fp8 else tensors


@dataclass(frozen=True)
class Shape:
    """Self-attention over contiguous (batch, heads, length, head size) tensors."""

    batch: int
    heads: int
    kv_heads: int
    length: int
    head_size: int
    mask: Mask
    attn_scale: float

    @property
    def causal(self) -> bool:
        return self.mask is Mask.CAUSAL

    def dims(self, port: str) -> tuple[int, int, int, int]:
        if port in ("q", "o", "dO", "dQ"):
            return self.batch, self.heads, self.length, self.head_size
        if port in ("k", "v", "dK", "dV"):
            return self.batch, self.kv_heads, self.length, self.head_size
        if port == "stats":
            return self.batch, self.heads, self.length, 1
        return 1, 1, 1, 1


@dataclass(frozen=True)
class Case:
    kind: Pass
    shape: Shape

    def __str__(self) -> str:
        return f"{self.kind} s={self.shape.length}" + " causal" * self.shape.causal

    def dtype(self, port: str) -> DataType:
        is_operand = port in ("q", "k", "v", "o", "dO", "dQ", "dK", "dV")
        return self.kind.dtype if is_operand else FLOAT

    @property
    def flop(self) -> int:
        """Two products forward and five backward. A causal mask halves the count."""
        shape = self.shape
        one_product = 2 * shape.batch * shape.heads * shape.length**2 * shape.head_size
        return one_product * (5 if self.kind.is_backward else 2) // (2 if shape.causal else 1)
