"""Attention and its gradients in primitives. FP8 adds only multiplications, casts and amaxes."""

from collections.abc import Mapping
from dataclasses import dataclass

from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.dtypes import FLOAT, FP8_HEADROOM_BITS
from sdpa_graph.nodes.ops import ReduceKind
from sdpa_graph.nodes.primitives import Index, amax, matmul, reduce_axis, transposed
from sdpa_graph.nodes.values import (
    INFINITY,
    Parameter,
    Value,
    all_of,
    cast,
    equal,
    exp,
    log,
    where,
)

HEADS, ROWS, COLUMNS = 1, 2, 3

Ports = Mapping[str, Value]


@dataclass(frozen=True)
class _Attention:
    """What the two directions share."""

    node: AttentionNode
    ports: Ports

    @property
    def attn_scale(self) -> Value:
        return Parameter("attn_scale", self.node.attn_scale, FLOAT)

    def scaled(self, x: Value, *factors: str) -> Value:
        """`x` times the named scales, which only FP8 nodes have."""
        for factor in factors:
            if factor in self.ports:
                x = x * self.ports[factor]
        return x

    def live(self, port: str) -> Value:
        """An operand with zeros in its padding rows, whose memory may hold anything."""
        x = self.ports[port]
        if not self.node.use_padding_mask:
            return x
        length = self.ports["seq_len_kv" if port in ("k", "v") else "seq_len_q"]
        return where(Index(4, ROWS, x.shape[ROWS]) < length, x, 0)

    def scores(self) -> Value:
        s = matmul(self.live("q"), transposed(self.live("k")))
        s = self.scaled(s * self.attn_scale, "descale_q", "descale_k")
        i, j = Index(4, ROWS, s.shape[ROWS]), Index(4, COLUMNS, s.shape[COLUMNS])
        keep = []
        if self.node.right_bound is not None:
            keep.append(j <= i + self.node.right_bound)
        if self.node.use_padding_mask:
            keep += [i < self.ports["seq_len_q"], j < self.ports["seq_len_kv"]]
        return where(all_of(keep), s, -INFINITY) if keep else s

    def rounded(self, x: Value, scale: str) -> Value:
        """`x` as an operand of the next product."""
        return cast(self.scaled(x, scale), self.ports["q"].dtype)

    def summed_over_group(self, gradient: Value, port: str) -> Value:
        heads = self.ports[port].shape[HEADS]
        if heads == gradient.shape[HEADS]:
            return gradient
        return reduce_axis(ReduceKind.SUM, gradient, HEADS, heads)


def forward(node: AttentionNode, ports: Ports) -> dict[str, Value]:
    a = _Attention(node, ports)
    s = a.scores()

    # A row with no visible key gives O = 0 and Stats = -inf.
    peak = reduce_axis(ReduceKind.MAX, s, COLUMNS)
    shift = where(equal(peak, -INFINITY), 0.0, peak)
    e = exp(s - shift)
    total = reduce_axis(ReduceKind.SUM, e, COLUMNS)
    divisor = where(equal(total, 0.0), 1.0, total)

    # Weights are rounded before they are normalised, or a long row's would all underflow in FP8.
    headroom = 2.0**FP8_HEADROOM_BITS if node.IS_FP8 else 1.0
    o = matmul(cast(e * headroom, ports["q"].dtype), a.live("v")) / (divisor * headroom)
    o = a.scaled(o, "scale_s", "descale_s", "descale_v")
    return {
        "O": a.scaled(o, "scale_o"),
        "Stats": shift + log(total),
        "amax_s": amax(e / divisor),
        "amax_o": amax(o),
    }


def backward(node: AttentionNode, ports: Ports) -> dict[str, Value]:
    a = _Attention(node, ports)
    q, k, v, o, do, stats = map(a.live, ("q", "k", "v", "o", "dO", "stats"))

    # An empty row has Stats = -inf. Subtracting +inf instead gives P = 0 and no NaN.
    p = exp(a.scores() - where(equal(stats, -INFINITY), INFINITY, stats))
    delta = a.scaled(reduce_axis(ReduceKind.SUM, do * o, COLUMNS), "descale_dO", "descale_o")
    dp = a.scaled(matmul(do, transposed(v)), "descale_dO", "descale_v")
    ds = p * (dp - delta) * a.attn_scale

    p_rounded, ds_rounded = a.rounded(p, "scale_s"), a.rounded(ds, "scale_dP")
    dv = a.summed_over_group(matmul(transposed(p_rounded), do), "v")
    dk = a.summed_over_group(matmul(transposed(ds_rounded), q), "k")
    gradients = {
        "dQ": a.scaled(matmul(ds_rounded, k), "descale_dP", "descale_k"),
        "dK": a.scaled(dk, "descale_dP", "descale_q"),
        "dV": a.scaled(dv, "descale_s", "descale_dO"),
    }
    results = {"amax_dP": amax(ds)}
    for name, gradient in gradients.items():
        results[name] = a.scaled(gradient, f"scale_{name}")
        results[f"amax_{name}"] = amax(gradient)
    return results
