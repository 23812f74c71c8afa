"""What is measured: a pass over a shape, and the work that it takes."""

import random
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from sdpa_graph.nodes.attention import (
    AttentionNode,
    Sdpa,
    SdpaBackward,
    SdpaFp8,
    SdpaFp8Backward,
    is_scale_port,
)
from sdpa_graph.nodes.dtypes import DataType

DROPOUT_RATE = 0.1
# Low enough to bend normal scores, so that a kernel which left it out would fail the check.
SOFTCAP = 5.0

_WIDEST_WINDOW = 1024
_DOCUMENTS = 6  # in a sequence


class Mask(StrEnum):
    NONE = "none"
    CAUSAL = "causal"


class Layout(StrEnum):
    BHSD = "bhsd"
    BSHD = "bshd"


class Variant(StrEnum):
    PLAIN = "plain"
    WINDOW = "window"
    ALIBI = "ALiBi"
    BIAS = "bias"
    DROPOUT = "dropout"
    PADDED = "padded"
    PACKED = "packed"
    DETERMINISTIC = "deterministic"
    SOFTCAP = "softcap"
    DOCUMENTS = "documents"
    PREFIX_LM = "prefix-LM"
    RELATIVE_BIAS = "relative bias"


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
    def _node(self) -> type[AttentionNode]:
        if self.is_fp8:
            return SdpaFp8Backward if self.is_backward else SdpaFp8
        return SdpaBackward if self.is_backward else Sdpa

    @property
    def method(self) -> str:
        """The name of the graph's method that adds this pass."""
        return self._node.KIND

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._node.INPUTS

    @property
    def results(self) -> tuple[str, ...]:
        """The outputs that have the pass's own dtype."""
        return ("dQ", "dK", "dV") if self.is_backward else ("o",)

    @property
    def outputs(self) -> tuple[str, ...]:
        """In the order in which the method returns them."""
        tensors = self.results if self.is_backward else (*self.results, "stats")
        return *tensors, *filter(is_scale_port, self._node.OUTPUTS)


@dataclass(frozen=True)
class Shape:
    """Self-attention, or with `new_queries` a step of decoding from a cache of `length` keys."""

    batch: int
    heads: int
    kv_heads: int
    length: int
    head_size: int
    mask: Mask
    attn_scale: float
    value_size: int | None = None  # where it is not `head_size`
    layout: Layout = Layout.BHSD
    variant: Variant = Variant.PLAIN
    new_queries: int | None = None
    page_size: int | None = None
    has_fp8_cache: bool = False  # under 16-bit queries

    def __str__(self) -> str:
        words = [
            f"b={self.batch} h={self.heads}" + f"/{self.kv_heads}" * (self.kv_heads != self.heads),
            f"q={self.queries}" * self.is_decoding,
            f"s={self.length} d={self.head_size}" + f"/{self.value_size}" * bool(self.value_size),
            self.layout,
            "causal" * self.causal,
            self.variant * (self.variant is not Variant.PLAIN),
            str(self.window or ""),
            f"page={self.page_size}" * bool(self.page_size),
            "FP8 cache" * self.has_fp8_cache,
        ]
        return " ".join(filter(None, words))

    @property
    def causal(self) -> bool:
        return self.mask is Mask.CAUSAL

    @property
    def is_decoding(self) -> bool:
        return self.new_queries is not None

    @property
    def queries(self) -> int:
        return self.new_queries or self.length

    @property
    def window(self) -> int | None:
        """The keys that a query sees, its own included."""
        return min(_WIDEST_WINDOW, self.length // 4) if self.variant is Variant.WINDOW else None

    @property
    def is_uneven(self) -> bool:
        return self.variant in (Variant.PADDED, Variant.PACKED)

    @property
    def lengths(self) -> list[int]:
        """Uneven ones run from a quarter of the length up to all of it, in no order."""
        if not self.is_uneven:
            return [self.length] * self.batch
        draw = random.Random(0).randint
        return [self.length, *(draw(self.length // 4, self.length) for _ in range(self.batch - 1))]

    @property
    def prefixes(self) -> list[int]:
        """For a prefix-LM, the keys that every query of a sequence sees."""
        draw = random.Random(0).randint
        return [draw(self.length // 8, self.length // 2) for _ in range(self.batch)]

    @property
    def documents(self) -> list[list[int]]:
        """The lengths of each sequence's documents."""
        draw = random.Random(0).sample
        cuts = (sorted(draw(range(1, self.length), _DOCUMENTS - 1)) for _ in range(self.batch))
        return [[end - start for start, end in pairwise([0, *each, self.length])] for each in cuts]

    @property
    def visible_scores(self) -> int:
        """Of one head, over the batch. By custom, a causal mask leaves exactly half."""
        if self.is_decoding:
            return self.batch * self.queries * self.length
        if self.window:
            return self.batch * (self.length * self.window - self.window**2 // 2)
        if self.variant is Variant.PREFIX_LM:
            return sum(self.length**2 + prefix**2 for prefix in self.prefixes) // 2
        sequences = self.documents if self.variant is Variant.DOCUMENTS else [self.lengths]
        return sum(side**2 for each in sequences for side in each) // (2 if self.causal else 1)

    def dims(self, port: str) -> tuple[int, int, int, int]:
        """Of an operand, a result or Stats, however it is stored."""
        is_value = port in ("v", "dV", "o", "dO")
        features = 1 if port == "stats" else (is_value and self.value_size) or self.head_size
        if port in ("k", "v", "dK", "dV"):
            return self.batch, self.kv_heads, self.length, features
        return self.batch, self.heads, self.queries, features


@dataclass(frozen=True)
class Case:
    kind: Pass
    shape: Shape
    is_portable: bool = False  # whether sdpa_graph is held to its portable kernels

    def __str__(self) -> str:
        return f"{self.kind} {self.shape}" + " portable" * self.is_portable

    @property
    def flop(self) -> int:
        """Two products forward and five backward, over the scores that the masks leave."""
        shape = self.shape
        key_size, value_size = shape.dims("k")[-1], shape.dims("v")[-1]
        features = 3 * key_size + 2 * value_size if self.kind.is_backward else key_size + value_size
        return 2 * shape.heads * shape.visible_scores * features

    @property
    def cache_bytes(self) -> int:
        """Of K and V, which a step of decoding must read."""
        shape = self.shape
        features = shape.dims("k")[-1] + shape.dims("v")[-1]
        element = 1 if shape.has_fp8_cache else self.kind.dtype.itemsize
        return shape.batch * shape.kv_heads * shape.length * features * element
