"""Inputs for a pass, with calibrated FP8 scales, and the float64 results to hold outputs to.

Float64 would take too long over a large problem. So its sequences and key heads are copies of the
first, each with the signs of its own random features flipped. Flipping a feature of Q and K, or of
V and dO, flips that feature of the results and changes nothing else. Every element is thus checked,
and a kernel that mixes up two heads still fails.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.bench import ports, storage, variants
from sdpa_graph.bench.cases import Case, Pass, Shape
from sdpa_graph.bench.oracle import exact_attention
from sdpa_graph.nodes.dtypes import FP8_MAX, DataType

OPERANDS = ("q", "k", "v", "dO")

_MOST_DISTINCT_ELEMENTS = 2**24  # of the scores, or of K
_SHARED_SIGNS = ("q", "k", "dQ", "dK"), ("v", "o", "dO", "dV")


def random_operands(shape: Shape, device: str) -> dict[str, Tensor]:
    """Of a large problem, only the sequences and heads that cannot be copies."""
    elements = shape.batch * shape.heads * shape.length * max(shape.queries, shape.head_size)
    is_small = elements <= _MOST_DISTINCT_ELEMENTS
    batch = shape.batch if is_small or shape.variant in variants.DIFFER_BY_SEQUENCE else 1
    copies = 1 if is_small or shape.variant in variants.DIFFER_BY_HEAD else shape.kv_heads
    generator = torch.Generator(device).manual_seed(0)

    def draw(port: str) -> Tensor:
        _, heads, rows, size = shape.dims(port)
        return torch.randn(batch, heads // copies, rows, size, generator=generator, device=device)

    return {port: draw(port) for port in OPERANDS}


class Workload:
    """Q, K, V and dO rounded to one dtype, and float64 attention over those rounded values.

    Backward is given the rounded float64 O and Stats, so that every entrant reads the same bytes.
    `kept` is dropout's mask.
    """

    def __init__(
        self,
        shape: Shape,
        dtype: DataType,
        operands: Mapping[str, Tensor],
        kept: Tensor | None = None,
    ) -> None:
        self._shape, self._dtype = shape, dtype
        self._device = operands["q"].device
        self._signs = self._drawn_signs(*operands["k"].shape[:2])
        self._scales: dict[str, float] = {}
        self._options = variants.option_tensors(shape, dtype, self._device)
        self._tensors = {port: self._rounded(port, operands[port]) for port in OPERANDS}

        unscaled = {port: x.double() / self._scales[port] for port, x in self._tensors.items()}
        self._exact = exact_attention(shape, unscaled | self._options, kept)
        if "d_table" in self._exact:
            self._exact["d_table"] *= shape.batch // len(operands["q"])
        self._tensors["o"] = self._rounded("o", self._exact["o"])
        self._tensors["stats"] = self._exact["stats"].float()
        for port in ("s", "dP", "dQ", "dK", "dV"):
            self._scales[port] = _scale_for(dtype, self._exact[f"amax_{port}"].item())

    def inputs(self, kind: Pass) -> dict[str, Tensor]:
        scales = dict(self._scales)
        if not kind.is_backward:
            # A one-pass softmax rounds its weights before dividing by their sum, so they reach 1.
            scales["s"] = _scale_for(self._dtype, 1.0)
        factors = {f"scale_{port}": scale for port, scale in scales.items()}
        factors |= {f"descale_{port}": 1 / scale for port, scale in scales.items()}

        def tensor(port: str) -> Tensor:
            if port in factors:
                return torch.full((1, 1, 1, 1), factors[port], device=self._device)
            if port in self._options:
                return self._options[port]
            whole = self._spread(port, self._tensors[port])
            return storage.stored(self._shape, self._dtype, port, whole)

        return {port: tensor(port) for port in ports.inputs(Case(kind, self._shape))}

    def errors(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        """The norm of each output's error over the norm of its float64 value."""
        errors = {}
        for port, output in outputs.items():
            exact = self._spread(port, self._exact[port])
            # A peer may answer FP8 inputs in 16 bits, and then takes no scale.
            scale = self._scales[port] if output.itemsize == 1 else 1.0
            got = storage.unstored(self._shape, port, output.detach().float())
            errors[port] = (torch.add(exact, got, alpha=-1 / scale).norm() / exact.norm()).item()
        return errors

    def _drawn_signs(self, batch: int, kv_heads: int) -> dict[str, Tensor]:
        """By port. There are none if nothing is copied."""
        shape, generator = self._shape, torch.Generator().manual_seed(0)
        if (batch, kv_heads) == (shape.batch, shape.kv_heads):
            return {}
        signs: dict[str, Tensor] = {}
        for sharers in _SHARED_SIGNS:
            dims = shape.batch, shape.kv_heads, 1, shape.dims(sharers[0])[-1]
            drawn = torch.randint(2, dims, generator=generator, dtype=torch.int8) * 2 - 1
            signs |= dict.fromkeys(sharers, drawn.to(self._device))
        return signs

    def _spread(self, port: str, x: Tensor) -> Tensor:
        """From the distinct sequences and heads to all of them."""
        if not self._signs or port not in ports.TOKEN_PORTS:
            return x
        shape = self._shape
        by_key_head = torch.unflatten(x, 1, (-1, shape.dims(port)[1] // shape.kv_heads))
        if port == "stats":
            return by_key_head.expand(shape.batch, shape.kv_heads, -1, -1, -1).flatten(1, 2)
        return (by_key_head * self._signs[port][:, :, None]).flatten(1, 2)

    def _rounded(self, port: str, x: Tensor) -> Tensor:
        """Held in bf16, which has every FP8 value and, unlike FP8, arithmetic."""
        dtype = ports.describe(self._shape, self._dtype, port).dtype
        self._scales[port] = _scale_for(dtype, x.abs().max().item())
        return (x.float() * self._scales[port]).to(torch_dtype(dtype)).bfloat16()


def _scale_for(dtype: DataType, amax: float) -> float:
    """The largest power of two that keeps `amax` in range. Only FP8 is scaled."""
    if dtype not in FP8_MAX or amax == 0:
        return 1.0
    return 2.0 ** math.floor(math.log2(FP8_MAX[dtype] / amax))
