"""An attention problem, and a row: one pass over it, and who races."""

import random
from dataclasses import dataclass, fields
from enum import StrEnum
from itertools import pairwise
from typing import Literal

# One length for the whole batch, or one for each sequence.
Lengths = int | tuple[int, ...]
# sdpa_graph again, on a plainer problem.
Baseline = Literal["dense", "bf16", "alone"]

_MOST_DECODING_QUERIES = 64


@dataclass(frozen=True, kw_only=True)
class Options:
    """Off by default. An entrant lists those that it has, and a row's title those in use."""

    causal: bool = False  # from the bottom right
    window: int = 0  # the keys that a query sees, its own included
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    bias: bool = False  # for each head, query and key; the batch shares it
    learned_bias: bool = False  # the same, with a gradient
    relative_bias: bool = False  # learned, for each head and distance
    documents: int = 0  # in a sequence
    prefix_lm: bool = False
    block_size: int = 0
    blocks_seen: int = 0  # by each block of queries, in each head
    neighbourhood: int = 0  # its side, in a square image
    top_k: int = 0  # the keys that each query lists, in a batch of one
    latent: bool = False  # V is K's first features
    dropout: float = 0.0
    deterministic: bool = False
    inference: bool = False  # a graph then saves no Stats
    packed: bool = False
    page_size: int = 0
    fp8: bool = False  # every operand and result, as in cuDNN's FP8 nodes
    fp8_cache: bool = False  # K and V, under 16-bit queries
    fp8_module: bool = False  # from bf16 to bf16, with the quantising counted


@dataclass(frozen=True)
class Problem(Options):
    batch: int
    heads: int
    kv_heads: int
    queries: Lengths
    keys: Lengths
    head_size: int
    value_size: int
    layout: Literal["bshd", "bhsd"] = "bshd"
    attn_scale: float | None = None

    def __str__(self) -> str:
        words = [
            f"b={self.batch} h={_pair(self.heads, self.kv_heads)}",
            *([] if self.is_self_attention else [f"q={span(self.query_lengths)}"]),
            f"s={span(self.key_lengths)} d={_pair(self.head_size, self.value_size)} {self.layout}",
            *(name if value is True else f"{name}={value}" for name, value in self.options.items()),
        ]
        return " ".join(words)

    @property
    def options(self) -> dict[str, object]:
        return {x.name: value for x in fields(Options) if (value := getattr(self, x.name))}

    @property
    def scale(self) -> float:
        return self.head_size**-0.5 if self.attn_scale is None else self.attn_scale

    @property
    def query_lengths(self) -> tuple[int, ...]:
        return (self.queries,) * self.batch if isinstance(self.queries, int) else self.queries

    @property
    def key_lengths(self) -> tuple[int, ...]:
        return (self.keys,) * self.batch if isinstance(self.keys, int) else self.keys

    @property
    def is_self_attention(self) -> bool:
        return self.queries == self.keys

    @property
    def is_uneven(self) -> bool:
        return not (isinstance(self.queries, int) and isinstance(self.keys, int))

    @property
    def needs_lengths(self) -> bool:
        return self.is_uneven or self.packed or bool(self.page_size)

    @property
    def is_decoding(self) -> bool:
        return max(self.query_lengths) <= _MOST_DECODING_QUERIES and not self.is_self_attention

    @property
    def pages_a_sequence(self) -> int:
        return -(-max(self.key_lengths) // self.page_size)

    @property
    def prefix_lengths(self) -> list[int]:
        """The keys that every query of a prefix-LM's sequence sees."""
        draw = random.Random(0).randint
        return [draw(length // 8, length // 2) for length in self.key_lengths]

    @property
    def document_lengths(self) -> list[int]:
        """Of all the sequences, one after another."""
        draw = random.Random(0).sample
        cuts = ([0, *sorted(draw(range(1, n), self.documents - 1)), n] for n in self.key_lengths)
        return [end - start for each in cuts for start, end in pairwise(each)]

    @property
    def visible_scores(self) -> float:
        """Of one head, over the batch. By custom, a causal mask leaves exactly half of a square."""
        if seen := self.blocks_seen * self.block_size or self.neighbourhood**2:
            return sum(self.query_lengths) * seen
        if self.prefix_lm:
            return sum(n**2 for n in (*self.key_lengths, *self.prefix_lengths)) / 2
        sides = [*zip(self.query_lengths, self.key_lengths, strict=True)]
        if self.documents:
            sides = [(n, n) for n in self.document_lengths]
        if not self.causal:
            return sum(queries * keys for queries, keys in sides)

        def under_diagonal(rows: int) -> float:
            width = min(self.window or self.top_k or rows, rows)
            return rows * width - width**2 / 2

        return sum(under_diagonal(keys) - under_diagonal(keys - queries) for queries, keys in sides)

    @property
    def cache_bytes(self) -> int:
        """Of K and V, which a step of decoding must read."""
        features = self.head_size + (0 if self.latent else self.value_size)
        element = 1 if self.fp8 or self.fp8_cache else 2
        return sum(self.key_lengths) * self.kv_heads * features * element


class Pass(StrEnum):
    FORWARD = "fwd"
    BACKWARD = "bwd"
    STEP = "step"  # both


@dataclass(frozen=True)
class Row:
    problem: Problem
    timed: Pass
    ours: str  # the entrant through which sdpa_graph runs it
    peers: tuple[str, ...]
    baseline: Baseline | None = None
    busy_processors: int = 0  # that another stream holds

    def __str__(self) -> str:
        busy = f" busy_processors={self.busy_processors}" * bool(self.busy_processors)
        return f"{self.timed} {self.problem}{busy}" + " portable" * (self.ours == "portable")

    @property
    def features(self) -> set[str]:
        """What an entrant needs to take part."""
        p = self.problem
        derived = {
            "backward": self.timed != Pass.FORWARD,
            "lengths": p.needs_lengths,
            "bottom_right": p.causal and not p.is_self_attention,
        }
        return {*p.options, *filter(derived.__getitem__, derived)}

    @property
    def flop(self) -> float:
        """Two products forward and five backward, over the scores that the masks leave."""
        d, d_v = self.problem.head_size, self.problem.value_size
        forward, backward = self.timed != Pass.BACKWARD, self.timed != Pass.FORWARD
        features = forward * (d + d_v) + backward * (3 * d + 2 * d_v)
        return 2 * self.problem.heads * self.problem.visible_scores * features


def _pair(first: int, second: int) -> str:
    return str(first) if first == second else f"{first}/{second}"


def span(lengths: tuple[int, ...]) -> str:
    least, most = min(lengths), max(lengths)
    return str(most) if least == most else f"{least}..{most}"
