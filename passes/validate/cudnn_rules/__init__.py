"""cuDNN's verdict on a graph: its own rules, and the native ones on what has a meaning at all.

The rules are those of cuDNN frontend 1.23's `validate`, on a backend from 9.22 on. From 1.35 come
its new arguments, inferred result shapes, and the backward for heads of 256 on sm_100.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.errors import Code, Problem, Report, Subject
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.passes.infer import infer
from sdpa_graph.passes.validate import validate
from sdpa_graph.passes.validate.cudnn_rules.block_scale_rules import (
    BLOCK_SCALE_RULES,
    stored_dequantization,
)
from sdpa_graph.passes.validate.cudnn_rules.extensions import EXTENSIONS, foreign_operations
from sdpa_graph.passes.validate.cudnn_rules.facts import Facts
from sdpa_graph.passes.validate.cudnn_rules.option_rules import OPTION_RULES
from sdpa_graph.passes.validate.cudnn_rules.tensor_rules import TENSOR_RULES
from sdpa_graph.passes.validate.node_view import NodeView
from sdpa_graph.passes.validate.structure import structure_problems

RULES = (*EXTENSIONS, *TENSOR_RULES, *OPTION_RULES, *BLOCK_SCALE_RULES)

_NVIDIA_TARGETS = [name for name, target in TARGETS.items() if target.is_nvidia]

# What the native rules call invalid, but cuDNN accepts or a rule here judges in another way.
_LEFT_TO_CUDNN = {
    Code.HEAD_GROUPS,
    Code.BOUND,
    Code.BOOLEAN_BIAS,
    Code.RAGGED_LENGTHS,
    Code.MAX_TOTAL_UNUSED,
    Code.MAX_KEYS_UNUSED,
    Code.RNG_DUMP_UNUSED,
}


def validate_as_cudnn(graph: Graph, target_name: str) -> Report:
    """Takes any `sm_<number>`, as cuDNN's rules look only at the generation."""
    if broken := tuple(structure_problems(graph)):
        return Report(target_name, broken)
    # Which graphs are invalid does not depend on the target.
    native = validate(graph, TARGETS.get(target_name, TARGETS[_NVIDIA_TARGETS[0]]))
    invalid = [problem for problem in native.problems if not problem.unsupported]
    meaningless = [problem for problem in invalid if problem.code not in _LEFT_TO_CUDNN]
    refusals = list(_refusals(infer(graph), target_name))
    if refusals and not invalid:
        if native.ok and target_name in TARGETS:
            accepting = [target_name]
        else:
            accepting = [name for name, target in TARGETS.items() if validate(graph, target).ok]
        refusals = [_with_hint(p, "the native rules accept the graph", accepting) for p in refusals]
    return Report(target_name, (*meaningless, *refusals))


def _refusals(graph: Graph, target_name: str) -> Iterator[Problem]:
    if _generation(target_name) is None:
        yield Subject(f"graph {graph.name!r}").unsupported(
            Code.TARGET,
            f"cuDNN runs only on NVIDIA's GPUs, and {target_name!r} is not one",
            f"use a target such as {', '.join(_NVIDIA_TARGETS)}",
        )
        return
    for node in graph.ordered_nodes:
        view = NodeView(graph, node)
        yield from foreign_operations(view)
        yield from stored_dequantization(view)
        if not view.inputs_have_shapes:
            yield from _empty_inputs(view)
        elif isinstance(node, AttentionNode) and node.score_shape(view.dims):
            facts = Facts(view, node)
            problems = list(_broken(view, facts, target_name))
            if not problems:
                continue
            accepting = [name for name in _NVIDIA_TARGETS if not any(_broken(view, facts, name))]
            for problem in problems:
                yield _with_hint(problem, "cuDNN accepts the node", accepting)


def _empty_inputs(view: NodeView) -> Iterator[Problem]:
    for port, tensor in view.inputs.items():
        if 0 in tensor.dim:
            yield view.unsupported(
                Code.DIM,
                f"{port} has dim {tensor.dim}, but cuDNN has no empty tensors",
                "for empty sequences use a padding mask with length 0",
            )


def _broken(view: NodeView, facts: Facts, target_name: str) -> Iterator[Problem]:
    generation = _generation(target_name)
    for rule in RULES:
        applies = type(view.node) in rule.nodes and generation in rule.generations
        if applies and (found := rule.broken(facts)):
            message, fix = (text.format(n=facts, found=found) for text in (rule.message, rule.fix))
            yield (view.unsupported if rule.unsupported else view.invalid)(rule.code, message, fix)


def _generation(target_name: str) -> int | None:
    digits = re.fullmatch(r"sm_([1-9][0-9]?)[0-9]", target_name)
    return int(digits[1]) if digits else None


def _with_hint(problem: Problem, verdict: str, targets: list[str]) -> Problem:
    if not targets:
        return problem
    return replace(problem, fix=f"{problem.fix}; {verdict} on {', '.join(targets)}")
