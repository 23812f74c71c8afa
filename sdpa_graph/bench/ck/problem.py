"""The problems that CK's flags ask for, with CK's counts and tolerances."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import Any, Self

from sdpa_graph.bench.ck.flags import SAME, Flags
from sdpa_graph.bench.rows.problem import span


@dataclass(frozen=True, kw_only=True)
class CkProblem(Flags):
    """No flag is -1 here, and each list has an entry for each sequence."""

    slopes: tuple[float, ...]  # ALiBi's, one for each query head
    is_forward: bool
    splits: int | None

    def __str__(self) -> str:
        return f"b={self.b} s={span(self.s)} s_k={span(self.s_k)}"

    @property
    def name(self) -> str:
        return "fmha_fwd" if self.is_forward else "fmha_bwd"

    @property
    def options(self) -> str:
        """All but the sizes, which a sweep varies."""
        layouts = "-".join(dict.fromkeys("bhsd" if x else "bshd" for x in (self.iperm, self.operm)))
        bias = self.bias.kind + f":{self.bias.rank}" * bool(self.bias.rank)
        mask = self.mask.kind + f"({self.mask.left}:{self.mask.right})" * (self.mask.kind != "n")
        return (
            f"{self.name} [{self.prec}|{'group' if self.mode else 'batch'}|{layouts}] "
            f"h:{self.h}/{self.h_k}, d:{self.d}/{self.d_v}, scale:{self.scale:g}, bias:{bias}, "
            f"dbias:{self.dbias:d}, p_drop:{self.p_drop:g}, deterministic:{self.deterministic:d}, "
            f"mask:{mask}, seed:{self.seed}{f', splits:{self.splits}' * bool(self.splits)}"
        )

    @property
    def is_bottom_right(self) -> bool:
        """With no mask, ALiBi still measures from that diagonal."""
        return self.mask.kind in "bn"

    @property
    def flop(self) -> int:
        """Masks do not lower it."""
        per_pair = 2 * self.d + 2 * self.d_v if self.is_forward else 6 * self.d + 4 * self.d_v
        return self.h * per_pair * sum(q * k for q, k in zip(self.s, self.s_k, strict=True))

    @property
    def bytes_moved(self) -> int:
        row = (4 if self.prec == "fp32" else 2) * (self.d + self.d_v)
        if self.is_forward:
            return row * (self.h * sum(self.s) + self.h_k * sum(self.s_k))
        return self.h * (2 * row * sum(self.s + self.s_k) + 4 * sum(self.s))

    @property
    def tolerance(self) -> float:
        """Both the relative and the absolute one."""
        is_wide = self.prec == "bf16" and min(self.d, self.d_v) > 128
        return 1e-4 if self.prec == "fp32" else 3.2e-2 if is_wide else 1e-2

    def piece(self, b: int, head: int) -> Self:
        """One sequence and one key head."""
        group, seed = self.h // self.h_k, (self.seed + b * self.h_k + head) % 2**64
        lists = {x: getattr(self, x)[b : b + 1] for x in ("s", "s_k", "s_qpad", "s_kpad")}
        slopes = self.slopes[head * group : (head + 1) * group]
        return replace(self, b=1, h=group, h_k=1, slopes=slopes, seed=seed, **lists)


def problems_of(
    given: Mapping[str, Any],
    batches: Sequence[int] = (),
    lengths: Sequence[int] = (),
    is_forward: bool = False,
    splits: int | None = None,
    json_path: Path | None = None,
) -> tuple[list[CkProblem], Path | None]:
    """And where their JSON goes. `batches` and `lengths` sweep what -b and -s would fix."""
    rivals = {"b": ("--batch", batches), "s": ("--length", lengths)}
    rivals_of_json = dict.fromkeys(("json", "jsonfile"), ("--json", json_path))
    for name, (option, value) in {**rivals, **rivals_of_json}.items():
        if value and name in given:
            raise ValueError(f"{option} and -{name} set the same thing: give only one")
    f = Flags(**given)
    h_k, d_v = (f.h if f.h_k == SAME else f.h_k), (f.d if f.d_v == SAME else f.d_v)
    if f.h % h_k:
        raise ValueError(f"-h_k: {f.h} query heads cannot share {h_k} key heads evenly")
    if f.dbias and f.bias.kind != "e":
        raise ValueError("-dbias=1 needs an elementwise bias: add -bias=e")
    if f.dbias and is_forward:
        raise ValueError("-dbias=1 belongs to the backward pass, and this is the forward one")
    seed, whole = f.seed or random.randrange(1, 2**32), 1 << (f.h.bit_length() - 1)
    exponents = (2 * (h + 1) if h < whole else 2 * (h - whole) + 1 for h in range(f.h))
    slopes = tuple(2.0 ** (-4 * exponent / whole) for exponent in exponents)
    first = CkProblem(**given, slopes=slopes, is_forward=is_forward, splits=splits)
    first = replace(first, h_k=h_k, d_v=d_v, scale=f.scale or f.d**-0.5, seed=seed)
    if given.get("json", "jsonfile" in given):
        json_path = Path(given.get("jsonfile", f"{first.name}.json"))
    lists: list[tuple[int, ...]] = [(n,) for n in lengths] or [f.s]
    sweep = product(batches or [f.b], lists)
    return [(_group if f.mode else _batch)(replace(first, b=b, s=s)) for b, s in sweep], json_path


def _batch(p: CkProblem) -> CkProblem:
    for name, pad in ("s", "s_qpad"), ("s_k", "s_kpad"):
        if getattr(p, pad) != (SAME,):
            raise ValueError(f"-{pad} pads the sequences of a group: add -mode=1")
        if len(getattr(p, name)) > 1 or getattr(p, name) == (0,):
            raise ValueError(f"-{name}: a list or a 0 needs -mode=1; to sweep, use --length")
    s, s_k = p.s * p.b, (p.s if p.s_k == (SAME,) else p.s_k) * p.b
    return replace(p, s=s, s_k=s_k, s_qpad=s, s_kpad=s_k)


def _group(p: CkProblem) -> CkProblem:
    generator = random.Random(p.seed)

    def repeated(name: str) -> list[int]:
        if len(given := getattr(p, name)) > p.b:
            raise ValueError(f"-{name} lists {len(given)} sequences, but -b is {p.b}")
        return [*given, *given[-1:] * (p.b - len(given))]

    def drawn(name: str, rows: int) -> list[int]:
        """The missing ones average the last, and stray by about its square root, as CK's do."""
        lengths, missing = repeated(name), range(len(getattr(p, name)), p.b)
        mean = lengths[-1]
        for giver, taker in pairwise(generator.sample(missing, len(missing)) if mean >= 0 else ()):
            wish = round(abs(generator.gauss(0, mean**0.5)))
            room = (2 * mean if rows == SAME else rows) - lengths[taker]
            moved = max(0, min(wish, lengths[giver] - 1, room))
            lengths[giver] -= moved
            lengths[taker] += moved
        return lengths

    def padded(lengths: list[int], pad: str) -> tuple[int, ...]:
        for b, (length, rows) in enumerate(zip(lengths, repeated(pad), strict=True)):
            if length > rows != SAME:
                raise ValueError(
                    f"-{pad} gives sequence {b} {rows} rows, but its length is {length}"
                )
        return tuple(map(max, lengths, repeated(pad)))

    s, s_k = drawn("s", p.s_qpad[-1]), drawn("s_k", p.s_kpad[-1])
    for b, rows in enumerate(repeated("s_kpad")):
        if s_k[b] == SAME:  # a length that was drawn for the queries must still fit the keys' rows
            s_k[b] = s[b] if b < len(p.s) or rows == SAME else min(s[b], rows)
    s_qpad, s_kpad = padded(s, "s_qpad"), padded(s_k, "s_kpad")
    return replace(p, s=tuple(s), s_k=tuple(s_k), s_qpad=s_qpad, s_kpad=s_kpad)
