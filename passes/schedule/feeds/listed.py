"""Rows that are looked up one by one: small pages, or keys that are gathered."""

from sdpa_graph.nodes.dtypes import INT32, INT64
from sdpa_graph.nodes.elements import Address
from sdpa_graph.nodes.specs.feeds import Listed
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.nodes.values import TRUE, ZERO, Parameter, cast, constant, where
from sdpa_graph.passes.schedule.feeds.rows import Rows


def listed(name: str, rows: Rows) -> Listed:
    buffer, dimensions = rows.access.buffer, rows.dimensions
    if rows.d.size % rows.vector or rows.d in rows.is_live.axes:
        raise rows.declined("are not read in whole vectors of 16 bytes")
    # A narrow offset takes one shuffle, and half the registers.
    is_large = buffer.is_ragged or buffer.span_bytes // VECTOR_BYTES >= 2**31
    dtype = INT64 if is_large else INT32
    offset = constant(0, dtype) if rows.start is None else cast(rows.start, dtype)
    for n, (index, _, stride) in enumerate(dimensions):
        offset += cast(index, dtype) * Parameter(f"{name}_step_{n}", stride // rows.vector, dtype)
    return Listed(
        features=rows.d.size,
        base=Hook(Address(buffer, (ZERO,) * len(buffer.shape), TRUE)),
        offset=Hook(where(rows.is_live & rows.row.in_range, offset, -1)),
    )
