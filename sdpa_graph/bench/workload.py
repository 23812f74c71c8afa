"""Inputs for a pass, with calibrated FP8 scales, and the float64 results to hold outputs to."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.bench.cases import Pass, Shape
from sdpa_graph.bench.oracle import exact_attention
from sdpa_graph.nodes.dtypes import FP8_MAX, DataType

OPERANDS = ("q", "k", "v", "dO")


def random_operands(shape: Shape, device: str) -> dict[str, Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return {
        port: torch.randn(shape.dims(port), generator=generator, device=device) for port in OPERANDS
    }


def error_limit(kind: Pass, port: str) -> float:
    """The relative error past which an output on normal random inputs counts as wrong."""
    if port == "stats":
        return 0.001
    if port.startswith("amax"):
        # One element decides an amax, so the rounding errors do not average out.
        return 0.2
    return 0.08 if kind.is_fp8 else 0.006


class Workload:
    """Q, K, V and dO rounded to one dtype, and float64 attention over those rounded values.

    Backward is given the rounded float64 O and Stats, so that every entrant reads the same bytes.
    """

    def __init__(self, shape: Shape, dtype: DataType, operands: Mapping[str, Tensor]) -> None:
        self._dtype = dtype
        self._device = operands["q"].device
        self._scales: dict[str, float] = {}
        self._tensors = {port: self._rounded(port, operands[port]) for port in OPERANDS}

        q, k, v, dO = (self._unscaled(port, self._tensors[port]) for port in OPERANDS)
        self._exact = exact_attention(q, k, v, dO, shape.attn_scale, shape.causal)
        self._tensors["o"] = self._rounded("o", self._exact["o"])
        self._tensors["stats"] = self._exact["stats"].float()
        for port in ("s", "dP", "dQ", "dK", "dV"):
            self._scales[port] = self._scale_for(self._exact[f"amax_{port}"].item())

    def inputs(self, kind: Pass) -> dict[str, Tensor]:
        scales = dict(self._scales)
        if not kind.is_backward:
            # A one-pass softmax rounds its weights before dividing by their sum, so they reach 1.
            scales["s"] = self._scale_for(1.0)
        factors = {f"scale_{port}": scale for port, scale in scales.items()}
        factors |= {f"descale_{port}": 1 / scale for port, scale in scales.items()}
        return {
            port: torch.full((1, 1, 1, 1), factors[port], device=self._device)
            if port in factors
            else self._tensors[port]
            for port in kind.inputs
        }

    def errors(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        """The norm of each output's error over the norm of its float64 value."""
        errors = {}
        for port, output in outputs.items():
            exact = self._exact[port]
            errors[port] = ((self._unscaled(port, output) - exact).norm() / exact.norm()).item()
        return errors

    def _scale_for(self, amax: float) -> float:
        """The largest power of two that keeps `amax` in range. Only FP8 is scaled."""
        if self._dtype not in FP8_MAX or amax == 0:
            return 1.0
        return 2.0 ** math.floor(math.log2(FP8_MAX[self._dtype] / amax))

    def _rounded(self, port: str, x: Tensor) -> Tensor:
        self._scales[port] = self._scale_for(x.abs().max().item())
        return (x.float() * self._scales[port]).to(torch_dtype(self._dtype)).contiguous()

    def _unscaled(self, port: str, x: Tensor) -> Tensor:
        return x.float().double() / self._scales.get(port, 1.0)
