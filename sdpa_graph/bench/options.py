"""The race's options, and the cases that they ask for."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdpa_graph.bench.cases import Case, Mask, Pass, Shape

TOKENS, LENGTHS, HEADS, HEAD_SIZE, ROUNDS = 16384, (1024, 4096, 16384), 16, 128, 6
_SMALL_LENGTH = 256
_SPELLINGS = {"passes": "pass", "masks": "mask"}


@dataclass(frozen=True)
class RaceOptions:
    """None stands for a default."""

    passes: Sequence[Pass] | None
    masks: Sequence[Mask] | None
    tokens: int | None
    heads: int | None
    kv_heads: int | None
    head_size: int | None
    rounds: int | None
    stages: bool

    @property
    def given(self) -> list[str]:
        names = (_SPELLINGS.get(name, name) for name, value in vars(self).items() if value)
        return [f"--{name.replace('_', '-')}" for name in names]

    def cases(self, batches: Sequence[int], lengths: Sequence[int], is_small: bool) -> list[Case]:
        """Small defaults are for the CPU, which would take hours over the others."""
        heads, head_size = self.heads or HEADS, self.head_size or HEAD_SIZE
        kv_heads = self.kv_heads or heads
        if heads % kv_heads:
            raise ValueError(f"--kv-heads: {heads} query heads cannot share {kv_heads} evenly")
        if batches and self.tokens:
            raise ValueError("--batch and --tokens both set the batch: give only one")
        if 1 in lengths:
            raise ValueError("--length: the race needs 2 or more, or dQ and dK are all zeros")
        tokens = self.tokens or (_SMALL_LENGTH if is_small else TOKENS)
        shapes = [
            Shape(batch, heads, kv_heads, length, head_size, mask, head_size**-0.5)
            for length in lengths or ([_SMALL_LENGTH] if is_small else LENGTHS)
            for batch in batches or [max(tokens // length, 1)]
            for mask in self.masks or Mask
        ]
        return [Case(kind, shape) for shape in shapes for kind in self.passes or Pass]
