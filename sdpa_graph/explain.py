"""A plan as text."""

import textwrap

from sdpa_graph.nodes.plan import Plan, Stage

_WIDTH = 100


def explain(plan: Plan) -> str:
    count = len(plan.stages)
    lines = [
        f"{plan.family} plan for {plan.target.name}: {count} stage{'s' * (count > 1)}, "
        f"{_quantity(plan.workspace_bytes, 'B')} of workspace"
    ]
    for number, stage in enumerate(plan.stages, 1):
        lines += _describe(number, stage)
    lines += [textwrap.fill(f"note: {note}", _WIDTH, subsequent_indent="  ") for note in plan.notes]
    return "\n".join(lines)


def _describe(number: int, stage: Stage) -> list[str]:
    facts = [
        f"{stage.skeleton.family} kernel",
        f"{stage.programs} program{'s' * (stage.programs > 1)}",
    ]
    if stage.flop:
        facts.append(f"{_quantity(stage.flop, 'FLOP')} before masking")
    facts.append(f"{_quantity(sum(buffer.span_bytes for buffer in stage.buffers), 'B')} addressed")
    workspace = [
        f"{buffer.name} ({buffer.dtype.name} {'x'.join(map(str, buffer.shape))})"
        for buffer in stage.buffers
        if buffer.position is None
    ]
    lines = [f"{number}. {stage.name}: {', '.join(facts)}"]
    details = {"nodes": stage.node_names, "work": stage.remarks, "workspace": workspace}
    for heading, items in details.items():
        if items:
            text = f"   {heading}: {', '.join(items)}"
            lines.append(textwrap.fill(text, _WIDTH, subsequent_indent="     "))
    return lines


def _quantity(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.0f} P{unit}"
