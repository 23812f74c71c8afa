"""A plan as text."""

import textwrap

from sdpa_graph.escaping import printable
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.nodes.tensor import Shape

_WIDTH = 100


def explain(plan: Plan) -> str:
    lines = [headline(plan)]
    for number, stage in enumerate(plan.stages, 1):
        lines += _describe(number, stage)
    lines += [_paragraph(f"note: {note}", "  ") for note in plan.notes]
    return "\n".join(lines)


def _paragraph(text: str, indent: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, subsequent_indent=indent)


def headline(plan: Plan) -> str:
    return (
        f"{plan.family} plan for {plan.target.name}: {counted(len(plan.stages), 'stage')}, "
        f"{quantity(plan.workspace_bytes, 'B')} of workspace"
    )


def _describe(number: int, stage: Stage) -> list[str]:
    facts = [f"{stage.skeleton.family} kernel", counted(stage.programs, "program")]
    if stage.flop:
        facts.append(f"{quantity(stage.flop, 'FLOP')} before masking")
    facts.append(f"{quantity(addressed_bytes(stage), 'B')} addressed")
    workspace = [
        f"{buffer.name} ({type_and_shape(buffer.dtype, buffer.shape)})"
        for buffer in stage.buffers
        if buffer.position is None
    ]
    lines = [f"{number}. {printable(stage.name)}: {', '.join(facts)}"]
    details = {"nodes": stage.node_names, "work": stage.remarks, "workspace": workspace}
    for heading, items in details.items():
        if items:
            lines.append(_paragraph(f"   {heading}: {', '.join(items)}", "     "))
    return lines


def addressed_bytes(stage: Stage) -> int:
    return sum(buffer.span_bytes for buffer in stage.buffers)


def type_and_shape(dtype: DataType, shape: Shape) -> str:
    return f"{dtype.name} {'x'.join(map(str, shape))}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def quantity(amount: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if amount < 999.5:
            return f"{amount:.3g} {prefix}{unit}"
        amount /= 1000
    return f"{amount:.0f} P{unit}"
