"""Attention and its gradients in float64, on every `stride`th query.

While an entrant is checked, dO is zero in the other rows. So the sampled queries alone decide dK,
dV and a learned tensor's gradient, and every element of those is checked at a fraction of the cost.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby, product

import torch
from torch import Tensor

from sdpa_graph.bench.data import mods
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.rows.problem import Problem
from sdpa_graph.bench.rows.storage import TOKEN_PORTS

# Odd, so that the sample visits every row of a tile, and under 64, so that it visits every tile.
_STRIDES = 1, 3, 7, 13, 31, 61
_MOST_SCORES, _SCORES_AT_ONCE = 2**27, 2**24


def error_limit(p: Problem, port: str) -> float:
    """The relative error past which an output on normal random inputs counts as wrong."""
    if port == "stats":
        return 0.001
    # One element decides an amax. The module's error includes the rounding of its inputs.
    if port.startswith("amax") or p.fp8_module:
        return 0.2
    if port == "dsinks":  # a few sums, whose terms mostly cancel
        return 0.03
    return 0.08 if p.fp8 else 0.006


def faults(p: Problem, errors: Mapping[str, float]) -> list[str]:
    limited = ((port, error, error_limit(p, port)) for port, error in errors.items())
    return [f"{x} has error {e:.3g}, limit {limit}" for x, e, limit in limited if not e <= limit]


class Oracle:
    """It also calibrates the inputs' FP8 scales. `kept` is dropout's mask."""

    def __init__(
        self, inputs: Inputs, with_gradients: bool, stride: int = 0, kept: Tensor | None = None
    ) -> None:
        p = inputs.problem
        scores = p.heads * sum(map(math.prod, zip(p.query_lengths, p.key_lengths, strict=True)))
        stride = stride or next((n for n in _STRIDES if scores <= n * _MOST_SCORES), _STRIDES[-1])
        self._inputs, self._stride, self._kept = inputs, stride, kept
        sequences = zip(inputs.tensors["starts_q"].tolist(), p.query_lengths, strict=False)
        sample = [start + i for start, length in sequences for i in self._sampled(length)]
        self._sample = torch.tensor(sample, device=inputs.device)

        # By output. Those with rows are (sampled queries or all keys, heads, features).
        self.exact = self._zeros(with_gradients)
        names = {*inputs.learned} - {*"qkv"} if with_gradients else ()
        learned = {name: inputs.tensors[name].double().requires_grad_() for name in names}
        for chunk in self._chunks():
            self._attend(chunk, learned, with_gradients)
        for port in self.exact.keys() & {"o", "dq", "dk", "dv"}:
            self.exact[f"amax_{port}"] = self.exact[port].norm(math.inf)
        for port, x in self.exact.items():
            if p.fp8 and port.startswith("amax_"):
                inputs.calibrate(port.removeprefix("amax_"), x.item())

    def sampled_dO(self) -> Tensor:
        """To stand in for the inputs' own while gradients are checked."""
        values = self._inputs.values["dO"]
        sampled = torch.zeros_like(values).index_copy_(0, self._sample, values[self._sample])
        return self._inputs.stored("dO", sampled)

    def errors(self, outputs: Mapping[str, Tensor]) -> dict[str, float]:
        """The norm of each error over that of the exact value. NaN, if a live row is not finite."""
        errors = {}
        for port, output in outputs.items():
            if port in ("amax_o", "amax_s") and self._stride > 1:
                continue
            got = self._inputs.unstored(port, output) if port in TOKEN_PORTS else output
            is_finite, exact = got.isfinite().all(), self.exact[port]
            if port in ("o", "stats", "dq"):
                got = got[self._sample]
            error = (exact - got.reshape(exact.shape)).norm() / exact.norm()
            errors[port] = error.item() if is_finite else math.nan
        return errors

    def _sampled(self, queries: int) -> range:
        """It ends at the last query, which lies in a partial tile."""
        return range((queries - 1) % self._stride, queries, self._stride)

    def _zeros(self, with_gradients: bool) -> dict[str, Tensor]:
        p, values = self._inputs.problem, self._inputs.values
        rows = len(self._sample), p.heads
        dims = {"o": (*rows, p.value_size), "stats": (*rows, 1), "amax_s": ()}
        if with_gradients:
            dims |= {"dq": (*rows, p.head_size), "amax_dp": ()}
            dims |= {f"d{port}": values[port].shape for port in "kv"}
        return {port: torch.zeros(x, device=self._inputs.device) for port, x in dims.items()}

    def _chunks(self) -> Iterator[tuple[range, range, range, range]]:
        """Of sequences, key heads, queries and keys. Neighbours of equal lengths go together."""
        p, first = self._inputs.problem, 0
        group = p.heads // p.kv_heads
        for (queries, keys), run in groupby(zip(p.query_lengths, p.key_lengths, strict=True)):
            sequences, rows = range(first, first + len([*run])), self._sampled(queries)
            most_rows = _SCORES_AT_ONCE // (group * keys)
            elements = keys * max(group * min(len(rows), most_rows), p.head_size)
            most_heads = _SCORES_AT_ONCE // elements
            yield from product(
                _pieces(sequences, most_heads // p.kv_heads),
                _pieces(range(p.kv_heads), most_heads),
                _pieces(rows, most_rows),
                [range(keys)],
            )
            first = sequences.stop

    def _attend(
        self, chunk: tuple[range, ...], learned: dict[str, Tensor], with_gradients: bool
    ) -> None:
        p, values, exact = self._inputs.problem, self._inputs.values, self.exact
        sequences, key_heads, queries, keys = chunk
        group, tensors = p.heads // p.kv_heads, self._inputs.tensors | learned
        heads = range(key_heads.start * group, key_heads.stop * group)
        b, h, i, j = mods.indices(sequences, heads, queries, keys, device=self._inputs.device)
        # Each of these indexes (tokens, heads) to give (sequences, heads, rows).
        tokens = (tensors["starts_q"][b] + i)[..., 0]
        of_queries = tokens, h[..., 0]
        of_sample = torch.searchsorted(self._sample, tokens), h[..., 0]
        of_keys = (tensors["starts_kv"][b] + j)[:, :, 0], h[:, ::group, 0] // group
        q, k, v = (
            values[port][at].double().requires_grad_(with_gradients)
            for port, at in zip("qkv", (of_queries, of_keys, of_keys), strict=True)
        )

        def times(x: Tensor, shared: Tensor) -> Tensor:
            """The heads of a group are rows of one product."""
            result = x.reshape(len(sequences), len(key_heads), -1, x.shape[-1]) @ shared
            return result.view(*x.shape[:3], -1)

        products = times(q, k.mT)
        s = p.scale * products
        if score_mod := mods.score_mod(p, tensors):
            s = score_mod(s, b, h, i, j)
        if mask_mod := mods.mask_mod(p, tensors):
            s = s.masked_fill(~mask_mod(b, h, i, j), -math.inf)
        stats = s.logsumexp(-1, keepdim=True)
        if p.sinks:
            stats = stats.logaddexp(tensors["sinks"][h].double())
        weights = (s - stats).exp()
        if self._kept is not None:
            weights = weights * self._kept[b, h, i, j] / (1 - p.dropout)
        o = times(weights, v)

        found = [("o", of_sample, o), ("stats", of_sample, stats)]
        if with_gradients:
            leaves, dO = [products, q, k, v, *learned.values()], values["dO"][of_queries].double()
            dp, dq, dk, dv, *others = torch.autograd.grad(o, leaves, dO)
            found += [("dq", of_sample, dq), ("dk", of_keys, dk), ("dv", of_keys, dv)]
            for name, gradient in zip(learned, others, strict=True):
                exact[f"d{name}"] = exact.get(f"d{name}", 0) + gradient
            exact["amax_dp"].clamp_(min=dp.norm(math.inf).item())
        for port, at, x in found:
            exact[port][at] += x.detach()
        # Waiting here also keeps the GPU's queue short, for when another worker asks to be alone.
        exact["amax_s"].clamp_(min=weights.max().item())


def _pieces(whole: range, most: int) -> list[range]:
    size = max(most, 1)
    return [whole[start : start + size] for start in range(0, len(whole), size)]
