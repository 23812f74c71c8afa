"""The scores, their mask and their dropout: what the two directions of attention share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.attention import COLUMNS, HEADS, MASK_BLOCK, ROWS, Sdpa
from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT32
from sdpa_graph.nodes.enums import DiagonalAlignment
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Gather, broadcast_to, indices_of, matmul, transposed
from sdpa_graph.nodes.sizes import least
from sdpa_graph.nodes.values import (
    INFINITY,
    TRUE,
    ZERO,
    Parameter,
    Value,
    all_of,
    apply,
    cast,
    random_bits,
    walk,
    where,
)
from sdpa_graph.passes.expand.operands import Operands

_EXACT_IN_FLOAT = 2**24


class Callbacks(Protocol):
    def __call__(self, callback: str, /, **arguments: Value) -> Value: ...


@dataclass(frozen=True)
class Scores(Operands):
    call: Callbacks

    @cached_property
    def attn_scale(self) -> Value:
        return self.ports.get("attn_scale", Parameter("attn_scale", self.node.attn_scale, FLOAT))

    @cached_property
    def plain(self) -> Value:
        """The scaled product, as `score_mod` receives it."""
        s = matmul(self.live("q"), transposed(self.live("k")))
        s = self.scaled(s * self.attn_scale, "descale_q", "descale_k")
        return apply(Op.ROUNDED, s) if isinstance(self.node, Sdpa) and self.node.unfuse_fma else s

    @cached_property
    def changed(self) -> Value:
        """The scores before any mask."""
        s = self.plain
        if "score_mod" in self.node.inputs:
            s = broadcast_to(cast(self.call("score_mod", score=s), FLOAT), self.shape)
            if self.plain not in walk([s], stop=lambda value: value is self.plain):
                # Only what follows from a product is fused, tile by tile.
                s = where(indices_of(self.shape)[ROWS] >= 0, s, self.plain)
        if "bias" in self.ports and self.ports["bias"].dtype is not BOOLEAN:
            s = s + self.ports["bias"]
        if self.node.use_alibi_mask:
            s = s + self._slopes() * self._alibi_distance()
        return s

    def masked(self, x: Value, fill: float = -INFINITY) -> Value:
        provenance.name(mask=self._keep)
        return x if self._keep is TRUE else where(self._keep, x, fill)

    @cached_property
    def _keep(self) -> Value:
        return all_of(cast(condition, BOOLEAN) for condition in self._conditions())

    def _conditions(self) -> Iterator[Value]:
        node, (b, h, i, j) = self.node, indices_of(self.shape)
        if node.right_bound is not None:
            yield j - i <= self._shift() + self._bound("right", node.right_bound)
        if node.left_bound is not None:
            yield j - i > self._shift() - self._bound("left", node.left_bound)
        for index, side in ((i, "q"), (j, "kv")):
            if (length := self.length(side)) is not None:
                yield index < length
        if "block_mask" in self.ports:
            bits = self.ports["block_mask"]
            b, h = (x if size > 1 else ZERO for x, size in zip((b, h), bits.shape, strict=False))
            byte = Gather(bits, (b, h, i // MASK_BLOCK, j // (8 * MASK_BLOCK)))
            yield apply(Op.SHIFT_RIGHT, byte, j // MASK_BLOCK % 8) % 2
        if "bias" in self.ports and self.ports["bias"].dtype is BOOLEAN:
            yield self.ports["bias"]
        if "attn_mask" in self.ports:
            yield self.ports["attn_mask"]
        if "mask_mod" in node.inputs:
            yield self.call("mask_mod", score=self.plain)

    def _bound(self, name: str, bound: int) -> Value:
        """Past `reach` a bound changes nothing more, and might overflow."""
        reach = min(self.shape[ROWS] + self.shape[COLUMNS], 2**30)
        return Parameter(name, max(-reach, least(bound, reach)), INT32) if bound else ZERO

    def _shift(self) -> Value:
        """The key that the diagonal gives to query 0."""
        if self.node.diagonal_alignment is DiagonalAlignment.TOP_LEFT:
            return ZERO
        return self.sequences.count("kv") - self.sequences.count("q")

    def _slopes(self) -> Value:
        if "alibi_slopes" in self.ports:
            return self.ports["alibi_slopes"]
        h = indices_of(self.shape)[HEADS]
        n = 1 << (self.shape[HEADS].bit_length() - 1)
        return apply(Op.EXP2, where(h < n, 2 * (h + 1), 2 * (h - n) + 1) * (-4.0 / n))

    def _alibi_distance(self) -> Value:
        *_, i, j = indices_of(self.shape)
        is_causal = self.node.right_bound == 0
        diagonal = i if is_causal else i + self._shift()
        if all(size <= _EXACT_IN_FLOAT for size in self.shape[ROWS:]):
            # Rows and columns convert, not elements.
            diagonal, j = cast(diagonal, FLOAT), cast(j, FLOAT)
        return j - diagonal if is_causal else -abs(j - diagonal)

    @cached_property
    def survives(self) -> Value:
        """Dropout's mask, as 1 or 0."""
        kept: Value = TRUE
        if "dropout_mask" in self.ports:
            kept = cast(self.ports["dropout_mask"], BOOLEAN)
        elif p := self.node.dropout_probability:
            bits = random_bits(self.ports["seed"], self.ports["offset"], indices_of(self.shape))
            kept = bits >= Parameter("threshold", int(p * 2**32) - 2**31, INT32)
        return cast(kept, FLOAT)

    @cached_property
    def dropout_scale(self) -> Value:
        if p := self.node.dropout_probability:
            return Parameter("dropout_scale", 1 / (1 - p), FLOAT)
        return self.ports.get("dropout_scale", cast(1.0, FLOAT))
