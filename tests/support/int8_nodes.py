"""The nodes of the block recipe, on operands that torch has quantised."""

from dataclasses import dataclass, fields, replace

import torch
import torch.nn.functional as F

from sdpa_graph.frontend.pygraph import builder_of
from sdpa_graph.nodes.int8_attention import (
    KEY_BLOCK,
    MAX_ROW_LENGTH,
    QUERY_BLOCK,
    SdpaInt8,
    SdpaInt8Backward,
)
from tests.support.cases import E4M3, rig_of

SCORE_MODS = {
    "softcap": lambda tanh, s: tanh(s * 0.25) * 4.0,
    "squares": lambda tanh, s: s * s * 0.125,
}


@dataclass(frozen=True)
class Int8Case:
    b: int = 1
    heads: tuple[int, int] = (2, 1)
    s_q: int = 70
    s_kv: int = 300
    d: int = 64
    d_v: int | None = None
    attn_scale: float | None = None
    causal: bool = False
    left: int | None = None
    lengths: tuple | None = None
    has_bias: bool = False
    has_sink: bool = False
    score_mod: str | None = None
    dropout: float | None = None
    deterministic: bool = False
    is_partial: bool = False  # as in a ring, for backward
    scales_each_query: bool = False
    splits: int | None = None
    sm_count: int | None = None

    but = replace

    def __str__(self):
        changed = (x.name for x in fields(self) if getattr(self, x.name) != x.default)
        return "-".join(f"{x}={getattr(self, x)}".replace(" ", "") for x in changed) or "plain"

    @property
    def scale(self):
        return self.d**-0.5 if self.attn_scale is None else self.attn_scale

    @property
    def ports(self):
        """(dim, dtype) of the inputs of either node."""
        (h, h_kv), d_v, blocks = self.heads, self.d_v or self.d, -(-self.s_kv // KEY_BLOCK)
        queries, keys = (self.b, h, self.s_q), (self.b, h_kv, self.s_kv)
        ports = {
            "q": ((*queries, self.d), torch.int8),
            "k": ((*keys, self.d), torch.int8),
            "v": ((*keys, d_v), E4M3),
            "o": ((*queries, d_v), torch.bfloat16),
            "dO": ((*queries, d_v), E4M3),
            "key_mean": ((self.b, h_kv, 1, self.d), torch.float32),
        }
        for port in ("q_descale", "score_offset", "dO_descale", "score_max"):
            ports[port] = (*queries, 1), torch.float32
        for port in ("k_descale", "v_descale"):
            ports[port] = (self.b, h_kv, blocks, 1), torch.float32
        if self.lengths:
            ports |= dict.fromkeys(("seq_len_q", "seq_len_kv"), ((self.b, 1, 1, 1), torch.int32))
        if self.has_bias:
            ports["bias"] = (1, h, self.s_q, self.s_kv), torch.float32
        if self.has_sink:
            ports["sink_token"] = (1, h, 1, 1), torch.float32
        if self.dropout:
            ports |= dict.fromkeys(("seed", "offset"), ((1, 1, 1, 1), torch.int64))
        return ports


def _add_node(rig, case, kind, outputs, **options):
    taken = {*kind.INPUTS, *kind.OPTIONAL_INPUTS}
    inputs = {port: rig.input(port, *each) for port, each in case.ports.items() if port in taken}
    mod = SCORE_MODS.get(case.score_mod)
    return builder_of(rig.graph).add_attention(
        kind,
        inputs,
        {port: rig.output(port, rig.graph.tensor(dim), dim) for port, dim in outputs.items()},
        {"score_mod": lambda score: mod(rig.graph.tanh, score)} if mod else {},
        has_stats=kind is SdpaInt8,
        attn_scale=case.scale,
        right_bound=0 if case.causal else None,
        left_bound=case.left,
        use_padding_mask=bool(case.lengths),
        dropout_probability=case.dropout,
        scales_each_query=case.scales_each_query,
        **options,
    )


def add_forward(rig, case):
    rows = dict.fromkeys(("score_max", "score_sum_exp"), case.ports["score_max"][0])
    results = _add_node(rig, case, SdpaInt8, rows, kv_splits=case.splits)
    rig.output("O", results["O"], *case.ports["o"])
    rig.output("Stats", results["Stats"], *case.ports["score_max"])


def add_backward(rig, case, outputs=None):
    options = {"use_deterministic_algorithm": case.deterministic, "is_partial": case.is_partial}
    results = _add_node(rig, case, SdpaInt8Backward, outputs or {}, **options)
    for port in "qkv":
        name = f"d{port.upper()}"
        rig.output(name, results[name], case.ports[port][0], torch.bfloat16)


def add_backward_with_row_sums(rig, case):
    add_backward(rig, case, {"row_sums": case.ports["score_max"][0]})


def drawn(case):
    """Q, K, V and dO, and the options' tensors. The keys share an offset, and V's blocks differ."""
    generator = torch.Generator().manual_seed(0)
    ports = [port for port in ("q", "k", "v", "dO", "bias", "sink_token") if port in case.ports]
    data = {port: torch.randn(case.ports[port][0], generator=generator) for port in ports}
    data["k"] += torch.randn(case.d, generator=generator) / 2
    data["v"][:, :, KEY_BLOCK : 2 * KEY_BLOCK] *= 4
    for port, lengths in zip(("seq_len_q", "seq_len_kv"), case.lengths or (), strict=False):
        data[port] = torch.tensor(lengths).view(-1, 1, 1, 1)
    return data | {"seed": 7, "offset": 0}


def forward(case, runner, data):
    return _run(add_forward, case, runner, data | _operands(case, data))


def backward(case, runner, data, saved, add_nodes=add_backward):
    """`saved` is what `forward` gave."""
    do = _under(data["dO"], saved["score_sum_exp"].float())
    descale = _power_of_two(do.norm(dim=3, keepdim=True) / MAX_ROW_LENGTH)
    rows = {"dO": _snapped(_under(do, descale), data), "dO_descale": descale, "o": saved["O"]}
    return _run(add_nodes, case, runner, saved | data | _operands(case, data) | rows)


def _run(add_nodes, case, runner, values):
    return {name: x.cpu() for name, x in rig_of(add_nodes, case, runner).run(values).items()}


def _operands(case, data):
    q, k, v = (data[port] for port in "qkv")
    mean, queries = k.mean(2, True), 1 if case.scales_each_query else QUERY_BLOCK
    q_descale = _block_maxima(q.abs().amax(3), queries) / 127
    k_descale = _block_maxima((k - mean).abs().amax(3), KEY_BLOCK) / 127
    v_descale = _power_of_two(_block_maxima(v.norm(dim=3), KEY_BLOCK) / MAX_ROW_LENGTH)
    return {
        "q": _under(q, _for_rows(q_descale, queries, q)).round(),
        "k": _under(k - mean, _for_rows(k_descale, KEY_BLOCK, k)).round(),
        "v": _snapped(_under(v, _for_rows(v_descale, KEY_BLOCK, v)), data),
        "q_descale": _for_rows(q_descale, queries, q),
        "k_descale": k_descale,
        "v_descale": v_descale,
        "score_offset": (q * mean.repeat_interleave(q.shape[1] // k.shape[1], 1)).sum(3, True),
        "key_mean": mean,
    }


def with_exact_dp(data):
    """V and dO get so few bits that tensor cores, which keep about 14, multiply them exactly."""
    return data | {"step": 16}


def _snapped(x, data):
    return (x / data["step"]).round() * data["step"] if "step" in data else x


def _block_maxima(rows, block):
    return F.pad(rows, (0, -rows.shape[2] % block)).unflatten(2, (-1, block)).amax(3, True)


def _for_rows(blocks, block, x):
    return blocks.repeat_interleave(block, 2)[:, :, : x.shape[2]]


def _power_of_two(x):
    return x.log2().ceil().exp2()


def _under(x, descale):
    return torch.where(descale > 0, x / descale, 0)
