"""Tensor maps whose bounds check ends at a length that is held on the device.

Padding may hold NaN, so dead rows must arrive as zeros. Row r of n live ones is asked for at
(WRAP, n, head, WRAP - n + r, 0), on a row axis of size WRAP, so the rows from n on are out of
bounds. The second axis adds the n rows back, and the first adds 2**64 bytes less WRAP rows, which
the 64-bit address wraps away.

Where the live rows start at f > 0, a box that begins before f is asked for at (0, f, head, r - f,
0) instead. It must then end before n. Each box of a page is one more head, with an n and an f of
its own.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Axis, is_per_head
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.sizes import gcd
from sdpa_graph.nodes.specs.feeds import WRAP, Dense, Paged, TensorMap, Windowed
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import (
    ZERO,
    Constant,
    Parameter,
    Pointwise,
    Value,
    all_of,
    cast,
    maximum,
)
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.schedule.feeds.rows import Dimension, Rows, swizzle
from sdpa_graph.passes.schedule.masks.bounds import prefix_length
from sdpa_graph.passes.simplify.groups import group_size
from sdpa_graph.passes.simplify.identities import conjuncts

MAX_COORDINATE = 2**31 - 1
_WRAP_STRIDE = 2**34
# The rows after which a swizzle repeats.
_SWIZZLE_ROWS = 8
# Larger boxes take few copies as it is, and would take many bands where a sequence ends.
_MOST_BANDED_ROWS = 64


def dense(name: str, rows: Rows, box: Shape, swizzle_bytes: int | None = None) -> Dense:
    inner = [x for x in rows.dimensions if x.at is rows.row]
    outer = [x for x in rows.dimensions if x.at is not rows.row]
    if len(inner) > 1 or not all(is_per_head(x.at) for x in outer):
        raise rows.declined("are not evenly spaced")
    row_stride = sum(x.stride for x in inner) if rows.row.size > 1 else rows.vector
    windowed, _ = _mapped(name, rows, row_stride, outer, box, swizzle_bytes)
    return Dense(**vars(windowed))


def paged(name: str, rows: Rows, block: Shape) -> Paged:
    """A box is as many rows of a block as are sure to lie in one page."""
    in_page = [(size, x) for x in rows.dimensions if (size := _page_size(x.at, rows.row))]
    if len(in_page) != 1 or rows.start is not None:
        raise rows.declined("are not in pages")
    ((page_size, inner),) = in_page
    outer = [x for x in rows.dimensions if x is not inner]
    box_rows = math.gcd(page_size, block[0], *(group_size(x.at, rows.row) for x in outer))
    if box_rows < _SWIZZLE_ROWS:
        raise rows.declined("are in pages that are too small")
    if box_rows < page_size:
        boxes = -(-inner.size // box_rows)
        outer.append(Dimension(inner.at // box_rows, boxes, inner.stride * box_rows))
    dtype = rows.access.buffer.dtype
    width = swizzle(block, dtype) // dtype.itemsize
    strips = block[1] // width
    # Across bands, the bounds check sees only whole strips.
    is_banded = strips > 1 and rows.d.size % width == 0 and box_rows <= _MOST_BANDED_ROWS
    band = _SWIZZLE_ROWS if is_banded else box_rows
    windowed, varying = _mapped(name, rows, inner.stride, outer, (band, width))
    view, bands = windowed.map, box_rows // band
    heads, head_stride = view.shape[2], view.strides[2]
    if is_banded:
        whole = replace(
            view,
            shape=(heads, bands, rows.d.size // width, band, width),
            strides=(head_stride, band * inner.stride, width, inner.stride, 1),
            box=(1, bands, strips, band, width),
        )
    else:
        shape = heads, box_rows, rows.d.size
        whole = replace(view, shape=shape, strides=view.strides[2:], box=view.box[2:])
    return Paged(
        **vars(windowed),
        box=Hook(varying),
        box_rows=box_rows,
        boxes=block[0] // box_rows,
        strips=strips,
        is_banded=is_banded,
        whole_map=whole,
    )


def _page_size(index: Value, row: Axis) -> int | None:
    """If the index is the row's place in a page."""
    match index:
        case Pointwise(op=Op.FLOORMOD, args=(x, Constant(number=size))) if x is row and size > 0:
            return int(size)
    return None


def _mapped(
    name: str,
    rows: Rows,
    row_stride: int,
    outer: Sequence[Dimension],
    box: Shape,
    swizzle_bytes: int | None = None,
) -> tuple[Windowed, Value]:
    """Also gives the part of the head coordinate that changes along the rows."""
    buffer, vector = rows.access.buffer, rows.vector
    first, is_live = _first_row(rows.is_live, rows.row, box[0])
    end = prefix_length(is_live, rows.row)
    if end is None or not row_stride:
        raise rows.declined("are not evenly spaced")
    outer = [x for x in outer if x.stride]
    head_stride = gcd(vector * buffer.is_ragged, *(x.stride for x in outer)) or vector
    heads = 1 + sum((x.size - 1) * x.stride // head_stride for x in outer)
    is_far = buffer.is_ragged and max(heads, row_stride // vector) > WRAP // 4
    if is_far or max(row_stride, head_stride) >= _WRAP_STRIDE or heads > MAX_COORDINATE:
        raise rows.declined("are too far apart")

    head: Value = ZERO
    varying: Value = ZERO
    for n, (index, _, stride) in enumerate(outer):
        term = cast(index, INT32) * Parameter(f"{name}_step_{n}", stride // head_stride, INT32)
        head, varying = (head + term, varying) if is_per_head(index) else (head, varying + term)
    skipped: Value = ZERO
    slides = WRAP + 1
    if rows.start is not None:
        # A start may be too far for the head axis, so the second axis takes whole rows of it.
        row_vectors = Parameter(f"{name}_row_units", row_stride // vector, INT32)
        skipped = (
            rows.start // WRAP * Parameter(f"{name}_leap", WRAP // (row_stride // vector), INT32)
        )
        head = head + cast(rows.start - skipped * row_vectors, INT32)
        slides = heads = MAX_COORDINATE
    tensor_map = TensorMap(
        buffer,
        shape=(WRAP + 1, slides, heads, WRAP, rows.d.size),
        strides=(_WRAP_STRIDE - row_stride, row_stride, head_stride, row_stride, 1),
        box=(1, 1, 1, *box),
        swizzle_bytes=swizzle_bytes or swizzle(box, buffer.dtype),
    )
    window = head, cast(skipped, INT32), ZERO if first is None else first, end
    return Windowed(map=tensor_map, window=Hook(window), has_start=first is not None), varying


def _first_row(is_live: Value, row: Axis, box_rows: int) -> tuple[Value | None, Value]:
    """Where the live rows start, if they are the last box or more, and the other conditions."""
    conditions = conjuncts(is_live)
    for condition in conditions:
        match condition:
            case Pointwise(op=Op.LE, args=(Pointwise(op=Op.SUB, args=(end, count)) as first, x)):
                fewest = count.operands[-1] if count.operands else None
                is_bounded = isinstance(count, Pointwise) and count.op is Op.MAX
                if x is row and is_bounded and isinstance(fewest, Parameter):
                    if fewest.number < box_rows:
                        raise DeclinedError("its window may hide both ends of one tile of keys")
                    if (row < end) in conditions:
                        others = [each for each in conditions if each is not condition]
                        # A box that begins before the first row is not held to any other end.
                        if not {*others} <= {row < x for x in _ends_from(end)}:
                            raise DeclinedError("more than its window hides some of its keys")
                        return maximum(first, 0), all_of(others)
    return None, is_live


def _ends_from(end: Value) -> tuple[Value, ...]:
    """Those that are no lower. A sequence with no query has its length times 0."""
    match end:
        case Pointwise(op=Op.MUL, args=(x, Pointwise(op=Op.MIN, args=(_, Constant(number=1))))):
            return end, x
    return (end,)
