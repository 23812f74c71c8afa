"""Data for a case, what the oracle makes of it, and the verdict on a run."""

from functools import cached_property

import torch

from tests.support import checks, oracle
from tests.support.cases import BACKWARD_SCALES, GRADIENTS, add_backward, add_forward, rig_of

OPERANDS = ("q", "k", "v", "dO")

# All different, and none a power of two, so that no scale can stand in for another.
INPUT_DESCALES = {"descale_q": 0.11, "descale_k": 0.17, "descale_v": 0.29, "descale_dO": 0.047}
# Each scale times its descale. Callers need not make these 1.
MISMATCH = {"s": 1.3, "o": 0.8, "dP": 0.6}

# An online softmax rounds its FP8 weights relative to the running peak, which depends on how many
# keys a kernel takes at a time and from which end. A result may follow any of these.
KEY_TILES = (None, 32, 64, 128, -64, -128)


class Trial:
    """`data` replaces random operands, by a number or a tensor, and `scales` calibrated scales."""

    def __init__(self, case, runner, *, scales=None, garbage=torch.nan, seed=0, **data):
        self.case, self.runner = case, runner
        self._garbage = garbage
        self._given_scales = scales or {}
        self.keep = oracle.visible(
            case.s_q, case.s_kv, causal=case.causal, lengths=case.lengths, device=runner.device
        )
        generator = torch.Generator().manual_seed(seed)
        self.data = {}
        for name in OPERANDS:
            x = torch.randn(case.dim(name), generator=generator)
            x = torch.as_tensor(data.get(name, x)).to(runner.device).double().expand(x.shape)
            if case.is_fp8:
                x = x / (INPUT_DESCALES | self._given_scales)[f"descale_{name}"]
            self.data[name] = oracle.rounded(x, case.dtype)

    # The oracle's side.

    def _differentiated(self, dtype):
        return oracle.differentiate(*self.data.values(), self.keep, self.case.scale, dtype)

    @cached_property
    def exact(self):
        return self._differentiated(torch.float64)

    @cached_property
    def plain(self):
        return self._differentiated(self.case.dtype)

    def fp8_forward(self, scales, *rounding, tile=None):
        q, k, v, _ = self.data.values()
        return oracle.fp8_forward(q, k, v, self.keep, self.case.scale, scales, *rounding, tile=tile)

    def fp8_backward(self, scales, *rounding):
        q, k, v, do = self.data.values()
        o, stats = self._saved(scales)
        return oracle.fp8_backward(
            q, k, v, o, do, stats, self.keep, self.case.scale, scales, *rounding
        )

    def _saved(self, scales):
        """O and Stats for backward. They come from the oracle, so the directions fail apart."""
        if not self.case.is_fp8:
            return oracle.rounded(self.exact["O"], self.case.output_dtype), self.exact["Stats"]
        forward = self.fp8_forward(scales | {"scale_s": 1.0, "descale_s": 1.0})
        return oracle.rounded(forward["O"], self.case.output_dtype), forward["Stats"]

    @cached_property
    def scales(self):
        """Calibrated as a training run would: each amax lands somewhat below the largest value."""
        scales = oracle.unit_scales() | INPUT_DESCALES | self._given_scales

        def calibrate(name, amax, fill):
            scale = fill * 448 / (amax.item() or 1.0)
            scales[f"scale_{name}"] = scale = self._given_scales.get(f"scale_{name}", scale)
            if name in MISMATCH:
                descale = MISMATCH[name] / scale
                scales[f"descale_{name}"] = self._given_scales.get(f"descale_{name}", descale)

        calibrate("s", self.fp8_forward(scales)["amax_s"], 0.9)
        calibrate("o", self.fp8_forward(scales)["amax_o"], 0.8)
        calibrate("dP", self.fp8_backward(scales)["amax_dP"], 0.7)
        amaxes = self.fp8_backward(scales)
        for name, fill in zip(GRADIENTS, (0.6, 0.5, 0.4), strict=True):
            calibrate(name, amaxes[f"amax_{name}"], fill)
        names = (*BACKWARD_SCALES, "scale_o")
        return {name: torch.tensor(scales[name], dtype=torch.float32).item() for name in names}

    # The compiler's side.

    def inputs(self):
        """Every input of either direction by name, with garbage in the padding rows."""
        scales = self.scales if self.case.is_fp8 else {}
        values = self.data | dict(zip(("o", "stats"), self._saved(scales), strict=True))
        if self.case.lengths:
            values = {n: x.masked_fill(self._padding(n), self._garbage) for n, x in values.items()}
            for name, lengths in zip(("seq_len_q", "seq_len_kv"), self.case.lengths, strict=True):
                values[name] = torch.tensor(lengths).view(-1, 1, 1, 1)
        return values | scales

    def _padding(self, name):
        device = self.runner.device
        lengths = self.case.lengths[name in ("k", "v")]
        rows = torch.arange(self.case.dim(name)[2], device=device).view(1, 1, -1, 1)
        return rows >= torch.tensor(lengths, device=device).view(-1, 1, 1, 1)

    def run(self, add_nodes, **other_inputs):
        return rig_of(add_nodes, self.case, self.runner).run(self.inputs() | other_inputs)

    def forward(self):
        """Runs the forward node, checks its results, and returns them."""
        return self.check(self.run(add_forward))

    def backward(self):
        return self.check(self.run(add_backward))

    # The verdict.

    def check(self, results):
        """Holds the results of either direction, or of both, to the oracle's."""
        assert "O" in results or "dQ" in results
        self._check_unseen_rows(results)
        if not self.case.is_fp8:
            self._check_sixteen_bit(results)
            return results
        scales, rounding = self.scales, (self.case.dtype, self.case.output_dtype)
        if "O" in results:
            emulations = [self.fp8_forward(scales, *rounding, tile=tile) for tile in KEY_TILES]
            self._check_fp8(results, self.fp8_forward(scales), emulations)
        if "dQ" in results:
            emulations = [self.fp8_backward(scales, *rounding)]
            self._check_fp8(results, self.fp8_backward(scales), emulations)
        return results

    def _check_unseen_rows(self, results):
        empty_rows = ~self.keep.any(-1, keepdim=True)
        unseen_keys = ~self.keep.any(-2, keepdim=True).mT
        dead = {"O": empty_rows, "dQ": empty_rows, "dK": unseen_keys, "dV": unseen_keys}
        for name in dead.keys() & results.keys():
            assert (results[name].masked_select(dead[name]) == 0).all(), f"dead rows of {name}"

    def _check_sixteen_bit(self, results):
        for name, got in results.items():
            if name == "Stats":
                checks.assert_stats(got, self.exact[name])
            else:
                checks.assert_within_twice_plain(name, got, self.exact[name], self.plain[name])

    @staticmethod
    def _check_fp8(results, exact, emulations):
        for name, want in exact.items():
            emulated = [emulation[name] for emulation in emulations]
            if name == "Stats":
                checks.assert_stats(results[name], want, is_fp8=True)
            elif name.startswith("amax"):
                checks.assert_amax(name, results[name], emulated)
            else:
                checks.assert_as_good_as_emulated(name, results[name], want, emulated)
