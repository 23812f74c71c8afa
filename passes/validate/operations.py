"""Rules on pointwise, reduction, matmul, gather and view nodes, and those that all nodes share."""

import math
from collections.abc import Iterable, Iterator

from sdpa_graph.nodes.dtypes import ANY_INTEGERS, BOOLEAN, FLOAT, INTEGERS, DataType
from sdpa_graph.nodes.enums import ReductionMode, ReshapeMode
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.nodes.operations import (
    BITWISE,
    BlockAmaxNode,
    GatherNode,
    IndexNode,
    MatmulNode,
    Node,
    PointwiseMode,
    PointwiseNode,
    ReductionNode,
    ReshapeNode,
    SliceNode,
    TransposeNode,
)
from sdpa_graph.nodes.tensor import broadcast_together, memory_walk
from sdpa_graph.passes.infer import KEEP_INTEGERS, PREDICATES, result_shapes
from sdpa_graph.passes.validate.node_view import NodeView

_MAX_BLOCK = 2**16


def common_problems(view: NodeView) -> Iterator[Problem]:
    implied = result_shapes(view.node, view.dims)
    for port, tensor in view.outputs.items():
        if port in implied and tensor.dim != implied[port]:
            yield view.invalid(
                Code.SHAPE_MISMATCH,
                f"{port} is declared with dim {tensor.dim}, but the inputs give {implied[port]}",
                f"call set_dim({list(implied[port])}), or leave it unset",
            )

    compute_type, possible = view.node.compute_data_type, _compute_types(view.node)
    subject = "compute_data_type"
    if compute_type is DataType.NOT_SET:
        # Only a node's own compute type converts its operands.
        compute_type, possible = view.graph.compute_data_type, (FLOAT,)
        subject = "the graph's compute_data_type"
    if compute_type not in (DataType.NOT_SET, *possible):
        names = " or ".join(dtype.name for dtype in possible)
        message = f"{subject} is {compute_type.name}, but must be {names}"
        fix = "use compute_data_type=data_type.FLOAT; a result's own type sets its rounding"
        yield view.unsupported(Code.COMPUTE_TYPE, message, fix)


def _compute_types(node: Node) -> tuple[DataType, ...]:
    match node:
        case PointwiseNode(mode=mode) if mode in (*PREDICATES, PointwiseMode.BINARY_SELECT):
            return FLOAT, *INTEGERS, BOOLEAN
        case PointwiseNode(mode=mode) if mode in KEEP_INTEGERS:
            return FLOAT, *INTEGERS
        case IndexNode() | TransposeNode() | SliceNode() | GatherNode():
            return FLOAT, *INTEGERS
    return (FLOAT,)


def operation_problems(view: NodeView) -> Iterator[Problem]:
    match node := view.node:
        case PointwiseNode():
            yield from _pointwise(view, node)
        case MatmulNode():
            yield from _matmul(view)
        case GatherNode():
            yield from _gather(view, node)
        case ReductionNode():
            yield from _reduction(view, node)
        case ReshapeNode():
            yield from _reshape(view, node)
        case IndexNode(axis=axis):
            yield from _axis(view, axis)
        case BlockAmaxNode(block_size=size, axis=axis):
            yield from _axis(view, axis)
            if not 0 < size <= _MAX_BLOCK:
                message = f"block_size is {size}"
                yield view.invalid(Code.OPTION_VALUE, message, f"use 1 to {_MAX_BLOCK}")
        case TransposeNode(permutation=permutation):
            axes = list(range(len(view.inputs["input"].dim)))
            if sorted(permutation) != axes:
                message = f"{permutation} is not a permutation of the input's {len(axes)} axes"
                yield view.invalid(Code.OPTION_VALUE, message, f"name each of {axes} once")
        case SliceNode():
            yield from _slice(view, node)


def _axis(view: NodeView, axis: int) -> Iterator[Problem]:
    rank = len(view.inputs["input"].dim)
    if not -rank <= axis < rank:
        message = f"axis is {axis}, but the input has {rank} axes"
        yield view.invalid(Code.OPTION_VALUE, message, f"use 0 to {rank - 1}")


def _broadcasting(view: NodeView, ports: Iterable[str]) -> Iterator[Problem]:
    dims = [view.dims[port] for port in ports]
    if not broadcast_together(*dims):
        message = f"dims {' and '.join(map(str, dims))} do not broadcast"
        fix = "on each axis the sizes must be equal or 1"
        yield view.invalid(Code.SHAPE_MISMATCH, message, fix)


def _gather(view: NodeView, node: GatherNode) -> Iterator[Problem]:
    dim, ports = view.dims["input"], node.index_ports
    if len(ports) != len(dim):
        message = f"there are {len(ports)} indices for dim {dim}"
        yield view.invalid(Code.SHAPE_MISMATCH, message, "give one for each axis, 0 for size 1")
    yield from _broadcasting(view, ports)
    for port in ports:
        if (dtype := view.inputs[port].data_type) not in ANY_INTEGERS:
            message = f"{port} is {dtype.name}, but an index is an integer"
            fix = "divide with //, or call set_data_type(data_type.INT32) on it"
            yield view.invalid(Code.DATA_TYPE, message, fix)


def _pointwise(view: NodeView, node: PointwiseNode) -> Iterator[Problem]:
    yield from _broadcasting(view, node.inputs)
    if node.mode in BITWISE and node.compute_data_type not in INTEGERS:
        for port, tensor in view.inputs.items():
            if tensor.data_type not in ANY_INTEGERS:
                yield view.invalid(
                    Code.DATA_TYPE,
                    f"{port} is {tensor.data_type.name}, but {node.mode.method} takes integers",
                    "pass compute_data_type=data_type.INT32, or for booleans use &, | and ~",
                )
    for parameter, number in node.parameters.items():
        if parameter not in node.mode.parameters:
            message = f"{node.mode.method} takes no {parameter!r}"
            yield view.invalid(Code.OPTION_UNUSED, message, "remove it")
        elif not math.isfinite(number) and (parameter, number) != ("upper_clip", math.inf):
            yield view.invalid(Code.OPTION_VALUE, f"{parameter} is {number}", "use a finite number")
    lower, upper = node.parameters.get("lower_clip", 0.0), node.parameters.get("upper_clip")
    if upper is not None and lower > upper:
        message = f"lower_clip {lower} is above upper_clip {upper}"
        yield view.invalid(Code.OPTION_CONFLICT, message, "swap them")


def _matmul(view: NodeView) -> Iterator[Problem]:
    left, right = view.inputs["A"].dim, view.inputs["B"].dim
    if min(len(left), len(right)) < 2:
        message = f"A has dim {left} and B has dim {right}"
        yield view.invalid(Code.SHAPE_MISMATCH, message, "each needs 2 axes or more")
        return
    if left[-1] != right[-2]:
        message = f"A {left} has {left[-1]} columns, but B {right} has {right[-2]} rows"
        yield view.invalid(Code.SHAPE_MISMATCH, message, "transpose an operand so that they agree")
    batch_axes = zip(left[-3::-1], right[-3::-1], strict=False)
    if any(max(sizes) % min(sizes) for sizes in batch_axes):
        message = f"the batch axes of A {left} and B {right} do not match"
        fix = "on each batch axis the smaller size must divide the larger"
        yield view.invalid(Code.SHAPE_MISMATCH, message, fix)
    for port, tensor in view.inputs.items():
        if tensor.data_type in (*INTEGERS, DataType.UINT8, BOOLEAN):
            message = f"{port} is {tensor.data_type.name}, but matmul multiplies floats and INT8"
            fix = "convert it with identity and set_data_type"
            yield view.unsupported(Code.DATA_TYPE, message, fix)


def _reduction(view: NodeView, node: ReductionNode) -> Iterator[Problem]:
    source, result = view.inputs["input"].dim, view.outputs["output"].dim
    fix = "call set_dim on the result, with 1 or another divisor on each axis to reduce"
    if node.mode is ReductionMode.NOT_SET:
        message = "its mode is NOT_SET"
        yield view.invalid(Code.OPTION_VALUE, message, "pass a reduction_mode such as ADD or MAX")
    if not result:
        yield view.invalid(Code.DIM, "its result has no dim", fix)
    elif len(result) != len(source) or any(
        size < 1 or whole % size for whole, size in zip(source, result, strict=True)
    ):
        yield view.invalid(Code.SHAPE_MISMATCH, f"dim {source} cannot be reduced to {result}", fix)


def _slice(view: NodeView, node: SliceNode) -> Iterator[Problem]:
    dim = view.inputs["input"].dim
    if len(node.slices) > len(dim):
        message = f"there are {len(node.slices)} slices for dim {dim}"
        yield view.invalid(Code.SHAPE_MISMATCH, message, "give at most one per axis")
    for axis, (size, bounds) in enumerate(zip(dim, node.slices, strict=False)):
        if bounds[-1] == 0:
            message = f"the slice of axis {axis} has step 0"
            yield view.invalid(Code.OPTION_VALUE, message, "use a nonzero step")
        elif not range(size)[slice(*bounds)]:
            message = f"{slice(*bounds)} selects nothing from axis {axis} of dim {dim}"
            yield view.unsupported(Code.OPTION_VALUE, message, "select one element or more")


def _reshape(view: NodeView, node: ReshapeNode) -> Iterator[Problem]:
    source, result = view.inputs["input"], view.outputs["output"]
    if not result.dim:
        yield view.invalid(Code.DIM, "its result has no dim", "call set_dim on the result")
    elif math.prod(source.dim) != math.prod(result.dim):
        yield view.invalid(
            Code.SHAPE_MISMATCH,
            f"dim {source.dim} has {math.prod(source.dim)} elements, "
            f"but {result.dim} has {math.prod(result.dim)}",
            "keep the number of elements",
        )
    elif (
        node.mode is ReshapeMode.VIEW_ONLY
        and all(len(tensor.dim) == len(tensor.stride) for tensor in (source, result))
        and memory_walk(source.dim, source.stride) != memory_walk(result.dim, result.stride)
    ):
        yield view.invalid(
            Code.STRIDE,
            f"dim {result.dim} with stride {result.stride} is not a view of "
            f"dim {source.dim} with stride {source.stride}",
            "give strides that cover the same memory, or use reshape_mode.LOGICAL",
        )
