"""Attention with INT8 scores and block scales, and its gradients, in primitives.

The weights are coarse exponentials, so e4m3 holds them exactly. Whole binades are subtracted from
the scores, which changes no weight's mantissa, so both directions meet the same weights.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.attention import BATCH, COLUMNS, HEADS, ROWS
from sdpa_graph.nodes.dtypes import FLOAT, FP8_HEADROOM_BITS, FP8_MAX, DataType
from sdpa_graph.nodes.int8_attention import (
    KEY_BLOCK,
    MAX_ROW_LENGTH,
    QUERY_BLOCK,
    SdpaInt8,
    SdpaInt8Backward,
)
from sdpa_graph.nodes.op_table import MAX_WHOLE_SHIFT, Op, ReduceKind
from sdpa_graph.nodes.primitives import (
    Gather,
    Summation,
    amax,
    broadcast_to,
    indices_of,
    matmul,
    reduce_axis,
    repeated,
    transposed,
)
from sdpa_graph.nodes.values import (
    INFINITY,
    ONE,
    ZERO,
    Value,
    apply,
    cast,
    equal,
    exp,
    log,
    maximum,
    where,
)
from sdpa_graph.passes.differentiate import differentiate, sum_to
from sdpa_graph.passes.expand.attention import Results, live_sink, through_score_mod
from sdpa_graph.passes.expand.scores import Scores
from sdpa_graph.passes.expand.slopes import is_one, largest_magnitude

_E4M3 = DataType.FP8_E4M3
_LARGEST, _HEADROOM = FP8_MAX[_E4M3], 2.0**FP8_HEADROOM_BITS
_INT8_LIMIT, _SMALLEST_NORMAL = 128.0, 2.0**-126
# A sink this far above the keys takes the shift with it, so that its own weight stays finite.
_SINK_LEAD = 8.0
_SMALL_MEAN = 0.25  # of the largest centred key, which is about one deviation


def _fixed(x: Value) -> Value:
    """No factor moves in or out of it."""
    return apply(Op.ROUNDED, x)


@dataclass(frozen=True)
class Int8Scores(Scores):
    def of_keys(self, port: str) -> Value:
        """A descale of blocks, as a column with an entry for each key."""
        batch, heads, _, _ = self.ports[port].shape
        b, h, j, _ = indices_of((batch, heads, self.shape[COLUMNS], 1))
        return Gather(self.ports[port], (b, h, j // KEY_BLOCK, ZERO))

    def for_queries(self, x: Value) -> Value:
        return repeated(x, HEADS, self.shape[HEADS])

    @cached_property
    def q_descale(self) -> Value:
        assert isinstance(self.node, SdpaInt8 | SdpaInt8Backward)
        if self.node.scales_each_query:
            return self.live("q_descale")
        b, h, i, _ = indices_of(self.dims["q_descale"])
        return Gather(self.live("q_descale"), (b, h, i // QUERY_BLOCK * QUERY_BLOCK, ZERO))

    @cached_property
    def offset(self) -> Value:
        return _fixed(self.live("score_offset") * self.attn_scale)

    @cached_property
    def plain(self) -> Value:
        """Without a `score_mod`, they stay centred."""
        s = matmul(self.live("q"), transposed(self.live("k")))
        s = s * self.for_queries(transposed(self.of_keys("k_descale")))
        s = s * _fixed(self.q_descale * self.attn_scale)
        return s + self.offset if "score_mod" in self.node.inputs else s

    def centred(self, logit: Value) -> Value:
        """As the scores that are exponentiated count it."""
        return logit if "score_mod" in self.node.inputs else logit - self.offset

    def uncentred(self, logit: Value) -> Value:
        return logit if "score_mod" in self.node.inputs else logit + self.offset


def forward(node: SdpaInt8, a: Int8Scores) -> Results:
    s, sink = a.masked(a.changed), live_sink(a)
    row_max = reduce_axis(ReduceKind.MAX, s, COLUMNS)
    if sink is not None:
        row_max = maximum(row_max, a.centred(sink) - _SINK_LEAD)
    whole = apply(Op.CEIL, row_max * math.log2(math.e)) * math.log(2)
    peak = where(abs(row_max) < MAX_WHOLE_SHIFT, whole, row_max)
    shift = where(equal(peak, -INFINITY), 0.0, peak)
    e = apply(Op.COARSE_EXP, s - shift)
    total = reduce_axis(ReduceKind.SUM, e, COLUMNS)
    if sink is not None:
        total = total + exp(a.centred(sink) - shift)

    v = cast(a.live("v"), FLOAT) * a.of_keys("v_descale")
    summation = Summation(parts=node.kv_splits, part_size=node.kv_split_size)
    o = matmul(e * a.survives, v, summation) / where(equal(total, 0.0), 1.0, total)
    origin = a.uncentred(shift)
    stats = origin + log(total)
    provenance.name(S=a.changed, m=row_max, shift=shift, e=e, total=total)
    return {
        "O": a.checked(o * a.dropout_scale),
        "Stats": a.checked(stats * math.log2(math.e) if node.stats_use_log2 else stats),
        "stats_residual": where(equal(stats, -INFINITY), 0.0, (origin - stats) + log(total)),
        "score_max": a.checked(peak),
        "score_sum_exp": a.checked(total),
        "rng_dump": a.survives,
    }


class _Scaled(NamedTuple):
    """A tensor that is `x * descale`, where `x` fits e4m3."""

    x: Value
    descale: Value


def backward(node: SdpaInt8Backward, a: Int8Scores) -> Results:
    weights = apply(Op.COARSE_EXP, _exponent(a, a.masked(a.changed)) + math.log(_HEADROOM))
    row_dot = a.checked(reduce_axis(ReduceKind.SUM, a.live("dO") * a.live("o"), COLUMNS))
    if "row_dot" in a.ports:
        row_dot = a.checked(a.live("row_dot"))
    delta = row_dot * a.live("dO_descale")
    if "dStats" in a.ports:
        delta = delta - a.live("dStats")
    ds = _gradient_of_scores(node, a, weights, row_dot, delta)
    whole_ds = ds.x * ds.descale
    _, results = through_score_mod(node, a, whole_ds)
    (slope,) = differentiate(
        a.changed, broadcast_to(ONE, a.shape), [a.plain], barrier=a.plain, repeatable=True
    )
    # If every score's slope is 1, a row's sum of dS is known, and so the keys can stay centred.
    stays_centred = is_one(slope)
    g = ds if stays_centred else _gradient_of_plain_scores(node, a, ds, slope)

    # A sum over queries or keys takes one scale, so each operand is rounded again under that.
    k = _keys(a, None if stays_centred else where(_has_large_mean(a), 0.0, a.ports["key_mean"]))
    q = _queries(a, "q", a.q_descale * g.descale, a.dims["k"][HEADS], _INT8_LIMIT)
    do = _queries(a, "dO", a.live("dO_descale"), a.dims["v"][HEADS], _LARGEST)
    rounded, summation = cast(g.x, _E4M3), Summation(is_repeatable=node.use_deterministic_algorithm)
    dq = matmul(rounded, k.x, summation)
    dk = matmul(transposed(rounded), q.x, summation)
    dv = matmul(transposed(cast(weights * a.survives, _E4M3)), do.x, summation)
    provenance.name(S=a.changed, P=weights, delta=delta, dS=ds.x, dq=dq, dk=dk, dv=dv)

    row_sums = []
    measured = results["row_sums"] = ZERO if stays_centred else _measured_row_sums(a, g)
    if (sink := live_sink(a)) is not None:
        row_sums.append(exp(_exponent(a, a.centred(sink))) * delta)
        results["dSink_token"] = sum_to(-row_sums[0], a.dims["sink_token"])
    if "dStats" in a.ports and not node.omits_row_terms:
        row_sums.append(a.live("dStats") * a.live("score_sum_exp"))
    dq = dq * (g.descale * a.for_queries(k.descale))
    for row_sum in row_sums if stays_centred else [measured]:
        # In this order the sums are found first, so that dQ's own pass can finish it.
        dq = row_sum * a.for_queries(a.ports["key_mean"]) + dq
    results |= {
        "dQ": a.checked(dq * a.attn_scale),
        "dK": a.checked(_of_group(dk, q.descale) * a.attn_scale),
        "dV": a.checked(_of_group(dv, do.descale) * (a.dropout_scale / _HEADROOM)),
        "rng_dump": a.survives,
    }
    if "dBias" in node.outputs:
        results["dBias"] = sum_to(whole_ds, a.dims["dBias"])
    return results


def _exponent(a: Int8Scores, logits: Value) -> Value:
    """An empty row's shift is -inf. Subtracting +inf instead gives weights of 0 and no NaN."""
    shift = a.live("score_max")
    return logits - where(equal(shift, -INFINITY), INFINITY, shift)


def _invertible(largest: Value) -> Value:
    return maximum(largest, _SMALLEST_NORMAL)


def _gradient_of_scores(
    node: SdpaInt8Backward, a: Int8Scores, weights: Value, row_dot: Value, delta: Value
) -> _Scaled:
    """Under a bound: a product of two rows is at most that of their lengths."""
    largest = _invertible(amax(a.ports["v_descale"], (*a.dims["v"][:ROWS], 1, 1)))
    shares = a.for_queries(transposed(a.of_keys("v_descale") / largest))
    largest, do_descale = a.for_queries(largest), a.live("dO_descale")
    dp = matmul(a.live("dO"), transposed(a.live("v")))
    reach, room = MAX_ROW_LENGTH**2, _LARGEST / _HEADROOM
    dp_descale = do_descale * largest * a.dropout_scale
    if "dStats" in a.ports or node.is_partial:
        # A whole row's `delta` has a bound without O, so no other kernel needs the rows' products.
        most_delta = abs(delta) if node.is_partial else dp_descale * reach + abs(a.live("dStats"))
        bound = _invertible(dp_descale * reach + most_delta)
        term = dp * _fixed(shares) * _fixed(dp_descale / bound * room)
        offset = -delta / bound * room
    else:  # O is a mean of these very rows of V, so one factor serves every query
        bound = dp_descale * (2 * reach)
        term = dp * _fixed(shares * (room / (2 * reach)))
        offset = -row_dot / (largest * a.dropout_scale) * (room / (2 * reach))
    return _Scaled(weights * (term * a.survives + _fixed(offset)), bound / _LARGEST)


def _gradient_of_plain_scores(
    node: SdpaInt8Backward, a: Int8Scores, ds: _Scaled, slope: Value
) -> _Scaled:
    """Where the form of a `score_mod` does not bound its slope, an extra pass measures."""
    g, _ = through_score_mod(node, a, ds.x)
    gain = largest_magnitude(slope)
    gain = _invertible(amax(g, (*a.shape[:ROWS], 1, 1)) / _LARGEST if gain is None else gain)
    return _Scaled(g / gain, ds.descale * gain)


def _largest_of_head(a: Int8Scores, x: Value) -> Value:
    return amax(x, (*a.dims["k"][:ROWS], 1, 1))


def _has_large_mean(a: Int8Scores) -> Value:
    """For each key head. Rounding would then cost dQ more than all its other errors."""
    centred = _largest_of_head(a, a.ports["k_descale"]) * _INT8_LIMIT
    return _largest_of_head(a, a.ports["key_mean"]) > centred * _SMALL_MEAN


def _measured_row_sums(a: Int8Scores, g: _Scaled) -> Value:
    """Before rounding. The kernels skip this for the heads whose mean is small."""
    terms = where(a.for_queries(_has_large_mean(a)), g.x, 0.0)
    sums, length = reduce_axis(ReduceKind.SUM, terms, COLUMNS) * g.descale, a.length("q")
    return sums if length is None else where(indices_of(sums.shape)[ROWS] < length, sums, 0.0)


def _keys(a: Int8Scores, mean: Value | None) -> _Scaled:
    """With the mean that they are given back."""
    largest = _largest_of_head(a, a.ports["k_descale"]) * _INT8_LIMIT
    if mean is not None:
        largest = largest + _largest_of_head(a, mean)
    descale = _invertible(largest * (1 / _LARGEST))
    # Many of these products are ties, which a GPU's quick quotient would round otherwise.
    k = a.live("k") * _fixed(a.of_keys("k_descale") * _fixed(1.0 / descale))
    return _Scaled(cast(k if mean is None else k + mean / descale, _E4M3), descale)


def _queries(a: Int8Scores, port: str, descales: Value, groups: int, limit: float) -> _Scaled:
    """With one descale for each group of heads. No element of the tensor exceeds `limit`."""
    descale = _invertible(amax(descales, (a.shape[BATCH], groups, 1, 1)) * (limit / _LARGEST))
    shares = _fixed(descales * a.for_queries(_fixed(1.0 / descale)))
    return _Scaled(cast(a.live(port) * shares, _E4M3), descale)


def _of_group(gradient: Value, descale: Value) -> Value:
    if (heads := descale.shape[HEADS]) != gradient.shape[HEADS]:
        gradient = reduce_axis(ReduceKind.SUM, gradient, HEADS, heads)
    return gradient * descale
