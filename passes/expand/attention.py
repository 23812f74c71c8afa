"""Attention and its gradients in primitives. FP8 adds only multiplications, casts and amaxes."""

import math
from collections.abc import Callable

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.attention import COLUMNS, HEADS, ROWS, Sdpa, SdpaBackward
from sdpa_graph.nodes.dtypes import FP8, FP8_HEADROOM_BITS
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.primitives import (
    Summation,
    amax,
    broadcast_to,
    indices_of,
    matmul,
    reduce_axis,
    reshaped,
    transposed,
    with_rank,
)
from sdpa_graph.nodes.values import INFINITY, Value, cast, equal, exp, log, maximum, where
from sdpa_graph.passes.differentiate import differentiate, sum_to
from sdpa_graph.passes.expand.scores import Scores

Results = dict[str, Value]


def forward(node: Sdpa, a: Scores) -> Results:
    s, sink = a.masked(a.changed), live_sink(a)

    # A row with no visible key gives O = 0 and Stats = -inf, or the sink.
    row_max = reduce_axis(ReduceKind.MAX, s, COLUMNS)
    if sink is not None:
        row_max = maximum(row_max, sink)
    shift = where(equal(row_max, -INFINITY), 0.0, row_max)
    e = exp(s - shift)
    total = reduce_axis(ReduceKind.SUM, e, COLUMNS)
    if sink is not None:
        total = total + exp(sink - shift)
    divisor = where(equal(total, 0.0), 1.0, total)

    # Weights are rounded before they are normalised, or a long row's would all underflow in FP8.
    weight_type = a.ports["q"].dtype
    headroom = 2.0**FP8_HEADROOM_BITS if weight_type in FP8 else 1.0
    kept = e * a.survives
    summation = Summation(parts=node.kv_splits, part_size=node.kv_split_size)
    o = matmul(cast(kept * headroom, weight_type), a.live("v"), summation) / (divisor * headroom)
    o = a.checked(a.scaled(o * a.dropout_scale, "scale_s", "descale_s", "descale_v"))
    stats = shift + log(total)
    # What rounding Stats lost: beside a huge maximum, that is the whole logarithm.
    residual = where(equal(stats, -INFINITY), 0.0, (shift - stats) + log(total))
    provenance.name(S=a.changed, m=row_max, shift=shift, e=e, total=total)
    return {
        "O": a.scaled(o, "scale_o"),
        "Stats": a.checked(stats * math.log2(math.e) if node.stats_use_log2 else stats),
        "stats_residual": residual,
        "score_max": a.checked(row_max),
        "score_sum_exp": a.checked(total),
        "rng_dump": a.survives,
        **_amaxes(a, s=a.checked(kept / divisor * a.dropout_scale), o=o),
    }


def backward(node: SdpaBackward, a: Scores) -> Results:
    v, do = a.live("v"), a.live("dO")
    q, k, do_t = (a.live_copy(port, "_T") for port in ("q", "k", "dO"))
    p = _weights(a, a.masked(a.changed))
    delta = _delta(a)
    dp = a.scaled(matmul(do, transposed(v)), "descale_dO", "descale_v")
    kept = p * a.survives * a.dropout_scale
    ds = p * (dp * a.survives * a.dropout_scale - delta)
    d_plain, results = through_score_mod(node, a, ds)
    g = d_plain * a.attn_scale

    summation = Summation(is_repeatable=node.is_repeatable)
    p_rounded = cast(a.scaled(kept, "scale_s"), q.dtype)
    g_rounded = cast(a.scaled(g, "scale_dP"), do.dtype)
    dq = matmul(g_rounded, k, summation)
    dk = matmul(transposed(g_rounded), q, summation)
    dv = matmul(transposed(p_rounded), do_t, summation)
    provenance.name(S=a.changed, P=p, delta=delta, dP=dp, dS=ds, dq=dq, dk=dk, dv=dv)
    gradients = {
        "dQ": a.scaled(dq, "descale_dP", "descale_k"),
        "dK": _summed_over_group(a, dk, k.shape[HEADS], "descale_dP", "descale_q"),
        "dV": _summed_over_group(a, dv, v.shape[HEADS], "descale_s", "descale_dO"),
    }
    gradients = {name: a.checked(gradient) for name, gradient in gradients.items()}
    results |= {name: a.scaled(gradient, f"scale_{name}") for name, gradient in gradients.items()}
    results |= {"rng_dump": a.survives, **_amaxes(a, dP=g, **gradients)}
    if "dBias" in node.outputs:
        results["dBias"] = sum_to(ds, a.dims["dBias"])
    if (sink := live_sink(a)) is not None:
        results["dSink_token"] = sum_to(_sink_terms(a, sink, delta), a.dims["sink_token"])
    return results


def _delta(a: Scores, over_rows: Callable[[Value], Value] = lambda x: x) -> Value:
    """Each row's product of dO and O, less its dStats. `over_rows` is a linear map of the rows."""
    o, do = (a.live_copy(port, "_f16") for port in ("o", "dO"))
    delta = reduce_axis(ReduceKind.SUM, over_rows(do * o), COLUMNS)
    delta = a.scaled(delta, "descale_dO", "descale_o")
    if "dropout_scale_inv" in a.ports:
        delta = delta * (a.dropout_scale * a.ports["dropout_scale_inv"])
    if "dStats" in a.ports:
        delta = delta - over_rows(a.live("dStats"))
    return a.checked(delta)


def _sink_terms(a: Scores, sink: Value, delta: Value) -> Value:
    """Ragged rows are summed first, or workspace would hold delta at the longest length."""
    weights, length = -_weights(a, sink), a.length("q")
    if not a.sequences.ragged or length is None:
        return weights * delta
    is_live = indices_of(weights.shape)[ROWS] < length
    return _delta(a, lambda x: reduce_axis(ReduceKind.SUM, where(is_live, weights * x, 0.0), ROWS))


def _weights(a: Scores, logits: Value) -> Value:
    """The softmax, from what forward kept of each row."""
    stats = a.live("stats")
    # An empty row has Stats = -inf. Subtracting +inf instead gives P = 0 and no NaN.
    exponent = logits - where(equal(stats, -INFINITY), INFINITY, stats)
    if "stats_residual" in a.ports:
        exponent = exponent - a.live("stats_residual")
    return exp(exponent)


def live_sink(a: Scores) -> Value | None:
    """A logit that has no value row. Padding rows have none."""
    sink, length = a.ports.get("sink_token"), a.length("q")
    if sink is None or length is None:
        return sink
    return where(indices_of(a.shape)[ROWS] < length, sink, -INFINITY)


def through_score_mod(node: SdpaBackward, a: Scores, ds: Value) -> tuple[Value, Results]:
    """The gradient of the plain scores, and those of the captured tensors."""
    # Where a score is masked, the function's derivative may be anything.
    d_plain, *others = differentiate(
        a.changed,
        a.masked(ds, 0.0),
        [a.plain, *(a.ports[port] for port in node.captured)],
        barrier=a.plain,
        repeatable=node.is_repeatable,
    )
    if "score_mod_bprop" in node.inputs:
        given = a.call("score_mod_bprop", score=a.plain, dScore=ds)
        d_plain = a.masked(broadcast_to(given, a.shape), 0.0)
    elif "score_mod" not in node.inputs:
        d_plain = ds
    return d_plain, dict(zip(node.captured.values(), others, strict=True))


def _summed_over_group(a: Scores, gradient: Value, heads: int, *scales: str) -> Value:
    """A scale comes after the sum, which the kernel can then take, unless it varies in a group."""
    given = [scale for scale in scales if scale in a.ports]
    early = [scale for scale in given if heads % with_rank(a.ports[scale], 4).shape[HEADS]]
    gradient = a.scaled(gradient, *early)
    if heads != gradient.shape[HEADS]:
        gradient = reduce_axis(ReduceKind.SUM, gradient, HEADS, heads)
    return a.scaled(gradient, *(scale for scale in given if scale not in early))


def _amaxes(a: Scores, **watched: Value) -> Results:
    ports = {f"amax_{name}": x for name, x in watched.items()}
    wanted = {port: (x, a.dims[port]) for port, x in ports.items() if port in a.dims}
    return {port: reshaped(amax(x, dim), dim) for port, (x, dim) in wanted.items()}
