"""Outcomes as a table, and as CK's JSON."""

from collections.abc import Iterator, Sequence

from rich.table import Table

from sdpa_graph.bench.ck.runner import CkOutcome
from sdpa_graph.terminal import add_row, new_table, verdict

_MIB = 2**20


def results_table(outcomes: Sequence[CkOutcome]) -> Table:
    first = outcomes[0]
    ports = list(dict.fromkeys(port for each in outcomes for port in each.deviations or ()))
    headings = ["b", "s", "s_k", *["ms", "TFLOP/s", "GB/s"] * bool(first.milliseconds)]
    headings += ["workspace\nMiB", *(f"error\n{port}" for port in ports)]
    table = new_table((), headings + ["valid"] * (first.deviations is not None))
    for outcome in outcomes:
        problem, found = outcome.problem, outcome.deviations
        cells: list[object] = [problem.batch, problem.queries, problem.keys]
        if outcome.milliseconds:
            speeds = outcome.tflops, outcome.gigabytes_a_second
            cells += [f"{outcome.milliseconds:.3f}", *(f"{speed:.2f}" for speed in speeds)]
        cells.append(f"{outcome.plan.workspace_bytes / _MIB:.1f}")
        if found is not None:
            cells += [f"{found[port].largest:.1e}" if port in found else "" for port in ports]
            cells.append(verdict("n" if outcome.failed else "y", not outcome.failed))
        add_row(table, *cells)
    return table


def notes(outcome: CkOutcome, names_kernels: bool) -> Iterator[str]:
    problem = outcome.problem
    if names_kernels:
        stages = (
            f"{s.name} ({s.skeleton.family} {s.skeleton.function})" for s in outcome.plan.stages
        )
        yield f"{problem}: stages for {outcome.plan.target.name}: {', '.join(stages)}"
    if outcome.pieces > 1:
        yield f"{problem}: ran in {outcome.pieces} pieces, each a sequence and a key head"
    for port, deviation in (outcome.deviations or {}).items():
        if deviation.wrong:
            yield (
                f"FAILED {problem}: {deviation.wrong} of {port}'s {deviation.elements} elements "
                f"are outside rtol = atol = {problem.tolerance}"
            )


def as_json(outcome: CkOutcome) -> dict[str, object]:
    """With CK's keys, and its types: the two layouts are strings there."""
    p = outcome.problem
    is_validated = outcome.deviations is not None
    speed = {
        "time": outcome.milliseconds,
        "tflops": outcome.tflops,
        "gbytes": outcome.gigabytes_a_second,
    }
    return {
        "name": p.name,
        "prec": p.precision,
        "mode": p.mode,
        "i_perm": str(p.inputs_are_bhsd).lower(),
        "o_perm": str(p.outputs_are_bhsd).lower(),
        "batch": p.batch,
        "nhead": p.heads,
        "nhead_k": p.key_heads,
        "seqlen_q": p.queries.lengths[0],
        "seqlen_k": p.keys.lengths[0],
        "hdim_q": p.d,
        "hdim_v": p.d_v,
        "scale": p.scale,
        "bias": p.bias.kind,
        "use_dbias": p.has_dbias,
        "p_drop": p.dropout.probability,
        "s_randval": is_validated and p.dropout.probability > 0,
        "deterministic": p.is_deterministic,
        "mask": p.mask.kind,
        "mask_left": p.mask.left,
        "mask_right": p.mask.right,
        "workspace_size": outcome.plan.workspace_bytes // _MIB,
        "verification": ("fail" if outcome.failed else "pass") if is_validated else None,
        "perf": [speed],
    } | ({"num_splits": p.splits} if p.is_forward else {})
