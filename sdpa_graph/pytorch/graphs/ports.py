"""Declares a call's tensors as the attention nodes take them."""

import math
from functools import cached_property

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.graph import Packing
from sdpa_graph.nodes.int8_attention import KEY_BLOCK
from sdpa_graph.nodes.sizes import gcd, never_one
from sdpa_graph.nodes.tensor import VECTOR_BYTES, Shape
from sdpa_graph.pytorch.calls.options import PER_HEAD, PER_SCORE, Extent
from sdpa_graph.pytorch.graphs.declarations import Declarations

_ONE = (1, 1, 1, 1)


class Ports:
    """Each method declares an input, or else makes `result` the output of that name."""

    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._given = declarations.given

    @cached_property
    def batch(self) -> int:
        starts = self._given.get("cu_seqlens_q")
        return never_one(self._given["q"].shape[0] if starts is None else starts.shape[0] - 1)

    def longest(self, side: str) -> int:
        """The most queries ("q") or keys ("kv") that a sequence has."""
        if f"cu_seqlens_{side}" in self._given or (side == "kv" and "page_table" in self._given):
            return self._declarations.integers[side == "kv"]
        return self._given[side[0]].shape[2]

    def rows(self, name: str, side: str, result: GraphTensor | None = None) -> GraphTensor:
        """A tensor with a row, or one number, for each query or each key."""
        given = self._given[name]
        _, heads, rows, features = (*given.shape, 1)[:4]
        stride = (*given.stride, 1)[:4]
        if f"cu_seqlens_{side}" not in self._given:
            return self._declare(
                name, result, (self.batch, int(heads), rows, int(features)), stride
            )
        dim = self.batch, int(heads), self.longest(side), int(features)
        tensor = self._declare(name, result, dim, stride)
        step = int(stride[2])
        bound_name = "max_seqlen" if side == "q" else "max_seqlen_kv"
        fill = -math.inf if name == "lse" else 0.0
        has_gaps = f"seqlens_{side}" in self._given
        self._declarations.packings[name] = Packing(rows, bound_name, fill, has_gaps)
        if features > 1:  # a sequence starts wherever a row does
            tensor.set_alignment(math.gcd(given.alignment, step * given.dtype.itemsize))
        return tensor.set_ragged_offset(self.starts(side)).set_ragged_offset_multiplier(step)

    def key_blocks(self, name: str) -> GraphTensor:
        """One number for each block of a sequence's keys."""
        _, shape, stride, _ = self._given[name]
        blocks = -(-self.longest("kv") // KEY_BLOCK)
        return self._declare(name, None, (self.batch, int(shape[1]), blocks, 1), stride)

    def key_mean(self) -> GraphTensor:
        _, (_, heads, _, features), stride, _ = self._given["key_mean"]
        return self._declare("key_mean", None, (self.batch, int(heads), 1, int(features)), stride)

    def pages(self, name: str) -> GraphTensor:
        (pages, *sizes), stride = self._given[name].shape, self._given[name].stride
        return self._declare(name, None, (pages, *map(int, sizes)), stride)

    def page_table(self) -> GraphTensor:
        _, (_, pages), (row, entry), _ = self._given["page_table"]
        return self._declare(
            "page_table", None, (self.batch, 1, pages, 1), (row, row, entry, entry)
        )

    def starts(self, side: str) -> GraphTensor:
        return self._declarations.input(f"cu_seqlens_{side}")

    def lengths(self, side: str) -> GraphTensor:
        (step,) = self._given[f"seqlens_{side}"].stride
        return self._declare(f"seqlens_{side}", None, (self.batch, 1, 1, 1), (step, 1, 1, 1))

    def with_extent(self, extent: Extent, name: str) -> GraphTensor:
        """One of the SCORE_OPTIONS, or its gradient."""
        return {PER_SCORE: self._per_score, PER_HEAD: self._per_head}[extent](name)

    def _per_score(self, name: str) -> GraphTensor:
        """An axis that was expanded is a broadcast again, so kernels load less."""
        _, shape, stride, _ = self._given[name]
        whole = self.batch, int(self._given["q"].shape[1]), self.longest("q"), self.longest("kv")
        axes = zip(shape, whole, stride, strict=True)
        varies = [size == full and full != 1 and step != 0 for size, full, step in axes]
        dim = tuple(size if does else 1 for size, does in zip(whole, varies, strict=True))
        return self._of_any_length(name, dim, stride)

    def captured(self, name: str) -> GraphTensor:
        _, shape, stride, _ = self._given[name]
        return self._of_any_length(name, shape or (1,), stride or (1,))

    def _of_any_length(self, name: str, dim: Shape, stride: Shape) -> GraphTensor:
        """Two kernels serve all lengths: one for rows of whole vectors, and one for the rest."""
        tensor = self._declare(name, None, dim, stride)
        itemsize = self._given[name].dtype.itemsize
        steps = (step for size, step in zip(dim[:-1], stride, strict=False) if size != 1)
        if gcd(*steps) * itemsize % VECTOR_BYTES:
            tensor.set_alignment(itemsize)
        return tensor

    def _per_head(self, name: str) -> GraphTensor:
        _, shape, stride, _ = self._given[name]
        batch = self.batch if len(shape) == 2 and shape[0] > 1 else 1
        return self._declare(
            name, None, (batch, int(shape[-1]), 1, 1), (stride[0], stride[-1], 1, 1)
        )

    def number(self, name: str, result: GraphTensor | None = None) -> GraphTensor:
        tensor = self._declare(name, result, _ONE, _ONE)
        return tensor.set_alignment(self._given[name].dtype.itemsize)

    def _declare(
        self, name: str, result: GraphTensor | None, dim: Shape, stride: Shape
    ) -> GraphTensor:
        if result is None:
            return self._declarations.input(name, dim, stride)
        return self._declarations.output(name, result, dim, stride)
