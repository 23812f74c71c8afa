"""Data for a variant, what the oracle makes of it, and the verdict on a run."""

import math
from functools import cache, cached_property, partial

import torch

from tests.support import checks, oracle, variants
from tests.support.cases import BACKWARD_SCALES, GRADIENTS, rig_of
from tests.support.oracle import rounded, shared
from tests.support.rig import Rig
from tests.support.trial import INPUT_DESCALES, KEY_TILES, MISMATCH, OPERANDS
from tests.support.variant_oracle import Problem, backward_formulas, by_autograd, forward_formulas

SEED, OFFSET = -(2**40) - 5, 2**33 + 7
FP32_TOLERANCE = 1e-4
STATISTICS = ("Stats", "score_max", "score_sum_exp")
ORACLE_NAMES = {"dQ": "d_q", "dK": "d_k", "dV": "d_v"}


def alibi_slopes(heads):
    n = 2 ** math.floor(math.log2(heads))
    exponents = [-8 * (h + 1) / n if h < n else -4 * (2 * (h - n) + 1) / n for h in range(heads)]
    return 2 ** torch.tensor(exponents, dtype=torch.float64).view(1, -1, 1, 1)


def random_mask(dim, p=variants.DROPOUT, seed=SEED, offset=OFFSET):
    """From the reference back end. A run must dump this same mask."""
    rig = Rig()
    q, k = (rig.input(name, (*dim[:2], n, 1)) for name, n in zip("qk", dim[2:], strict=True))
    dump = rig.output("mask", rig.graph.tensor(dim), dim)
    dropout = (p, *(rig.input(name, dtype=torch.int64) for name in ("seed", "offset")))
    rig.graph.sdpa(q, k, k, dropout=dropout, rng_dump=dump, is_inference=True)
    numbers = {"seed": torch.tensor(seed), "offset": torch.tensor(offset)}
    return rig.run({"q": 0, "k": 0, **numbers})["mask"]


class VariantTrial:
    """`given` replaces any random input by name.

    A result may have twice the error of plain attention: autograd in the same type, or the formulas
    with the roundings that the types force. Over few elements, either may be exact by luck, so the
    worse one counts. If `is_strict`, a 16-bit result but the sink's is held to autograd alone.
    """

    def __init__(self, case, runner, *, seed=0, is_strict=False, **given):
        self.case, self.runner, self._is_strict = case, runner, is_strict
        self._generator = torch.Generator().manual_seed(seed)
        self._given = given
        self.values = {}  # the inputs by name, dense and with no garbage
        self.scales = {name: self._scale(name, x) for name, x in INPUT_DESCALES.items()}
        self.problem = self._problem()

    # Inputs.

    def _place(self, x):
        return torch.as_tensor(x).to(self.runner.device)

    def _define(self, name, x, dtype=None):
        x = self._place(self._given.get(name, x)).to(x.dtype).expand(x.shape)
        self.values[name] = x if dtype is None else rounded(x, dtype)
        return self.values[name]

    def _noise(self, dim):
        return torch.randn(dim, generator=self._generator, dtype=torch.float64)

    def _chance(self, dim, p):
        return torch.rand(dim, generator=self._generator) < p

    def _scale(self, name, number):
        """With a scale for each head, no two heads' are alike."""
        if name not in self.case.scale_names((*BACKWARD_SCALES, "scale_o")):
            return self._place(1.0).double().view(1, 1, 1, 1)
        dim = self.case.scale_dim(name)
        wobble = 1 - 0.5 * torch.arange(dim[1]).view(dim) / dim[1]
        return self._place(number * wobble).float().double()

    def _factor(self, like, *names):
        factors = (
            shared(self.scales[name], like.shape[1]) for name in names if name in self.scales
        )
        return math.prod(factors)

    def _operand(self, name):
        descale = self.scales[f"descale_{name}"]
        x = self._place(self._given.pop(name, self._noise(self.case.dim(name)))).double()
        x = x.expand(self.case.dim(name))
        return self._define(name, x / descale, self.case.dtype_of(name)) * descale

    @cached_property
    def _indices(self):
        sizes = enumerate(self.case.dim("scores"))
        return [self._place(torch.arange(n)).view([-1] + [1] * (3 - axis)) for axis, n in sizes]

    @cached_property
    def _lengths(self):
        case = self.case
        lengths = case.lengths or ((case.s_q,) * case.b, (case.s_kv,) * case.b)
        return [self._place(each).view(-1, 1, 1, 1) for each in lengths]

    @property
    def _diagonal(self):
        len_q, len_kv = self._lengths
        return self._indices[2] + (len_kv - len_q if self.case.bottom_right else 0)

    def _keep(self):
        case, (b, h, i, j), (len_q, len_kv) = self.case, self._indices, self._lengths
        keep = (i < len_q) & (j < len_kv)
        if (right := 0 if case.causal else case.right) is not None:
            keep = keep & (j <= self._diagonal + right)
        if case.left is not None:
            keep = keep & (j > self._diagonal - case.left)
        if case.mask == "blocks":
            bits = torch.randint(256, variants.block_mask_dim(case), generator=self._generator)
            byte = self._define("block_mask", bits)[b, h, i // 128, j // 1024]
            keep = keep & (byte >> (j // 128 % 8) & 1).bool()
        elif case.mask in variants.MASKS:
            for name, dim in variants.captured_dims(case).items():
                ids = self._chance(dim, 0.01).cumsum(-1)
                prefixes = torch.randint(case.s_kv + 1, dim, generator=self._generator)
                self._define(name, prefixes if name == "prefixes" else ids)
            keep = keep & variants.MASKS[case.mask](b, h, i, j, self.values.get)
        elif case.mask is not None:
            # Whole tiles are shown or hidden, as well as single elements.
            dim = case.dim_along(case.mask)
            odds = torch.tensor([1.0, 0.5, 0.0])[(torch.arange(dim[3]) // 128 + 1) % 3]
            keep = keep & self._define("attn_mask", self._chance(dim, odds))
        return keep.expand(case.dim("scores"))

    def _score_mod(self):
        case, (_, h, i, j), alibi = self.case, self._indices, 0.0
        if case.alibi == "built_in":
            alibi = self._place(alibi_slopes(case.heads[0]))
        elif case.alibi is not None:
            slopes = self._noise(case.dim_along(case.alibi)).abs() / 16
            alibi = self._define("alibi_slopes", slopes, torch.float32)
        alibi = alibi * (j - i if case.causal or case.right == 0 else -abs(self._diagonal - j))

        def score_mod(s, **parameters):
            if case.score_mod:
                s = variants.SCORE_MODS[case.score_mod][0](torch, s, h, i, j, parameters.get)
            return s + parameters.get("bias", 0.0) + alibi.to(s.dtype)

        return score_mod

    def _dropout(self):
        case, scale = self.case, 1 / (1 - variants.DROPOUT)
        if case.dropout == "random":
            for name, number in (("seed", SEED), ("offset", OFFSET)):
                self._define(name, torch.tensor(number))
            numbers = {name: self.values[name].item() for name in ("seed", "offset")}
            return self._place(random_mask(case.dim("scores"), **numbers)) * scale
        if case.dropout == "given":
            mask = self._chance(case.dim("scores"), 1 - variants.DROPOUT).double()
            scale = self._define("dropout_scale", torch.tensor(scale), torch.float32)
            return self._define("dropout_mask", mask) * scale
        return self._place(1.0).double()

    def _problem(self):
        case = self.case
        operands = [self._operand(name) for name in OPERANDS]
        parameters = {
            name: self._define(name, self._noise(dim), case.parameter_dtype(name))
            for name, dim in case.parameter_dims.items()
        }
        has_query = self._indices[2] < self._lengths[0]
        d_stats = self._define(
            "dStats", self._noise(case.dim("stats")) * case.row_outputs, torch.float32
        )
        scale = self._define("attn_scale", torch.tensor(case.scale), torch.float32).item()
        rest = self._keep(), has_query, self._score_mod(), parameters, self._dropout(), d_stats
        return Problem(*operands, scale, *rest)

    def _calibrate(self, name, x):
        """As a training run would: the largest value lands somewhat below the type's."""
        if self.case.is_fp8 and f"scale_{name}" not in self.scales:
            scale = self._scale(f"scale_{name}", 0.8 * 448 / (x.abs().max().item() or 1.0))
            self.scales[f"scale_{name}"] = scale
            if name in MISMATCH:
                self.scales[f"descale_{name}"] = (MISMATCH[name] / scale).float().double()

    def _paged(self, name, x):
        """Pages in a random order. The table's unused entries point nowhere."""
        dim, (b, heads, keys, features) = self.case.pages_dim(name), x.shape
        size, count = dim[2], (dim[0] - 2) // b
        padded = torch.nn.functional.pad(x, (0, 0, 0, count * size - keys), value=torch.nan)
        order = torch.randperm(dim[0], generator=torch.Generator().manual_seed(size))[: b * count]
        pages = x.new_full(dim, torch.nan)
        pages[order] = padded.view(b, heads, count, size, features).transpose(1, 2).flatten(0, 1)
        is_used = self._place(torch.arange(count)).view(-1, 1) * size < self._lengths[1]
        return pages, torch.where(is_used, self._place(order).view(b, 1, count, 1), 2**30)

    def inputs(self):
        """Every input of either direction by name, with NaN wherever nothing is live."""
        case, (_, _, i, j), (len_q, len_kv) = self.case, self._indices, self._lengths
        if case.is_fp8:
            self.backward_results()  # calibrates the scales
        o, stats = self._saved
        values = self.values | {"o": o, "stats": stats} | self.scales
        for name in (*OPERANDS, "o", "stats", "dStats"):
            is_dead = j.view(-1, 1) >= len_kv if name in ("k", "v") else i >= len_q
            values[name] = values[name].masked_fill(is_dead, torch.nan)
            if case.page_size(name):
                values[name], values[f"{name}_table"] = self._paged(name, values[name])
        if case.bias == "bhij":
            values["bias"] = values["bias"].masked_fill((i >= len_q) | (j >= len_kv), torch.nan)
        for side, lengths in zip(("q", "kv"), self._lengths, strict=True):
            values[f"seq_len_{side}"] = lengths
            values[f"cu_seq_len_{side}"] = torch.nn.functional.pad(
                lengths.flatten().cumsum(0), (1, 0)
            )
        return values

    # What each direction should give: exactly, or rounding as a kernel may.

    def _stored(self, name, x, rounds):
        x = x * self._factor(x, f"scale_{'o' if name == 'O' else name}")
        dtype = (
            self.case.parameter_dtype(name[2:]) if name[:2] == "d_" else self.case.dtype_of(name)
        )
        return rounded(x, dtype if rounds else None)

    def _amaxes(self, **watched):
        axes = (0, 2, 3) if self.case.per_head else (0, 1, 2, 3)
        amaxes = {f"amax_{name}": x.abs().amax(axes, keepdim=True) for name, x in watched.items()}
        return amaxes if self.case.is_fp8 else {}

    @cached_property
    def _unrounded(self):
        return forward_formulas(self.problem)

    def forward_results(self, rounds=False, tile=None):
        if rounds:
            results = forward_formulas(self.problem, self.case.dtype, tile)
        else:
            results = dict(self._unrounded)
        weights = results.pop("weights")
        self._calibrate("s", weights)
        o = results["O"] * self._factor(weights, "scale_s", "descale_s")
        self._calibrate("o", o)
        return results | {"O": self._stored("O", o, rounds)} | self._amaxes(s=weights, o=o)

    @cached_property
    def _saved(self):
        """O and Stats for backward. They come from the oracle, so the directions fail apart."""
        self.forward_results()
        results = self._unrounded
        return self._stored("O", results["O"], True), rounded(results["Stats"], torch.float32)

    def backward_results(self, rounds=False):
        def rounding(name, dtype):
            def through(x):
                self._calibrate(name, x)
                narrow = rounded(x * self._factor(x, f"scale_{name}"), dtype if rounds else None)
                return narrow * self._factor(x, f"descale_{name}")

            return through

        o, stats = self._saved
        o = o * self._factor(o, "descale_o")
        if not rounds and not self.case.is_fp8:
            o, stats = self.exact["O"], self.exact["Stats"]
        roundings = rounding("s", self.case.dtype), rounding("dP", self.case.dtype_of("dO"))
        results = backward_formulas(self.problem, o, stats, *roundings)
        ds, gradients = results.pop("ds"), {n: results.pop(ORACLE_NAMES[n]) for n in GRADIENTS}
        for name, gradient in gradients.items():
            self._calibrate(name, gradient)
        stored = {name: self._stored(name, x, rounds) for name, x in (results | gradients).items()}
        return stored | self._amaxes(dP=ds, **gradients)

    @cached_property
    def exact(self):
        return by_autograd(self.problem)

    @cached_property
    def plain(self):
        return by_autograd(self.problem, self.case.dtype)

    # The compiler's side, and the verdict.

    def run(self, add_nodes, **other_inputs):
        return rig_of(add_nodes, self.case, self.runner).run(self.inputs() | other_inputs)

    def forward(self):
        """Runs the forward node, checks its results, and returns them."""
        return self.check(self.run(variants.add_forward))

    def backward(self):
        return self.check(self.run(variants.add_backward))

    def check(self, results):
        if "O" in results:
            exact = self.forward_results()
            emulations = [cache(partial(self.forward_results, True, tile)) for tile in KEY_TILES]
        else:
            exact = self.backward_results()
            emulations = [cache(partial(self.backward_results, True))]
        for name, got in results.items():
            if name == "rng_dump":
                assert torch.equal(got, (self.problem.dropout > 0).double()), name
            elif name in STATISTICS:
                is_live = self.problem.has_query | (not self.case.ragged)
                want = exact[name].masked_fill(~is_live, 0)
                checks.assert_stats(got, want, is_fp8=self.case.is_fp8)
            else:
                self._check_error(name, got, exact, emulations)
        self._check_unseen_rows(results)
        return results

    def _check_error(self, name, got, exact, emulations):
        assert got.isfinite().all(), f"{name} is not finite"
        error = checks.largest_error(got, exact[name])
        limits = partial(self._limits, name, exact, emulations)
        assert any(error <= x for x in limits()), f"{name}: {error:.3g} is over {max(limits()):.3g}"

    def _limits(self, name, exact, emulations):
        """An error may be as large as any of these. The cheap ones come first."""
        size = exact[name].abs().max().item()
        if self.case.dtype is torch.float32:
            yield FP32_TOLERANCE * max(1.0, size)
            return
        yield checks.CANCELLATION_NOISE * max(1.0, size)
        if self.case.is_fp8:
            yield size * (
                checks.AMAX_TOLERANCE if name.startswith("amax") else checks.FP8_SUM_NOISE
            )
        source = name.removeprefix("amax_").replace("o", "O")
        if name.startswith("amax") and source in exact:
            # An amax is as far off as the element that sets it, which may be any.
            scale = self._factor(exact[source], f"scale_{name.removeprefix('amax_')}")
            for emulation in emulations:
                yield 2 * ((emulation()[source] - exact[source]) / scale).abs().max().item()
            return
        if self.case.dtype.itemsize == 2 and self.case.cache_dtype is None:
            yield 2 * checks.largest_error(self.plain[ORACLE_NAMES.get(name, name)], exact[name])
            if self._is_strict and name != "d_sink_token":
                return
        for emulation in emulations:
            yield 2 * checks.largest_error(emulation()[name], exact[name])

    def _check_unseen_rows(self, results):
        keep = self.problem.keep
        empty_rows = ~keep.any(-1, keepdim=True)
        dead = {"O": empty_rows, "dQ": empty_rows}
        for name in ("dK", "dV"):
            seen = oracle.group_sum(keep.any(-2, keepdim=True).mT, self.case.dim(name)[1])
            dead[name] = seen == 0
        for name in dead.keys() & results.keys():
            assert (results[name].masked_select(dead[name]) == 0).all(), f"dead rows of {name}"
