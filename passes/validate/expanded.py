"""Rules on an expanded node. It comes from a file, so nothing that `expand` ensures is assumed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from sdpa_graph.nodes.attention import BATCH, COLUMNS, ROWS
from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.primitives import Broadcast, Input, Matmul, Reshape, Slice
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value, walk
from sdpa_graph.passes.validate.matrix_units import product_problems
from sdpa_graph.passes.validate.node_view import NodeView
from sdpa_graph.passes.validate.primitives import unmet_need
from sdpa_graph.passes.validate.tensors import (
    MAX_AXES,
    MAX_AXIS_SIZE,
    MAX_SPAN_BYTES,
    data_type_problems,
)

# Fusion cuts a long chain by way of memory, but neither one of scalars nor a length's.
_MAX_SCALAR_DEPTH = 64
_MAX_LENGTH_STEPS = 1024


def expanded_problems(view: NodeView, node: ExpandedNode, target: Target) -> Iterator[Problem]:
    """A step cannot be judged without its operands, so only the first wrong one is reported."""
    ports = {
        port: Input(node.inputs[port], tensor.stored.dim, tensor.stored.data_type)
        for port, tensor in view.inputs.items()
    }
    values: list[Value] = []
    scalar_depths: list[int] = []
    for number, step in enumerate(node.steps):
        operands = [values[operand] for operand in step.operands]
        subject = f"steps[{number}], of kind {step.primitive.__name__.lower()},"
        if need := unmet_need(step, operands):
            given = ", ".join(f"{x.dtype.name} {x.shape}" for x in operands) or "none"
            yield _unsound(view, f"{subject} needs {need}; its operands are {given}")
            return
        value = step.build(operands, ports)
        depth = 1 + max((scalar_depths[operand] for operand in step.operands), default=0)
        values.append(value)
        scalar_depths.append(0 if value.shape else depth)
        if excess := _excess(value, scalar_depths[-1]):
            yield _unsound(view, f"{subject} {excess}")
            return
    for dtype in dict.fromkeys(value.dtype for value in values if not isinstance(value, Input)):
        for problem in data_type_problems(view, Tensor(data_type=dtype)):
            yield replace(problem, message=f"of one of its steps, {problem.message}")
    for dtype in dict.fromkeys(value.left.dtype for value in values if isinstance(value, Matmul)):
        yield from product_problems(view, [dtype], target)
    yield from _results(view, node, values)
    yield from _lengths(view, node, values)


def _unsound(view: NodeView, message: str) -> Problem:
    fix = "expand the graph again, with to_json(expanded=True)"
    return view.invalid(Code.EXPANDED_STEP, message, fix)


def _excess(value: Value, scalar_depth: int) -> str:
    shape = value.shape
    has_sound_axes = len(shape) <= MAX_AXES and all(0 < size <= MAX_AXIS_SIZE for size in shape)
    if not has_sound_axes or math.prod(shape) * value.dtype.itemsize > MAX_SPAN_BYTES:
        return f"has dim {shape}, which no tensor may have"
    if scalar_depth > _MAX_SCALAR_DEPTH:
        return f"ends a chain of scalars that is longer than the limit of {_MAX_SCALAR_DEPTH}"
    return ""


def _results(view: NodeView, node: ExpandedNode, values: Sequence[Value]) -> Iterator[Problem]:
    if not view.graph.scoped.keys().isdisjoint(node.inputs.values()):
        yield _unsound(view, "it reads a tensor that belongs to a callback")
    for port, tensor in view.outputs.items():
        shape = values[node.results[port]].shape
        if shape != tensor.stored.dim or not shape:
            yield _unsound(view, f"{port} has dim {tensor.dim}, but its step gives {shape}")


def _lengths(view: NodeView, node: ExpandedNode, values: Sequence[Value]) -> Iterator[Problem]:
    is_cheap = cache(partial(_is_cheap, view))
    for port, lengths in node.lengths.items():
        tensor = view.ports.get(port)
        if tensor is None or not tensor.is_ragged or not tensor.dim:
            yield _unsound(view, f"it has lengths for {port!r}, which is no ragged tensor")
            continue
        shape = tensor.dim[BATCH], 1, 1, 1
        for axis, number in lengths:
            length = values[number]
            if axis not in (ROWS, COLUMNS) or (length.dtype, length.shape) != (INT32, shape):
                need = f"INT32 with dim {shape}, along axis {ROWS} or {COLUMNS}"
                yield _unsound(view, f"a length of {port} is not {need}")
            elif not is_cheap(length):
                message = f"a length of {port} is more than a little arithmetic on dense inputs"
                yield _unsound(view, message)


def _is_cheap(view: NodeView, length: Value) -> bool:
    """Whether a kernel can compute it where it is read."""
    graph, steps = view.graph, walk([length])

    def is_inline(value: Value) -> bool:
        if isinstance(value, Input):
            at = value.position
            return at not in graph.producers and not graph.tensors[at].is_ragged
        return isinstance(value, Constant | Parameter | Pointwise | Broadcast | Reshape | Slice)

    return len(steps) <= _MAX_LENGTH_STEPS and all(map(is_inline, steps))
