"""Rules on single tensors: sizes, strides, types and roles."""

import math
from collections import defaultdict
from collections.abc import Iterator

from sdpa_graph.nodes.dtypes import FLOAT, INT32, INT64, SUPPORTED, DataType
from sdpa_graph.nodes.errors import Code, Problem, Subject
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Tensor, may_overlap
from sdpa_graph.passes.ragged import Extents
from sdpa_graph.passes.validate.ragged import ragged_problems

# Indices along an axis are 32-bit, with room left for a tile that overhangs the end.
MAX_AXIS_SIZE = 2**30
MAX_AXES = 8
MAX_SPAN_BYTES = 2**62
# The largest number that rounds to a finite FLOAT.
FLOAT_MAX = float.fromhex("0x1.fffffefffffffp127")
SCALAR_TYPES = (FLOAT, INT32, INT64)


def tensor_problems(graph: Graph) -> Iterator[Problem]:
    if not graph.outputs:
        subject = Subject(f"graph {graph.name!r}", graph.nodes[-1].source if graph.nodes else "")
        message = "it has no output"
        yield subject.invalid(Code.NO_OUTPUT, message, "call set_output(True) on a node's result")
    labels, extents = _labels(graph), Extents(graph)
    users_of_uid = defaultdict(list)
    for position, tensor in enumerate(graph.tensors):
        users_of_uid[tensor.uid].append(position)
        if position not in labels:
            continue
        is_result = position in graph.producers or position in graph.suppliers
        subject = Subject(labels[position], tensor.source)
        yield from _layout(subject, tensor, is_result)
        yield from data_type_problems(subject, tensor.stored)
        yield from _role(subject, tensor, is_result)
        yield from ragged_problems(subject, graph, position, extents)

    for uid, positions in users_of_uid.items():
        for position in positions[1:]:
            label = labels.get(position, graph.label(position))
            yield Subject(label, graph.tensors[position].source).invalid(
                Code.DUPLICATE_UID,
                f"uid {uid} also belongs to {graph.label(positions[0])}",
                "give each tensor its own uid, or leave uids unset",
            )


def _labels(graph: Graph) -> dict[int, str]:
    """Each tensor that a node uses, with the first port that it is on."""
    labels: dict[int, str] = {}
    for node in graph.ordered_nodes:
        for port, position in (*node.inputs.items(), *node.outputs.items()):
            labels.setdefault(position, f"{graph.label(position)}, {port} of {node.label}")
    for position, label in list(labels.items()):
        if (offsets := graph.tensors[position].ragged_offset) is not None:
            labels.setdefault(offsets, f"{graph.label(offsets)}, the ragged offset of {label}")
    return labels


def _layout(subject: Subject, tensor: Tensor, is_result: bool) -> Iterator[Problem]:
    dim, stride = tensor.dim, tensor.stride
    first = int(tensor.is_ragged)  # offsets stand in for the batch stride
    if not dim:
        if not is_result:
            yield subject.invalid(Code.DIM, "it has no dim", "pass dim, or call set_dim")
    elif any(size < 1 for size in dim):
        fix = "sizes start at 1; for empty sequences use a padding mask with length 0"
        problem = subject.unsupported if min(dim) == 0 else subject.invalid
        yield problem(Code.DIM, f"dim {dim} has a size below 1", fix)
    elif any(size > MAX_AXIS_SIZE for size in dim):
        message = f"dim {dim} has a size above the limit of {MAX_AXIS_SIZE}"
        yield subject.unsupported(Code.DIM, message, "split that axis")
    elif len(dim) > MAX_AXES:
        message = f"dim {dim} has more axes than the limit of {MAX_AXES}"
        yield subject.unsupported(Code.DIM, message, "merge some of them")
    elif len(stride) != len(dim):
        message = f"dim {dim} has {len(dim)} axes but stride {stride} has {len(stride)}"
        fix = "give one stride for each axis, counted in elements"
        yield subject.invalid(Code.STRIDE, message, fix)
    elif any(step < 0 and size > 1 for size, step in zip(dim, stride, strict=True)):
        message = f"stride {stride} is negative"
        yield subject.unsupported(Code.STRIDE, message, "use strides of 0 or more")
    elif tensor.span_bytes > MAX_SPAN_BYTES:
        message = f"dim {dim} and stride {stride} span more than {MAX_SPAN_BYTES} bytes"
        yield subject.invalid(Code.STRIDE, message, "strides count elements; check them")
    elif is_result and not tensor.is_virtual and may_overlap(dim[first:], stride[first:]):
        message = f"an output with dim {dim} and stride {stride} may overwrite its own elements"
        fix = "make each axis step over all the axes inside it"
        yield subject.invalid(Code.STRIDE, message, fix)

    if tensor.alignment < 1 or tensor.alignment & (tensor.alignment - 1):
        message = f"alignment {tensor.alignment} is no power of two"
        yield subject.invalid(Code.ALIGNMENT, message, "use 16 bytes, the default")
    elif tensor.alignment < tensor.data_type.itemsize:
        message = f"alignment {tensor.alignment} is less than one {tensor.data_type.name} element"
        fix = f"align it to {tensor.data_type.itemsize} bytes or more"
        yield subject.unsupported(Code.ALIGNMENT, message, fix)


def data_type_problems(subject: Subject, tensor: Tensor) -> Iterator[Problem]:
    dtype = tensor.data_type
    if dtype is DataType.NOT_SET:
        default = "intermediate_data_type" if tensor.is_virtual else "io_data_type"
        message = "it has no data type"
        fix = f"call set_data_type, or give the graph an {default}"
        yield subject.invalid(Code.DATA_TYPE, message, fix)
    elif dtype not in SUPPORTED:
        names = ", ".join(supported.name for supported in SUPPORTED)
        message = f"its type is {dtype.name}"
        yield subject.unsupported(Code.DATA_TYPE, message, f"use one of {names}")


def _role(subject: Subject, tensor: Tensor, is_result: bool) -> Iterator[Problem]:
    is_host_scalar = tensor.is_pass_by_value or tensor.value is not None
    if tensor.is_virtual and not is_result:
        message = "it is virtual, but no node computes it"
        yield subject.invalid(Code.WIRING, message, "call set_is_virtual(False)")
    if not is_host_scalar:
        return
    if is_result:
        message = "a node's result cannot be passed by value"
        yield subject.invalid(Code.PASS_BY_VALUE, message, "call set_is_pass_by_value(False)")
    elif math.prod(tensor.dim) != 1:
        message = f"it is passed by value, but dim {tensor.dim} is more than one element"
        fix = "keep it in device memory and call set_is_pass_by_value(False)"
        yield subject.invalid(Code.PASS_BY_VALUE, message, fix)
    elif tensor.data_type not in SCALAR_TYPES:
        message = f"it is passed by value with type {tensor.data_type.name}"
        fix = "host scalars are FLOAT, INT32 or INT64"
        yield subject.unsupported(Code.PASS_BY_VALUE, message, fix)
    elif tensor.value is not None and tensor.data_type is FLOAT:
        if FLOAT_MAX < abs(tensor.value) < math.inf:
            message = f"its value {tensor.value} is beyond FLOAT's limit of {FLOAT_MAX:.2g}"
            yield subject.invalid(Code.PASS_BY_VALUE, message, "use a smaller number, or infinity")
    elif tensor.value is not None:
        limit = 2 ** (8 * tensor.data_type.itemsize - 1)
        if not -limit <= tensor.value < limit or tensor.value % 1 != 0:
            message = f"its value {tensor.value} is no {tensor.data_type.name}"
            yield subject.invalid(Code.PASS_BY_VALUE, message, "use the type FLOAT")
