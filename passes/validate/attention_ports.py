"""Rules on the shape and the type of each tensor of an attention node."""

import math
from collections.abc import Iterator

from sdpa_graph.nodes.attention import (
    CALLBACKS,
    HEADS,
    LENGTH_PORTS,
    MASK_BLOCK,
    PAGE_TABLES,
    ROWS,
    AttentionNode,
    is_scale_port,
)
from sdpa_graph.nodes.dtypes import (
    BOOLEAN,
    FLOAT,
    FLOATS,
    FP8,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    SIXTEEN_BIT,
    SUPPORTED,
    WIDE_FLOATS,
    DataType,
)
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.nodes.int8_attention import INT8_NODES, KEY_BLOCK, ROW_PORTS
from sdpa_graph.nodes.sizes import least
from sdpa_graph.nodes.targets import MAX_FEATURES
from sdpa_graph.nodes.tensor import Shape, broadcasts_to
from sdpa_graph.passes.validate.block_scales import block_scaled_types
from sdpa_graph.passes.validate.node_view import NodeView
from sdpa_graph.passes.validate.tensors import MAX_AXIS_SIZE

_AXES_HINT = "axes are (batch, heads, sequence, features) whatever the strides; is one swapped?"
_OPERAND_PORTS = ("q", "k", "v", "dO")
_ROW_INPUTS = ("stats", "stats_residual", "dStats", "score_max", "score_sum_exp", *ROW_PORTS)

_TYPES: dict[str, tuple[DataType, ...]] = {
    **dict.fromkeys((*LENGTH_PORTS, *PAGE_TABLES.values(), "seed", "offset"), INTEGERS),
    **dict.fromkeys(("attn_scale", "alibi_slopes", "sink_token", "dSink_token"), WIDE_FLOATS),
    **dict.fromkeys(("dropout_scale", "dropout_scale_inv", "Stats", "stats"), WIDE_FLOATS),
    **dict.fromkeys(("dropout_mask", "rng_dump", *CALLBACKS), SUPPORTED),
    "bias": (*FLOATS, BOOLEAN),
    "dBias": FLOATS,
    "attn_mask": (BOOLEAN, DataType.UINT8, INT8, INT32, INT64),
    "block_mask": (DataType.UINT8,),
}


def shape_problems(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    dims = view.dims
    ranked = ("q", "k", "v", *PAGE_TABLES.values())
    misshapen = [port for port in ranked if port in dims and len(dims[port]) != 4]
    for port in misshapen:
        message = f"{port} has dim {dims[port]}, but needs 4 axes"
        yield view.invalid(Code.SHAPE_MISMATCH, message, _AXES_HINT)
    if misshapen:
        return
    scores = node.score_shape(dims)
    yield from _operands(view, node, scores)
    yield from _pages(view, scores)
    for port in _own_ports(view):
        dim = dims[port]
        if dim and least(*dim) > 0 and (expected := _expectation(port, dim, dims, scores)):
            message = f"{port} has dim {dim}, but must {expected}"
            yield view.invalid(Code.SHAPE_MISMATCH, message, _AXES_HINT)


def _own_ports(view: NodeView) -> list[str]:
    """Block scales and what they scale have other rules."""
    others = block_scaled_types(view)
    return [port for port in view.ports if port not in others]


def _operands(view: NodeView, node: AttentionNode, scores: Shape) -> Iterator[Problem]:
    dims, (batch, heads, queries, keys) = view.dims, scores
    features = {"k": dims["q"][-1], "v": dims["v"][-1]}
    expected: dict[str, Shape] = {
        **dict.fromkeys(("o", "dO"), (batch, heads, queries, features["v"])),
        **dict.fromkeys(_ROW_INPUTS, (batch, heads, queries, 1)),
        "key_mean": (batch, dims["k"][HEADS], 1, features["k"]),
    }
    for port, role in (("k", "key"), ("v", "value")):
        pages, shared, page_size, _ = dims[port]
        rows = (pages, page_size) if node.is_paged(port) else (batch, keys)
        expected[port] = rows[0], shared, rows[1], features[port]
        expected[f"{port}_descale"] = batch, shared, -(-keys // KEY_BLOCK), 1
        if heads % shared:
            message = f"{heads} query heads cannot share {shared} {role} heads evenly"
            fix = f"use a number of {role} heads that divides {heads}; {_AXES_HINT}"
            yield view.invalid(Code.HEAD_GROUPS, message, fix)
    for port, dim in expected.items():
        if port in view.inputs and dims[port] != dim:
            message = f"{port} has dim {dims[port]}, but beside q {dims['q']} it must be {dim}"
            yield view.invalid(Code.SHAPE_MISMATCH, message, _AXES_HINT)
    for port in "qv":
        if dims[port][-1] > MAX_FEATURES:
            yield view.unsupported(
                Code.HEAD_SIZE,
                f"{port} has {dims[port][-1]} features a head, and the limit is {MAX_FEATURES}",
                f"use narrower heads; {_AXES_HINT}",
            )


def _pages(view: NodeView, scores: Shape) -> Iterator[Problem]:
    batch, _, _, keys = scores
    if keys < 1:
        yield view.invalid(Code.PAGES, f"paged_attention_max_seq_len_kv is {keys}", "use 1 or more")
    if keys > MAX_AXIS_SIZE and any(table in view.dims for table in PAGE_TABLES.values()):
        yield view.unsupported(
            Code.PAGES,
            f"a sequence may have {keys} keys in pages, and the limit is {MAX_AXIS_SIZE}",
            "bound them with max_seqlen_kv, or a graph's paged_attention_max_seq_len_kv",
        )
    for port, table in PAGE_TABLES.items():
        if table in view.dims:
            dim, page_size = view.dims[table], view.dims[port][ROWS]
            pages = -(-keys // page_size)
            if dim != (batch, 1, max(dim[ROWS], pages), 1):
                yield view.invalid(
                    Code.PAGES,
                    f"{table} has dim {dim}, but {keys} keys in pages of {page_size} "
                    f"need {(batch, 1, pages, 1)}",
                    "give each sequence a row with an entry for each of its pages",
                )


def _expectation(port: str, dim: Shape, dims: dict[str, Shape], scores: Shape) -> str:
    """What an option's tensor must be, if it is not."""
    batch, heads, queries, keys = scores
    is_one = math.prod(dim) == 1 and len(dim) <= 4
    if port in ("bias", "dBias", "attn_mask", "dropout_mask", *CALLBACKS):
        return "" if broadcasts_to(dim, scores) else f"broadcast to the scores' {scores}"
    if port in ("attn_scale", "alibi_slopes", "sink_token"):
        shape = batch, heads, 1, 1
        return "" if broadcasts_to(dim, shape) else f"broadcast to {shape}"
    if port in ("seed", "offset", "dropout_scale", "dropout_scale_inv"):
        return "" if is_one else "be (1, 1, 1, 1)"
    if port in ("seq_len_q", "seq_len_kv"):
        return "" if dim == (batch, 1, 1, 1) else f"be {(batch, 1, 1, 1)}"
    if port in ("cu_seq_len_q", "cu_seq_len_kv"):
        return "" if dim in ((batch + 1,), (batch + 1, 1, 1, 1)) else f"be {(batch + 1, 1, 1, 1)}"
    if port == "block_mask":
        blocks = -(-queries // MASK_BLOCK), -(-keys // (8 * MASK_BLOCK))
        fits = len(dim) == 4 and dim[ROWS:] == blocks and broadcasts_to(dim[:ROWS], (batch, heads))
        return "" if fits else f"be {(batch, heads, *blocks)}, or 1 along the batch or the heads"
    if is_scale_port(port) and not is_one:
        owner = port[-1].lower()
        heads = dims[owner][HEADS] if owner in "kv" else heads
        fits = len(dim) == 4 and dim[0] in (1, batch) and heads % dim[HEADS] == 0
        if not fits or dim[ROWS:] != (1, 1):
            return f"be per tensor, (1, 1, 1, 1), or per head, (1 or {batch}, {heads}, 1, 1)"
    return ""


def _allowed_types(port: str, node: AttentionNode, query_type: DataType) -> tuple[DataType, ...]:
    if isinstance(node, INT8_NODES) and port in _OPERAND_PORTS:
        return (INT8,) if port in "qk" else (DataType.FP8_E4M3,)
    if port == "q":
        return (*FP8, *SIXTEEN_BIT) if node.IS_FP8 else WIDE_FLOATS
    if port in _OPERAND_PORTS:
        if query_type not in _allowed_types("q", node, query_type):
            return SUPPORTED  # q is reported
        if query_type in FP8 or (node.IS_FP8 and port != "dO"):
            return FP8
        return (query_type,) if port == "dO" else (query_type, *FP8)
    if port in ("o", "O", "dQ", "dK", "dV"):
        return FLOATS if node.IS_FP8 else WIDE_FLOATS
    return FLOATS if "aptured_" in port else _TYPES.get(port, (FLOAT,))


def type_problems(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    for port in _own_ports(view):
        tensor = view.ports[port]
        allowed = _allowed_types(port, node, view.inputs["q"].data_type)
        if tensor.data_type in (*allowed, DataType.NOT_SET) or allowed == SUPPORTED:
            continue
        names = " or ".join(dtype.name for dtype in allowed)
        fix = f"call set_data_type on {port}"
        if port in _OPERAND_PORTS:
            fix += "; sdpa takes a 16-bit or FLOAT q, and sdpa_fp8 an FP8 k and v"
        elif port == "attn_mask":
            fix += "; numbers to add to the scores go in bias"
        problem = view.unsupported if port in _OPERAND_PORTS else view.invalid
        yield problem(
            Code.DATA_TYPE, f"{port} is {tensor.data_type.name}, but must be {names}", fix
        )
