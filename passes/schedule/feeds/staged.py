"""Feeds from workspace that an earlier stage has laid out in whole blocks."""

import math

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Buffer, Slot
from sdpa_graph.nodes.specs.feeds import Feed, Staged, TensorMap
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ZERO, Parameter, Value
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.schedule.feeds import blocks_of
from sdpa_graph.passes.schedule.feeds.rows import swizzle
from sdpa_graph.passes.schedule.feeds.windows import MAX_COORDINATE
from sdpa_graph.passes.schedule.masks.bounds import FIRST

_BLOCK = Slot("block", INT32, ())


def workspace_map(buffer: Buffer, box: Shape, staging: Staging) -> tuple[TensorMap, Value]:
    """Maps a buffer of (batch, heads, ...) as one matrix or vector. Gives a head's start too."""
    columns = buffer.shape[-1:] if len(box) == 2 else ()
    rows = math.prod(buffer.shape) // math.prod(columns)
    if rows > MAX_COORDINATE:
        raise DeclinedError("its workspace has more than 2**31 rows")
    batch, heads = buffer.shape[:2]
    head = staging.sequence * Parameter(f"{buffer.name}_heads", heads, INT32)
    head += staging.domain.h // staging.group
    start = head * Parameter(f"{buffer.name}_rows", rows // batch // heads, INT32)
    swizzle_bytes = swizzle(box, buffer.dtype) if columns else 0
    return TensorMap(buffer, (rows, *columns), (*columns, 1), box, swizzle_bytes), start


def transposed_feed(buffer: Buffer, box: Shape, blocks: int, staging: Staging) -> Feed:
    """Of what `Staging.transposed` made."""
    tensor_map, start = workspace_map(buffer, box, staging)
    *_, features, tile = buffer.shape
    at = start + staging.place(FIRST) // tile * features + _BLOCK * box[0], ZERO
    return _feed(Staged(map=tensor_map, at=Hook(at)), blocks)


def vector_feed(buffer: Buffer, length: int, blocks: int, staging: Staging) -> Feed:
    """Of what `Staging.vectors` made. A block is a piece of one vector."""
    tensor_map, start = workspace_map(buffer, (length,), staging)
    at = start + staging.place(FIRST) + _BLOCK * Parameter("padded_rows", staging.rows, INT32)
    return _feed(Staged(map=tensor_map, at=Hook((at,))), blocks)


def _feed(source: Staged, blocks: int) -> Feed:
    return Feed(source=source, memory=blocks_of(source.map, blocks), blocks=blocks)
