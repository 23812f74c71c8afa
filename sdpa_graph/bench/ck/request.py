"""Turns flags into the problems that they ask for, and refuses those that contradict."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from sdpa_graph.bench.ck.flags import SAME, FlagError, with_defaults
from sdpa_graph.bench.ck.problem import BiasKind, CkProblem, Dropout, Sequences, alibi_slopes

Flags = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    problems: Sequence[CkProblem]
    validates: bool
    names_kernels: bool
    timer: str
    warmup: int
    repeat: int
    json_path: Path | None


def make_request(
    given: Flags,
    batches: Sequence[int] = (),
    lengths: Sequence[int] = (),
    is_forward: bool = False,
    splits: int | None = None,
    json_path: Path | None = None,
) -> Request:
    """`batches` and `lengths` sweep what -b and -s would fix."""
    rivals = {"b": ("--batch", batches), "s": ("--length", lengths)}
    rivals_of_json = dict.fromkeys(("json", "jsonfile"), ("--json", json_path))
    for name, (option, value) in {**rivals, **rivals_of_json}.items():
        if value and name in given:
            raise FlagError(f"{option} and -{name} set the same thing: give only one")
    flags = with_defaults(given)
    flags["seed"] = flags["seed"] or random.randrange(1, 2**32)
    if given.get("json", "jsonfile" in given):
        json_path = Path(
            given.get("jsonfile", "fmha_fwd.json" if is_forward else flags["jsonfile"])
        )
    sweep = product(batches or [flags["b"]], [[n] for n in lengths] or [flags["s"]])
    return Request(
        problems=[_problem(flags | {"b": b, "s": s}, is_forward, splits) for b, s in sweep],
        validates=flags["v"],
        names_kernels=flags["kname"],
        timer=flags["timer"],
        warmup=flags["warmup"],
        repeat=flags["repeat"],
        json_path=json_path,
    )


def _problem(flags: Flags, is_forward: bool, splits: int | None) -> CkProblem:
    heads, d = flags["h"], flags["d"]
    key_heads = heads if flags["h_k"] == SAME else flags["h_k"]
    if heads % key_heads:
        raise FlagError(f"-h_k: {heads} query heads cannot share {key_heads} key heads evenly")
    if flags["dbias"] and flags["bias"].kind is not BiasKind.ELEMENTWISE:
        raise FlagError("-dbias=1 needs an elementwise bias: add -bias=e")
    if flags["dbias"] and is_forward:
        raise FlagError("-dbias=1 belongs to the backward pass, and this is the forward one")
    queries, keys = _group(flags) if flags["mode"] else _batch(flags)
    return CkProblem(
        is_group=flags["mode"],
        queries=queries,
        keys=keys,
        slopes=alibi_slopes(heads),
        key_heads=key_heads,
        d=d,
        d_v=d if flags["d_v"] == SAME else flags["d_v"],
        scale=flags["scale"] or d**-0.5,
        precision=flags["prec"],
        inputs_are_bhsd=flags["iperm"],
        outputs_are_bhsd=flags["operm"],
        mask=flags["mask"],
        bias=flags["bias"],
        has_dbias=flags["dbias"],
        dropout=Dropout(*(flags[x] for x in ("p_drop", "drop_seed", "drop_offset", "drop_prefs"))),
        is_deterministic=flags["deterministic"],
        is_forward=is_forward,
        splits=splits,
        init=flags["init"],
        seed=flags["seed"],
    )


def _batch(flags: Flags) -> tuple[Sequences, Sequences]:
    for name in ("s_qpad", "s_kpad"):
        if flags[name] != [SAME]:
            raise FlagError(f"-{name} pads the sequences of a group: add -mode=1")
    for name in ("s", "s_k"):
        if len(flags[name]) > 1 or flags[name] == [0]:
            raise FlagError(
                f"-{name}: a list or an empty sequence needs -mode=1; to sweep, use --length"
            )
    queries = tuple(flags["s"] * flags["b"])
    keys = queries if flags["s_k"] == [SAME] else tuple(flags["s_k"] * flags["b"])
    return Sequences(queries, queries), Sequences(keys, keys)


def _group(flags: Flags) -> tuple[Sequences, Sequences]:
    batch, generator = flags["b"], random.Random(flags["seed"])
    for name in ("s", "s_k", "s_qpad", "s_kpad"):
        if len(flags[name]) > batch:
            raise FlagError(f"-{name} lists {len(flags[name])} sequences, but -b is {batch}")

    def repeated(name: str) -> list[int]:
        return [*flags[name], *flags[name][-1:] * (batch - len(flags[name]))]

    def completed(given: list[int], pad: str) -> list[int]:
        return given + _draw(batch - len(given), given[-1], flags[pad][-1], generator)

    def padded(lengths: list[int], pad: str) -> Sequences:
        rows = [n if row == SAME else row for n, row in zip(lengths, repeated(pad), strict=True)]
        for b, (length, row) in enumerate(zip(lengths, rows, strict=True)):
            if length > row:
                raise FlagError(f"-{pad} gives sequence {b} {row} rows, but its length is {length}")
        return Sequences(tuple(lengths), tuple(rows))

    queries = completed(flags["s"], "s_qpad")
    keys = repeated("s_k") if flags["s_k"][-1] == SAME else completed(flags["s_k"], "s_kpad")
    # A length that was drawn for the queries must still fit the keys' rows.
    limits = [math.inf if row == SAME else row for row in repeated("s_kpad")]
    copies = [n if b < len(flags["s"]) else int(min(n, limits[b])) for b, n in enumerate(queries)]
    keys = [copy if n == SAME else n for n, copy in zip(keys, copies, strict=True)]
    return padded(queries, "s_qpad"), padded(keys, "s_kpad")


def _draw(count: int, mean: int, rows: int, generator: random.Random) -> list[int]:
    """Lengths that average `mean`, and stray from it by about its square root, as CK's do."""
    lengths, most = [mean] * count, 2 * mean if rows == SAME else rows
    for giver, taker in pairwise(generator.sample(range(count), count)):
        wish = round(abs(generator.gauss(0, mean**0.5)))
        moved = max(0, min(wish, lengths[giver] - 1, most - lengths[taker]))
        lengths[giver] -= moved
        lengths[taker] += moved
    return lengths
