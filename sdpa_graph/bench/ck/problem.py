"""One attention problem in CK's terms, with CK's counts and tolerances."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import accumulate

from sdpa_graph.nodes.dtypes import DataType


class Precision(StrEnum):
    FP16 = "fp16"
    BF16 = "bf16"
    FP32 = "fp32"

    @property
    def dtype(self) -> DataType:
        return next(dtype for dtype in DataType if dtype.triton_name == self)


class Init(StrEnum):
    """In the order of CK's numbers for them."""

    INTEGERS = "ui"
    UNIFORM = "uf"
    COSINES = "tf"


class MaskKind(StrEnum):
    NONE = "no_mask"
    TOP_LEFT = "mask_top_left"
    BOTTOM_RIGHT = "mask_bottom_right"
    GENERIC = "window_generic"


class BiasKind(StrEnum):
    NONE = "no_bias"
    ELEMENTWISE = "elementwise_bias"
    ALIBI = "alibi"


@dataclass(frozen=True)
class Mask:
    """A query sees `left` keys before its diagonal and `right` after it, or all if negative.

    A generic mask holds CK's y and x there, and keeps i - y < j < i + x.
    """

    kind: MaskKind = MaskKind.NONE
    left: int = -1
    right: int = -1

    def __str__(self) -> str:
        letter = {MaskKind.TOP_LEFT: "t", MaskKind.BOTTOM_RIGHT: "b", MaskKind.GENERIC: "g"}
        return f"{letter[self.kind]}({self.left}:{self.right})" if self.kind in letter else "n"

    @property
    def is_bottom_right(self) -> bool:
        """With no mask, ALiBi still measures from that diagonal."""
        return self.kind in (MaskKind.BOTTOM_RIGHT, MaskKind.NONE)


@dataclass(frozen=True)
class Bias:
    kind: BiasKind = BiasKind.NONE
    rank: int = 0  # how many of the head and batch axes it has, beyond its least

    def __str__(self) -> str:
        return self.kind[0] + f":{self.rank}" * bool(self.rank)


@dataclass(frozen=True)
class Sequences:
    """The queries or the keys."""

    lengths: tuple[int, ...]
    rows: tuple[int, ...]  # that each takes in memory, padding included

    def __str__(self) -> str:
        least, most = min(self.lengths), max(self.lengths)
        return f"{least}..{most}" if least < most else str(most)

    @property
    def longest(self) -> int:
        return max(1, *self.lengths)

    @property
    def starts(self) -> list[int]:
        return [0, *accumulate(self.rows)]

    def only(self, b: int) -> "Sequences":
        return Sequences(self.lengths[b : b + 1], self.rows[b : b + 1])


@dataclass(frozen=True)
class Dropout:
    probability: float
    seed: int
    offset: int
    is_on_device: bool


@dataclass(frozen=True, kw_only=True)
class CkProblem:
    is_group: bool
    queries: Sequences
    keys: Sequences
    slopes: tuple[float, ...]  # ALiBi's, one for each query head
    key_heads: int
    d: int
    d_v: int
    scale: float
    precision: Precision
    inputs_are_bhsd: bool
    outputs_are_bhsd: bool
    mask: Mask
    bias: Bias
    has_dbias: bool
    dropout: Dropout
    is_deterministic: bool
    is_forward: bool
    splits: int | None
    init: Init
    seed: int

    def __str__(self) -> str:
        return f"b={self.batch} s={self.queries} s_k={self.keys}"

    @property
    def options(self) -> str:
        """All but the sizes, which a sweep varies."""
        is_bhsd = self.inputs_are_bhsd, self.outputs_are_bhsd
        layouts = "-".join(dict.fromkeys("bhsd" if each else "bshd" for each in is_bhsd))
        return (
            f"{self.name} [{self.precision}|{self.mode}|{layouts}] "
            f"h:{self.heads}/{self.key_heads}, "
            f"d:{self.d}/{self.d_v}, scale:{self.scale:g}, bias:{self.bias}, "
            f"dbias:{self.has_dbias:d}, p_drop:{self.dropout.probability:g}, "
            f"deterministic:{self.is_deterministic:d}, mask:{self.mask}, seed:{self.seed}"
        ) + f", splits:{self.splits}" * bool(self.splits)

    @property
    def name(self) -> str:
        return "fmha_fwd" if self.is_forward else "fmha_bwd"

    @property
    def mode(self) -> str:
        return "group" if self.is_group else "batch"

    @property
    def batch(self) -> int:
        return len(self.queries.lengths)

    @property
    def heads(self) -> int:
        return len(self.slopes)

    @property
    def scores(self) -> int:
        """As many as a dense tensor of them has."""
        return self.batch * self.heads * self.queries.longest * self.keys.longest

    @property
    def flop(self) -> int:
        """Masks do not lower it."""
        pairs = sum(q * k for q, k in zip(self.queries.lengths, self.keys.lengths, strict=True))
        per_pair = 2 * self.d + 2 * self.d_v if self.is_forward else 6 * self.d + 4 * self.d_v
        return self.heads * pairs * per_pair

    @property
    def bytes_moved(self) -> int:
        queries, keys = sum(self.queries.lengths), sum(self.keys.lengths)
        row = self.precision.dtype.itemsize * (self.d + self.d_v)
        if self.is_forward:
            return row * (self.heads * queries + self.key_heads * keys)
        return self.heads * (2 * row * (queries + keys) + 4 * queries)

    @property
    def tolerance(self) -> float:
        """Both the relative and the absolute one."""
        if self.precision is Precision.FP32:
            return 1e-4
        is_wide = self.precision is Precision.BF16 and min(self.d, self.d_v) > 128
        return 3.2e-2 if is_wide else 1e-2

    def pieces(self) -> Iterator["CkProblem"]:
        """Smaller problems that make up this one: a sequence and a key head each."""
        group = self.heads // self.key_heads
        for b in range(self.batch):
            for head in range(self.key_heads):
                yield replace(
                    self,
                    queries=self.queries.only(b),
                    keys=self.keys.only(b),
                    slopes=self.slopes[head * group : (head + 1) * group],
                    key_heads=1,
                    seed=(self.seed + b * self.key_heads + head) % 2**64,
                )


def alibi_slopes(heads: int) -> tuple[float, ...]:
    whole = 1 << (heads.bit_length() - 1)
    exponents = (2 * (h + 1) if h < whole else 2 * (h - whole) + 1 for h in range(heads))
    return tuple(2.0 ** (-4 * exponent / whole) for exponent in exponents)
