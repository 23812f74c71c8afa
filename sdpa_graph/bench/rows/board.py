"""Chooses rows: the board's by group, or the sweep that the race's options ask for."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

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


def board(
    names: Sequence[str], seed: int = 0, is_small: bool = False, texts: Sequence[str] = ()
) -> Board:
    """Small rows are for the CPU. They keep every option, and come once each."""
    chosen = {group for name in names or GROUPS for group in SETS.get(name, [name])}
    groups: Board = {}
    for group in filter(chosen.__contains__, GROUPS):
        draw_rows = (models.GROUPS | kernels.GROUPS).get(group)
        rows = draw_rows(Draw(group, seed)) if draw_rows else []
        rows = [row for row in rows if any(text in f"{row} " for text in texts or [""])]
        if rows or not texts or (group in OVERHEADS and group in names):
            groups[group] = [*dict.fromkeys(map(_shrunk, rows))] if is_small else rows
    if texts and not any(groups.values()):
        raise ValueError(f"--row: no row's title has {' or '.join(map(repr, texts))}")
    return groups


def _shrunk(row: Row) -> Row:
    p, batch = row.problem, min(row.problem.batch, 3)

    def cut(lengths: Lengths, even: int, least: int) -> Lengths:
        if isinstance(lengths, int):
            return min(lengths, even)
        return tuple(n if n == 1 else least + n % 16 for n in lengths[-batch:])

    keys, kv_heads = cut(p.keys, 36, 24), min(p.kv_heads, 2)
    small = replace(
        p,
        batch=batch,
        heads=kv_heads * min(p.heads // p.kv_heads, 2),
        kv_heads=kv_heads,
        queries=keys if p.is_self_attention else cut(p.queries, 12, 4),
        keys=keys,
        window=min(p.window, 9),
        top_k=min(p.top_k, 8),
        block_size=min(p.block_size, 6),
        blocks_seen=min(p.blocks_seen, 2),
        neighbourhood=min(p.neighbourhood, 3),
    )
    return replace(row, problem=small)


def sweep(
    is_small: bool,
    batches: Sequence[int],
    lengths: Sequence[int],
    passes: Sequence[str] | None,
    masks: Sequence[str] | None,
    tokens: int | None,
    heads: int | None,
    kv_heads: int | None,
    head_size: int | None,
) -> Board:
    """A group for each pass, against cuDNN. None is a default, and small ones are for the CPU."""
    heads = heads or HEADS
    if heads % (kv_heads or heads):
        raise ValueError(f"--kv-heads: {heads} query heads cannot share {kv_heads} evenly")
    if batches and tokens:
        raise ValueError("--batch and --tokens both set the batch: give only one")
    if 1 in lengths:
        raise ValueError("--length: the race needs 2 or more, or dQ and dK are all zeros")
    tokens = tokens or (_CPU_LENGTH if is_small else TOKENS)
    problems = dict.fromkeys(
        shape(
            (heads, kv_heads or heads, head_size or HEAD_SIZE),
            batch,
            n,
            causal=mask == "causal",
            layout="bhsd",
        )
        for n in lengths or ([_CPU_LENGTH] if is_small else LENGTHS)
        for batch, mask in product(batches or [max(tokens // n, 1)], masks or MASKS)
    )
    return {
        name: [
            Row(replace(p, fp8=kind == "fp8"), Pass(timed), "graph", ("cudnn",)) for p in problems
        ]
        for name in passes or PASSES
        for kind, timed in [name.split("-")]
    }
