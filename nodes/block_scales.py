"""Nodes with a scale for each block of a tensor: quantising, dequantising and MXFP8 attention."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from sdpa_graph.nodes.attention import LENGTH_PORTS, PAGE_TABLES, Sdpa, SdpaBackward
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.tensor import Shape

MX_BLOCK = 32
# A tile of an F8_128x4 tensor has the scales of 4 blocks in each of 128 lines.
TILE_LINES, TILE_BLOCKS = 128, 4


@dataclass(frozen=True)
class Scaling:
    """The tensor on port `scale` has an entry for each `block` of the last axes of port `data`.

    Tiles of scales follow one another by matrix and then by lines, or with `has_planes` the other
    way round: the first 128 lines of every matrix are one plane, the next 128 another.
    """

    data: str
    scale: str
    block: Shape
    has_planes: bool = False

    def block_for(self, dim: Shape) -> Shape:
        return (1,) * (len(dim) - len(self.block)) + self.block

    def fits(self, dim: Shape) -> bool:
        return 0 < len(self.block) <= len(dim) and min(self.block) > 0

    def tile_axes(self, dim: Shape) -> tuple[int, int] | None:
        """The axes of a tile's lines and of its blocks, if blocks lie along one of the last two."""
        rank = len(dim)
        blocked = [axis for axis, size in enumerate(self.block_for(dim)) if size > 1]
        orders = (rank - 2, rank - 1), (rank - 1, rank - 2)
        return next((axes for axes in orders if rank > 1 and blocked == [axes[1]]), None)

    def scale_dim(self, dim: Shape, is_tiled: bool) -> Shape:
        """For data of `dim`. A last block may be short, but a tile is always whole."""
        counts = [-(-size // block) for size, block in zip(dim, self.block_for(dim), strict=True)]
        if is_tiled and (axes := self.tile_axes(dim)):
            for axis, unit in zip(axes, (TILE_LINES, TILE_BLOCKS), strict=True):
                counts[axis] = -(-counts[axis] // unit) * unit
        return tuple(counts)


def _along_features(*ports: str) -> tuple[Scaling, ...]:
    return tuple(Scaling(port, f"descale_{port}", (1, MX_BLOCK)) for port in ports)


def _along_sequence(*ports: str) -> tuple[Scaling, ...]:
    return tuple(Scaling(port, f"descale_{port}", (MX_BLOCK, 1), has_planes=True) for port in ports)


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizeNode(Node):
    """`transpose` only chooses the strides that the results take if they are given none."""

    KIND = "block_scale_quantize"
    OUTPUTS = ("Y", "scale")

    block_size: int
    axis: int | None = None
    transpose: bool = False

    def blocked_axis(self, rank: int) -> int | None:
        axis = -1 if self.axis is None else self.axis
        return axis % rank if -rank <= axis < rank else None


@dataclass(frozen=True, eq=False, kw_only=True)
class DequantizeNode(Node):
    KIND = "block_scale_dequantize"
    INPUTS = ("input", "descale")

    block_size: Shape
    is_negative_scale: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaMxfp8(Sdpa):
    """Each operand's blocks lie along the axis that its matmul sums."""

    KIND = "sdpa_mxfp8"
    IS_FP8 = True
    SCALINGS: ClassVar[tuple[Scaling, ...]] = _along_features("q", "k") + _along_sequence("v")
    INPUTS = (*Sdpa.INPUTS, "descale_q", "descale_k", "descale_v")
    OUTPUTS = (*Sdpa.OUTPUTS, "amax_o")
    OPTIONAL_INPUTS = (*LENGTH_PORTS, *PAGE_TABLES.values(), "attn_scale", "sink_token")
    OPTIONAL_OUTPUTS = ("Stats",)


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaMxfp8Backward(SdpaBackward):
    """A port that ends in _T has its namesake's dim, but was quantised along the sequence."""

    KIND = "sdpa_mxfp8_backward"
    IS_FP8 = True
    SCALINGS: ClassVar[tuple[Scaling, ...]] = (
        *_along_features("q", "k", "v", "dO"),
        *_along_sequence("q_T", "k_T", "dO_T"),
    )
    INPUTS = (
        *("q", "q_T", "k", "k_T", "v", "o_f16", "dO_f16", "dO", "dO_T", "stats"),
        *(scaling.scale for scaling in SCALINGS),
    )
    OUTPUTS = (*SdpaBackward.OUTPUTS, "amax_dQ", "amax_dK", "amax_dV")
    OPTIONAL_INPUTS = (
        *("seq_len_q", "seq_len_kv", "attn_scale", "sink_token"),
        *("seed", "offset", "dropout_mask", "dropout_scale", "dropout_scale_inv"),
    )
    OPTIONAL_OUTPUTS = ("dSink_token",)

    @property
    def is_repeatable(self) -> bool:
        """Always, as in cuDNN."""
        return True


MxAttention = SdpaMxfp8 | SdpaMxfp8Backward


def scalings_of(node: Node, dims: Mapping[str, Shape]) -> tuple[Scaling, ...]:
    """`dims` has the shape on every port. A node with a wrong axis has a block that fits none."""
    match node:
        case SdpaMxfp8() | SdpaMxfp8Backward():
            return node.SCALINGS
        case DequantizeNode():
            return (Scaling("input", "descale", node.block_size),)
        case QuantizeNode():
            rank = len(dims["input"])
            axis = node.blocked_axis(rank)
            block = () if axis is None else (node.block_size, *[1] * (rank - 1 - axis))
            return (Scaling("input", "scale", block),)
    return ()
