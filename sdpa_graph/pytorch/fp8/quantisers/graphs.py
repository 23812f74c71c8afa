"""The quantisers' graphs. Nothing in them overflows or underflows anywhere in bf16's range."""

import math

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.attention import BATCH, COLUMNS, HEADS, ROWS
from sdpa_graph.nodes.enums import ReductionMode
from sdpa_graph.nodes.int8_attention import KEY_BLOCK, MAX_ROW_LENGTH
from sdpa_graph.pytorch.fp8.quantisers.rows import Rows, Window
from sdpa_graph.pytorch.graphs.declarations import Declarations

SAMPLES = 1024  # of a sequence's keys, for their mean
_INT8_MAX = 127.0
# A row is squared in units of its own size. Within these, a unit and its reciprocal are normal.
_UNIT_RANGE = 2.0**-100, 2.0**100
# Of the binades by which a row's sum of weights exceeds these, its weights take this share.
_FREE_BINADES, _WEIGHTS_SHARE = 8.0, 0.8


def result_name(name: str) -> str:
    """Of a result, which may have an operand's own name."""
    return f"new_{name}"


def operands(declarations: Declarations, window: Window) -> None:
    """Gives those results that the call has a tensor for."""
    rows, given = Rows(declarations, window), declarations.given
    if result_name("key_mean") in given:
        mean = rows.per_head(result_name("key_mean"), _key_mean(rows))
    else:
        mean = rows.per_head("key_mean")
    if result_name("q") in given:
        _queries(rows, mean)
    if result_name("k") in given:
        _keys(rows, mean)
    if result_name("v") in given:
        _values(rows)


def gradient(declarations: Declarations, window: Window) -> None:
    rows, graph = Rows(declarations, window), declarations.graph
    shift = rows.live(rows.rows("score_max", "q"), "q", -math.inf)
    total = rows.live(rows.rows("score_sum_exp", "q"), "q")
    lift = graph.floor((graph.log(total) * math.log2(math.e) - _FREE_BINADES) * _WEIGHTS_SHARE)
    lifted = graph.binary_select(shift + lift * math.log(2), shift, lift > 0.0)
    # A huge shift absorbs some of the lift, so the sum follows what has come of it.
    total = graph.binary_select(total * graph.exp(shift - lifted), total, lift > 0.0)
    is_empty, share = graph.cmp_eq(total, 0.0), 1.0 / _or_one(graph, total)

    x, unit, length = _in_units(rows, "d_o", "q")
    descale = graph.pow2_ceil(length * share * unit)
    descale = graph.binary_select(0.0, descale, is_empty)
    factor = unit / _or_one(graph, descale) * share
    results = {
        "d_o": graph.binary_select(0.0, x * factor, is_empty),
        "dO_descale": descale,
        "score_max": lifted,
        "score_sum_exp": total,
    }
    if "d_lse" in declarations.given:
        results["d_lse"] = graph.binary_select(0.0, rows.rows("d_lse", "q") * share, is_empty)
    for name, result in results.items():
        rows.rows(result_name(name), "q", result)


def _key_mean(rows: Rows) -> GraphTensor:
    """Of evenly spaced live keys. What is not finite counts as 0, and spoils its own block only."""
    graph, k, dim = rows.graph, rows.rows("k", "kv"), rows.dim("k", SAMPLES)
    template = rows.shaped("samples", dim)
    b, h, n, d = (graph.gen_index(template, axis) for axis in range(len(dim)))
    first, count, _ = rows.live_keys
    span = graph.max(count, SAMPLES)
    row = n * (span // SAMPLES) + n * graph.mod(span, SAMPLES) // SAMPLES
    row = row if first is None else row + first
    keys, is_live = k[b, h, row, d], n < count
    if (seen := rows.shown("kv")) is not None:
        batch, heads, _, _ = seen.get_dim()
        is_live = is_live & seen[0 if batch == 1 else b, 0 if heads == 1 else h, row, 0]
        count = graph.reduction(graph.binary_select(1.0, 0.0, is_live), ReductionMode.ADD)
        count.set_dim(rows.dim("k", 1))
    terms = graph.binary_select(keys * (1 / SAMPLES), 0.0, abs(keys) < math.inf)
    terms = graph.binary_select(terms, 0.0, is_live)
    total = graph.reduction(terms, ReductionMode.ADD).set_dim(rows.dim("k", 1))
    return total * (SAMPLES / graph.min(graph.max(count, 1), SAMPLES))


def _queries(rows: Rows, mean: GraphTensor) -> None:
    graph, q = rows.graph, rows.operand("q", "q")
    largest = _of_rows(rows, "q", "q", q, ReductionMode.AMAX)
    if (size := rows.query_block) > 1:
        blocks = _finite_or_nan(graph, graph.block_amax(largest, size, ROWS)) / _INT8_MAX
        descale = _of_each_row(graph, blocks, largest, size)
    else:
        descale = _finite_or_nan(graph, largest) / _INT8_MAX
    b, h, d = (graph.gen_index(q, axis) for axis in (BATCH, HEADS, COLUMNS))
    own_mean = mean[b, h // (rows.heads("q") // mean.get_dim()[HEADS]), 0, d]
    offset = _of_rows(rows, "q", "q", q * own_mean, ReductionMode.ADD)
    rows.rows(result_name("q"), "q", _divided(graph, q, descale))
    rows.rows(result_name("q_descale"), "q", rows.live(descale, "q"))
    rows.rows(result_name("score_offset"), "q", rows.live(offset, "q"))


def _keys(rows: Rows, mean: GraphTensor) -> None:
    graph = rows.graph
    half = rows.live(rows.rows("k", "kv") * 0.5 - mean * 0.5, "kv")  # which cannot overflow
    largest = _of_rows(rows, "k", "kv", half, ReductionMode.AMAX)
    descale = _finite_or_nan(graph, graph.block_amax(largest, KEY_BLOCK, ROWS)) / (_INT8_MAX / 2)
    divisor = _of_each_row(graph, descale * 0.5, largest, KEY_BLOCK)
    rows.rows(result_name("k"), "kv", _divided(graph, half, divisor))
    rows.per_head(result_name("k_descale"), descale)


def _values(rows: Rows) -> None:
    graph = rows.graph
    x, unit, length = _in_units(rows, "v", "kv")
    descale = graph.pow2_ceil(graph.block_amax(length * unit, KEY_BLOCK, ROWS))
    rows.rows(
        result_name("v"),
        "kv",
        x * (unit / _of_each_row(graph, _or_one(graph, descale), unit, KEY_BLOCK)),
    )
    rows.per_head(result_name("v_descale"), descale)


def _in_units(rows: Rows, name: str, side: str) -> tuple[GraphTensor, GraphTensor, GraphTensor]:
    """(the tensor in units, each row's unit, its 2-norm in units as a share of the longest)."""
    graph, x = rows.graph, rows.operand(name, side)
    largest = _of_rows(rows, name, side, x, ReductionMode.AMAX)
    unit = graph.pow2_ceil(graph.min(graph.max(largest, _UNIT_RANGE[0]), _UNIT_RANGE[1]))
    x = x * (1.0 / unit)
    length = _finite_or_nan(graph, _of_rows(rows, name, side, x, ReductionMode.NORM2))
    return x, unit, length * (1 / MAX_ROW_LENGTH)


def _of_rows(rows: Rows, name: str, side: str, x: GraphTensor, mode: ReductionMode) -> GraphTensor:
    """`x` has the named tensor's dim."""
    return rows.graph.reduction(x, mode).set_dim(rows.dim(name, rows.longest(side), 1))


def _of_each_row(
    graph: PyGraph, blocks: GraphTensor, column: GraphTensor, size: int
) -> GraphTensor:
    """Each block's number, for every row of a column."""
    b, h, row = (graph.gen_index(column, axis) for axis in (BATCH, HEADS, ROWS))
    return blocks[b, h, row // size, 0]


def _divided(graph: PyGraph, x: GraphTensor, divisor: GraphTensor) -> GraphTensor:
    """By a reciprocal for each row. A tiny divisor has none, so both sides are lifted first."""
    lift = graph.binary_select(_UNIT_RANGE[1], 1.0, divisor < _UNIT_RANGE[0])
    return x * lift * (1.0 / _or_one(graph, divisor * lift))


def _finite_or_nan(graph: PyGraph, magnitude: GraphTensor) -> GraphTensor:
    return graph.binary_select(magnitude, math.nan, magnitude < math.inf)


def _or_one(graph: PyGraph, divisor: GraphTensor) -> GraphTensor:
    return graph.binary_select(1.0, divisor, graph.cmp_eq(divisor, 0.0))
