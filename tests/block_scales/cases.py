"""Graphs of MXFP8 attention, with their inputs and the oracle's view of them."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

import sdpa_graph as sg
from tests.block_scales import oracle
from tests.frontend.graphs import new_graph
from tests.support.memory import LAYOUTS, Sequences
from tests.support.rig import Rig

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
FP4 = torch.float4_e2m1fn_x2
TILED = sg.tensor_reordering.F8_128x4
FORWARD_AXES = {"q": -1, "k": -1, "v": -2}
BACKWARD_AXES = {"q": -1, "k": -1, "v": -1, "dO": -1, "q_T": -2, "k_T": -2, "dO_T": -2}


@dataclass(frozen=True)
class Case:
    heads: tuple[int, int, int] = (2, 1, 1)
    s_q: int = 37
    s_kv: int = 70
    d: int = 48
    d_v: int = 40
    batch: int = 2
    dtype: torch.dtype = E4M3
    result_dtype: torch.dtype = torch.float32
    is_tiled: bool = True
    left: int | None = None
    right: int | None = None
    is_bottom_right: bool = False
    lengths: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    is_ragged: bool = False
    has_sink: bool = False
    has_dropout: bool = False

    @property
    def dims(self):
        (h_q, h_k, h_v), b = self.heads, self.batch
        return {
            "q": (b, h_q, self.s_q, self.d),
            "k": (b, h_k, self.s_kv, self.d),
            "v": (b, h_v, self.s_kv, self.d_v),
            "dO": (b, h_q, self.s_q, self.d_v),
        }

    @property
    def live(self):
        """The lengths of the queries and of the keys."""
        lengths = self.lengths or ([self.s_q] * self.batch, [self.s_kv] * self.batch)
        return [torch.tensor(side).view(-1, 1, 1, 1) for side in lengths]

    def placement(self, port):
        """Of an operand, a result or Stats, as the rig takes it."""
        if not self.is_ragged:
            return {}
        sequences = Sequences(self.lengths[port in ("k", "k_T", "v", "dK", "dV")])
        return {"layout": LAYOUTS["bshd"], "sequences": sequences}

    @property
    def keep(self):
        i, j, (rows, keys) = torch.arange(self.s_q)[:, None], torch.arange(self.s_kv), self.live
        distance = j - i - (keys - rows) * self.is_bottom_right
        left, right = (math.inf if bound is None else bound for bound in (self.left, self.right))
        return (i < rows) & (j < keys) & (distance > -left) & (distance <= right)


RAGGED = Case(lengths=((37, 20), (70, 11)), is_ragged=True)


class Trial:
    """`values` has what the graph reads, and `exact` the same operands dequantised."""

    def __init__(self, case, runner, **options):
        self.case, self.rig = case, Rig(runner, **options)
        self.values, self.exact = {}, {}
        self.scale = case.d**-0.5
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *dim):
        return torch.randn(dim, generator=self._generator, dtype=torch.float64)

    def give(self, name, value, **placement):
        self.values[name] = value
        return self.rig.input(name, value.shape, value.dtype, **placement)

    def operands(self, axes):
        """Each is drawn afresh, with its own power of two for each block, so none can stand in."""
        ports = {}
        for port, axis in axes.items():
            x = self.random(*self.case.dims[port.removesuffix("_T")])
            data, scales = oracle.quantize(x, self.case.dtype, axis)
            scales -= torch.randint(0, 3, scales.shape, generator=self._generator).byte()
            self.exact[port] = oracle.dequantize(data, scales, axis)
            data, scales = self._spoiled(port, data, scales, axis)
            placement = self.case.placement(port)
            if self.case.is_tiled and placement:
                scales = oracle.tiled_by_sequence(scales, axis, placement["sequences"].lengths)
            elif self.case.is_tiled:
                scales = oracle.tiled(scales, axis, as_one_matrix=True)
            ports[port] = self.give(port, data, **placement)
            ports[f"descale_{port}"] = self.give(f"descale_{port}", scales.view(E8M0))
            if self.case.is_tiled:
                ports[f"descale_{port}"].set_reordering_type(TILED)
        return ports

    def _spoiled(self, port, data, scales, axis):
        """With NaN in the padding rows, and in the scales that serve only those."""
        length = self.case.live[port[0] in "kv"]
        rows = torch.arange(data.shape[2])[:, None]
        data = data.float().masked_fill(rows >= length, math.nan).to(data.dtype)
        return data, scales.masked_fill(rows[:: 32 if axis == -2 else 1] >= length, 255)

    @cached_property
    def sink(self):
        """As each row has it."""
        case = self.case
        logits = self.random(1, case.heads[0], 1, 1).float().double()
        self.values["sink_token"] = logits.float()
        is_live = torch.arange(case.s_q)[:, None] < case.live[0]
        return torch.where(is_live & case.has_sink, logits, -math.inf)

    def options(self):
        case = self.case
        alignment = "BOTTOM_RIGHT" if case.is_bottom_right else "TOP_LEFT"
        options = {"attn_scale": self.scale, "diagonal_alignment": sg.diagonal_alignment[alignment]}
        if case.has_sink:
            options["sink_token"] = self.rig.input("sink_token", (1, case.heads[0], 1, 1))
        if case.lengths:
            for name, lengths in zip(("seq_len_q", "seq_len_kv"), case.live, strict=True):
                options[name] = self.give(name, lengths.int())
        if case.is_ragged:
            totals = "max_total_seq_len_q", "max_total_seq_len_kv"
            options |= zip(totals, map(sum, case.lengths), strict=True)
        return options | {"use_padding_mask": bool(case.lengths)}

    def expected(self, function, **more):
        """The exact results, and those with weights in bfloat16."""
        arguments = self.exact, self.scale, self.case.keep, self.sink
        roundings = (lambda x: x), (lambda x: x.bfloat16().double())
        return [function(*arguments, rounded, **more) for rounded in roundings]

    def run(self):
        return {name: x.cpu() for name, x in self.rig.run(self.values).items()}


def forward(case, runner, **options):
    trial = Trial(case, runner, **options)
    rig = trial.rig
    o, stats, amax = rig.graph.sdpa_mxfp8(
        **trial.operands(FORWARD_AXES),
        **trial.options(),
        diagonal_band_left_bound=case.left,
        diagonal_band_right_bound=case.right,
        generate_stats=True,
    )
    rig.output("O", o, case.dims["dO"], case.result_dtype, **case.placement("O"))
    rig.output("Stats", stats, (*case.dims["q"][:3], 1))
    rig.output("amax_O", amax)
    return trial, trial.expected(oracle.forward)


def backward(case, runner, **options):
    trial = Trial(case, runner, **options)
    rig, ports, dropout = trial.rig, trial.operands(BACKWARD_AXES) | trial.options(), 1.0
    saved, _ = trial.expected(oracle.forward)
    for port, x in (("o_f16", saved["O"]), ("dO_f16", trial.random(*case.dims["dO"]))):
        ports[port] = trial.give(port, x.bfloat16(), **case.placement(port))
        trial.exact[port] = x.bfloat16().double()
    ports["stats"] = trial.give("stats", saved["Stats"].float(), **case.placement("stats"))
    if case.has_sink:
        dim = 1, case.heads[0], 1, 1
        ports["dSink_token"] = rig.output("dSink_token", rig.graph.tensor(dim), dim)
    if case.has_dropout:
        mask = (trial.random(*case.dims["q"][:3], case.s_kv) > 0).float()
        factors = {"mask": mask, "up": torch.tensor([2.0]), "down": torch.tensor([0.5])}
        ports["dropout"], dropout = tuple(trial.give(*x) for x in factors.items()), 2 * mask
    results = rig.graph.sdpa_mxfp8_backward(**ports, left_bound=case.left, right_bound=case.right)
    for name, gradient, amax in zip(("dQ", "dK", "dV"), results[:3], results[3:], strict=True):
        dim = case.dims[name[1].lower()]
        rig.output(name, gradient, dim, case.result_dtype, **case.placement(name))
        rig.output(f"amax_{name}", amax)
    return trial, trial.expected(oracle.backward, dropout=dropout)


def requantizing(is_tiled=False, is_nvfp4=False):
    """Dequantises along the rows, and quantises again along the columns."""
    graph = new_graph(FP4 if is_nvfp4 else E4M3)
    x = graph.tensor((2, 64, 96), name="x")
    descale = graph.tensor((2, 128, 4), data_type=E8M0, reordering_type=TILED, name="descale")
    wide = graph.block_scale_dequantize(x, descale, [1, 32])
    y, scale = graph.block_scale_quantize(wide, 32, axis=1, transpose=True)
    y.set_output(True).set_data_type(FP4 if is_nvfp4 else E5M2).set_name("y")
    scale.set_output(True).set_name("scale").set_data_type(E4M3 if is_nvfp4 else E8M0)
    if is_tiled:
        scale.set_reordering_type(TILED)
    return graph
