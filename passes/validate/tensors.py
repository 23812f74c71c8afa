"""Rules on single tensors: sizes, strides, types and roles."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from sdpa_graph.nodes.dtypes import FLOAT, FP8, INT32, INT64, SUPPORTED, DataType
from sdpa_graph.nodes.errors import Problem
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.targets import TARGETS, Target
from sdpa_graph.nodes.tensor import Tensor, may_overlap
from sdpa_graph.passes.ragged import Extents
from sdpa_graph.passes.validate.ragged import Finding, ragged_findings

# Indices along an axis are 32-bit, with room left for a tile that overhangs the end.
MAX_AXIS_SIZE = 2**30
MAX_AXES = 8
MAX_SPAN_BYTES = 2**62
# The largest number that rounds to a finite FLOAT.
FLOAT_MAX = float.fromhex("0x1.fffffefffffffp127")
SCALAR_TYPES = (FLOAT, INT32, INT64)


def tensor_problems(graph: Graph, target: Target) -> Iterator[Problem]:
    if not graph.outputs:
        yield Problem(
            f"graph {graph.name!r}",
            "it has no output",
            "call set_output(True) on a node's result",
            graph.nodes[-1].source if graph.nodes else "",
        )
    subjects, extents = _subjects(graph), Extents(graph)
    users_of_uid = defaultdict(list)
    for position, tensor in enumerate(graph.tensors):
        users_of_uid[tensor.uid].append(position)
        if position not in subjects:
            continue
        is_result = position in graph.producers or position in graph.suppliers
        findings = [
            *_layout(tensor, is_result),
            *type_findings(tensor, target),
            *_role(tensor, is_result),
            *ragged_findings(graph, position, extents),
        ]
        problem = partial(Problem, subjects[position], source=tensor.source)
        for message, fix, unsupported in findings:
            yield problem(message, fix, unsupported=unsupported)

    for uid, positions in users_of_uid.items():
        for position in positions[1:]:
            yield Problem(
                subjects.get(position, graph.label(position)),
                f"uid {uid} also belongs to {graph.label(positions[0])}",
                "give each tensor its own uid, or leave uids unset",
                graph.tensors[position].source,
            )


def _subjects(graph: Graph) -> dict[int, str]:
    """Each tensor that a node uses, with the first port that it is on."""
    subjects: dict[int, str] = {}
    for node in graph.ordered_nodes:
        for port, position in (*node.inputs.items(), *node.outputs.items()):
            subjects.setdefault(position, f"{graph.label(position)}, {port} of {node.label}")
    for position, subject in list(subjects.items()):
        if (offsets := graph.tensors[position].ragged_offset) is not None:
            subjects.setdefault(offsets, f"{graph.label(offsets)}, the ragged offset of {subject}")
    return subjects


def _layout(tensor: Tensor, is_result: bool) -> Iterator[Finding]:
    dim, stride = tensor.dim, tensor.stride
    first = int(tensor.is_ragged)  # offsets stand in for the batch stride
    if not dim:
        if not is_result:
            yield "it has no dim", "pass dim, or call set_dim", False
    elif any(size < 1 for size in dim):
        fix = "sizes start at 1; for empty sequences use a padding mask with length 0"
        yield f"dim {dim} has a size below 1", fix, min(dim) == 0
    elif any(size > MAX_AXIS_SIZE for size in dim):
        yield f"dim {dim} has a size above the limit of {MAX_AXIS_SIZE}", "split that axis", True
    elif len(dim) > MAX_AXES:
        yield f"dim {dim} has more axes than the limit of {MAX_AXES}", "merge some of them", True
    elif len(stride) != len(dim):
        message = f"dim {dim} has {len(dim)} axes but stride {stride} has {len(stride)}"
        yield message, "give one stride for each axis, counted in elements", False
    elif any(step < 0 and size > 1 for size, step in zip(dim, stride, strict=True)):
        yield f"stride {stride} is negative", "use strides of 0 or more", True
    elif tensor.span_bytes > MAX_SPAN_BYTES:
        message = f"dim {dim} and stride {stride} span more than {MAX_SPAN_BYTES} bytes"
        yield message, "strides count elements; check them", False
    elif is_result and not tensor.is_virtual and may_overlap(dim[first:], stride[first:]):
        message = f"an output with dim {dim} and stride {stride} may overwrite its own elements"
        yield message, "make each axis step over all the axes inside it", False

    if tensor.alignment < 1 or tensor.alignment & (tensor.alignment - 1):
        yield f"alignment {tensor.alignment} is no power of two", "use 16 bytes, the default", False
    elif tensor.alignment < tensor.data_type.itemsize:
        message = f"alignment {tensor.alignment} is less than one {tensor.data_type.name} element"
        yield message, f"align it to {tensor.data_type.itemsize} bytes or more", True


def type_findings(tensor: Tensor, target: Target) -> Iterator[Finding]:
    dtype = tensor.data_type
    if dtype is DataType.NOT_SET:
        default = "intermediate_data_type" if tensor.is_virtual else "io_data_type"
        yield "it has no data type", f"call set_data_type, or give the graph an {default}", False
    elif dtype not in SUPPORTED:
        names = ", ".join(supported.name for supported in SUPPORTED)
        yield f"its type is {dtype.name}", f"use one of {names}", True
    elif dtype in FP8 and not target.has_fp8:
        capable = ", ".join(name for name, other in TARGETS.items() if other.has_fp8)
        message = f"its type is {dtype.name}, and {target.name} has no FP8 arithmetic"
        yield message, f"use HALF or BFLOAT16, or one of the targets {capable}", True


def _role(tensor: Tensor, is_result: bool) -> Iterator[Finding]:
    is_host_scalar = tensor.is_pass_by_value or tensor.value is not None
    if tensor.is_virtual and not is_result:
        yield "it is virtual, but no node computes it", "call set_is_virtual(False)", False
    if not is_host_scalar:
        return
    if is_result:
        yield "a node's result cannot be passed by value", "call set_is_pass_by_value(False)", False
    elif math.prod(tensor.dim) != 1:
        message = f"it is passed by value, but dim {tensor.dim} is more than one element"
        yield message, "keep it in device memory and call set_is_pass_by_value(False)", False
    elif tensor.data_type not in SCALAR_TYPES:
        message = f"it is passed by value with type {tensor.data_type.name}"
        yield message, "host scalars are FLOAT, INT32 or INT64", True
    elif tensor.value is not None and tensor.data_type is FLOAT:
        if FLOAT_MAX < abs(tensor.value) < math.inf:
            message = f"its value {tensor.value} is beyond FLOAT's limit of {FLOAT_MAX:.2g}"
            yield message, "use a smaller number, or infinity", False
    elif tensor.value is not None:
        limit = 2 ** (8 * tensor.data_type.itemsize - 1)
        if not -limit <= tensor.value < limit or tensor.value % 1 != 0:
            message = f"its value {tensor.value} is no {tensor.data_type.name}"
            yield message, "use the type FLOAT", False
