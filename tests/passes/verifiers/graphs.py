"""Graphs and programs of primitives."""

from dataclasses import fields

from sdpa_graph.nodes import checks, primitives
from sdpa_graph.nodes.checks import Capacity
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.expanded import ExpandedNode, Step, attribute_names
from sdpa_graph.nodes.primitives import Input
from sdpa_graph.nodes.sizes import as_traced, is_traced
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value, walk
from sdpa_graph.passes.expand import expand
from sdpa_graph.passes.validate.primitives import unmet_need

PRIMITIVES = (
    *(Constant, Parameter, Pointwise, checks.Check),
    *(x for x in vars(primitives).values() if type(x) is type(Value) and x is not Value),
)


def plain(sizes):
    return tuple(map(as_traced, sizes))


def after_infer(graph, declared):
    """Each tensor in use is fully described, and nothing that was declared has changed."""
    if graph.nodes != declared.nodes or len(graph.tensors) != len(declared.tensors):
        yield "the graph has other nodes or tensors"
        return
    for position in sorted({*graph.operands, *graph.producers}):
        tensor, before = graph.tensors[position], declared.tensors[position]
        if not tensor.dim or len(tensor.stride) != len(tensor.dim):
            yield f"{graph.label(position)} lacks a dim or its strides"
        if tensor.data_type is DataType.NOT_SET or tensor.uid is None:
            yield f"{graph.label(position)} lacks a type or a uid"
        for field in fields(Tensor):
            old, new = getattr(before, field.name), getattr(tensor, field.name)
            is_unset = old is field.default or old is None or (type(old) is tuple and not old)
            if old is not new and not is_unset:
                yield f"the declared {field.name} of {graph.label(position)} has changed"
    if len({tensor.uid for tensor in graph.tensors}) < len(graph.tensors):
        yield "two tensors share a uid"


def after_expand(program, graph):
    """Only well-typed primitives, from the graph's inputs to its outputs."""
    if tuple(program.outputs) != graph.outputs:
        yield "its outputs are not the graph's"
    if {at for at in (*graph.inputs, *graph.outputs) if graph.tensors[at].is_ragged} != {
        *program.ragged
    }:
        yield "its ragged tensors are not the graph's"
    sizes = (x for each in program.ragged.values() for x in (each.start, *each.lengths.values()))
    values, inputs = walk([*program.values, *sizes]), set(graph.inputs)
    bound = [(x.position, x) for x in values if isinstance(x, Input)]
    for position, _ in bound:
        if position not in inputs:
            yield f"it reads {graph.label(position)}, which is no input"
    for position, value in (*bound, *program.outputs.items()):
        tensor = graph.tensors[position].stored
        if (plain(value.shape), value.dtype) != (plain(tensor.dim), tensor.data_type):
            yield f"{graph.label(position)} is given as {value.dtype.name} {plain(value.shape)}"

    has_plain_sizes = not any(map(is_traced, _numbers(graph, values)))
    for value in values:
        kind = type(value).__name__
        if not isinstance(value, PRIMITIVES):
            yield f"{kind} is no primitive"
        elif (
            has_plain_sizes
            and value.operands
            and (need := unmet_need(_step(value), value.operands))
        ):
            yield f"a {kind} of node {program.origins.get(value)!r} needs {need}"
    if any(value.operands and value not in program.origins for value in program.values):
        yield "a primitive comes from no node"


def _numbers(graph, values):
    for tensor in graph.tensors:
        yield from tensor.dim
    yield from (x.number for x in values if isinstance(x, Parameter) and not x.dtype.is_float)


def _step(value):
    attributes = {name: getattr(value, name) for name in attribute_names(type(value))}
    return Step(type(value), (), attributes)


def after_flatten(flat, graph):
    """One node, which expands to the same program."""
    if [type(node) for node in flat.nodes] != [ExpandedNode]:
        yield "it is not one expanded node"
    elif _fingerprints(expand(flat)) != _fingerprints(expand(graph)):
        yield "it expands to another program"


def _fingerprints(program):
    """Positions change, so inputs and capacities are told apart by their type and shape alone."""
    numbers = {}
    for value in program.values:
        attributes = () if isinstance(value, Input | Capacity) else _step(value).attributes.items()
        own = type(value), value.dtype, value.shape, repr([*attributes])
        numbers[value] = hash((own, *map(numbers.__getitem__, value.operands)))
    return [numbers[value] for value in program.outputs.values()]
