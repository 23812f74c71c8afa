"""Chooses rows: the board's by group, or the sweep that the race's options ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from sdpa_graph.bench.rows import kernels, models
from sdpa_graph.bench.rows.drawing import Draw, shape
from sdpa_graph.bench.rows.problem import Lengths, Pass, Row

Board = dict[str, list[Row]]

OVERHEADS = "host", "build"  # groups that have no rows
GROUPS = *models.GROUPS, *kernels.GROUPS, *OVERHEADS
SETS = {"models": tuple(models.GROUPS), "kernels": tuple(kernels.GROUPS)}

PASSES, MASKS = ("bf16-fwd", "bf16-bwd", "fp8-fwd", "fp8-bwd"), ("none", "causal")
TOKENS, LENGTHS, HEADS, HEAD_SIZE = 16384, (1024, 4096, 16384), 16, 128
_CPU_LENGTH = 256
_SMALL = {"window": 9, "top_k": 8, "block_size": 6, "blocks_seen": 2, "neighbourhood": 3}


def board(
    names: Sequence[str], seed: int = 0, is_small: bool = False, texts: Sequence[str] = ()
) -> Board:
    """Small rows are for the CPU. They keep every option, and come once each."""
    chosen = {group for name in names or GROUPS for group in SETS.get(name, [name])}
    groups: Board = {}
    for name, group in (models.GROUPS | kernels.GROUPS).items():
        rows = group.rows(Draw(name, seed)) if name in chosen else []
        if rows := [row for row in rows if any(text in f"{row} " for text in texts or [""])]:
            groups[name] = [*dict.fromkeys(map(_shrunk, rows))] if is_small else rows
    if texts and not groups:
        raise ValueError(f"--row: no row's title has {' or '.join(map(repr, texts))}")
    return groups | {x: [] for x in OVERHEADS if x in names or not (names or texts)}


def _shrunk(row: Row) -> Row:
    p, batch = row.problem, min(row.problem.batch, 3)

    def cut(lengths: Lengths, even: int, least: int) -> Lengths:
        if isinstance(lengths, int):
            return min(lengths, even)
        return tuple(n if n == 1 else least + n % 16 for n in lengths[-batch:])

    keys, kv_heads = cut(p.keys, 36, 24), min(p.kv_heads, 2)
    queries = keys if p.is_self_attention else cut(p.queries, 12, 4)
    sizes: dict[str, Any] = {name: min(getattr(p, name), most) for name, most in _SMALL.items()}
    sizes |= {"heads": kv_heads * min(p.heads // p.kv_heads, 2), "kv_heads": kv_heads}
    return replace(row, problem=replace(p, batch=batch, queries=queries, keys=keys, **sizes))


def sweep(
    is_small: bool, batches: Sequence[int], lengths: Sequence[int], given: Mapping[str, Any]
) -> Board:
    """A group for each pass, against cuDNN. `given` has the race's options, by their names."""
    heads, kv_heads = given.get("heads", HEADS), given.get("kv_heads", given.get("heads", HEADS))
    if heads % kv_heads:
        raise ValueError(f"--kv-heads: {heads} query heads cannot share {kv_heads} evenly")
    if batches and "tokens" in given:
        raise ValueError("--batch and --tokens both set the batch: give only one")
    if 1 in lengths:
        raise ValueError("--length: the race needs 2 or more, or dQ and dK are all zeros")
    tokens, sizes = (_CPU_LENGTH, [_CPU_LENGTH]) if is_small else (TOKENS, LENGTHS)
    of_heads = partial(shape, (heads, kv_heads, given.get("head_size", HEAD_SIZE)), layout="bhsd")
    groups: Board = {name: [] for name in given.get("pass", PASSES)}
    for name, n, mask in product(groups, lengths or sizes, given.get("mask", MASKS)):
        for batch in batches or [max(given.get("tokens", tokens) // n, 1)]:
            problem = of_heads(batch, n, causal=mask == "causal", fp8=name.startswith("fp8"))
            groups[name].append(Row(problem, Pass(name[-3:]), "graph", ("cudnn",)))
    return groups
