"""Rules on the four attention nodes."""

import math
from collections.abc import Iterator

from sdpa_graph.nodes.attention import LENGTH_PORTS, AttentionNode, Sdpa, is_scalar_port
from sdpa_graph.nodes.dtypes import FLOAT, FP8, INT32, SIXTEEN_BIT, DataType
from sdpa_graph.nodes.errors import Problem
from sdpa_graph.nodes.targets import MAX_FEATURES
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.passes.validate.node_view import NodeView
from sdpa_graph.passes.validate.tensors import FLOAT_MAX

_AXES_HINT = "axes are (batch, heads, sequence, features) whatever the strides; is one swapped?"
_OPERAND_PORTS = ("q", "k", "v", "dO")
_RESULT_PORTS = ("O", "dQ", "dK", "dV")


def attention_problems(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    yield from _shapes(view)
    yield from _types(view, node)
    yield from _options(view, node)


def _shapes(view: NodeView) -> Iterator[Problem]:
    dims = {port: tensor.dim for port, tensor in view.inputs.items()}
    misshapen = [port for port in "qkv" if len(dims[port]) != 4]
    for port in misshapen:
        yield view.invalid(f"{port} has dim {dims[port]}, but needs 4 axes", _AXES_HINT)
    if misshapen:
        return

    batch, heads, queries, features = dims["q"]
    (_, key_heads, keys, _), (_, value_heads, _, value_features) = dims["k"], dims["v"]
    expected: dict[str, Shape] = {
        "k": (batch, key_heads, keys, features),
        "v": (batch, value_heads, keys, value_features),
        "o": (batch, heads, queries, value_features),
        "dO": (batch, heads, queries, value_features),
        "stats": (batch, heads, queries, 1),
    }
    for port, dim in dims.items():
        if port in expected and dim != expected[port]:
            yield view.invalid(
                f"{port} has dim {dim}, but beside q {dims['q']} it must be {expected[port]}",
                _AXES_HINT,
            )
        elif port in LENGTH_PORTS and dim != (batch, 1, 1, 1):
            yield view.invalid(
                f"{port} has dim {dim}, but must be {(batch, 1, 1, 1)}",
                "give one length for each sequence of the batch",
            )
        elif is_scalar_port(port) and (math.prod(dim) != 1 or len(dim) > 4):
            yield view.unsupported(
                f"{port} has dim {dim}, but scales are per tensor", "use dim (1, 1, 1, 1)"
            )
    for role, shared in (("key", key_heads), ("value", value_heads)):
        if heads % shared:
            yield view.invalid(
                f"{heads} query heads cannot share {shared} {role} heads evenly",
                f"use a number of {role} heads that divides {heads}; {_AXES_HINT}",
            )
    for port, size in (("q", features), ("v", value_features)):
        if size > MAX_FEATURES:
            yield view.unsupported(
                f"{port} has {size} features a head, and the limit is {MAX_FEATURES}",
                f"use narrower heads; {_AXES_HINT}",
            )


def _types(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    operand_types = FP8 if node.IS_FP8 else SIXTEEN_BIT
    query_type = view.inputs["q"].data_type
    for port, tensor in view.ports.items():
        allowed: tuple[DataType, ...]
        if port in _OPERAND_PORTS:
            allowed = (query_type,) if query_type in operand_types else operand_types
        elif port in ("o", *_RESULT_PORTS):
            allowed = (*(FP8 if node.IS_FP8 else ()), *SIXTEEN_BIT, FLOAT)
        else:
            allowed = (INT32,) if port in LENGTH_PORTS else (FLOAT,)
        if tensor.data_type in (*allowed, DataType.NOT_SET):
            continue
        names = " or ".join(dtype.name for dtype in allowed)
        fix = f"call set_data_type on {port}"
        if port in _OPERAND_PORTS:
            fix += "; the operands share a type, 16-bit for sdpa and FP8 for sdpa_fp8"
        problem = view.unsupported if port in _OPERAND_PORTS else view.invalid
        yield problem(f"{port} is {tensor.data_type.name}, but must be {names}", fix)


def _options(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    given = [port for port in LENGTH_PORTS if port in view.inputs]
    if node.use_padding_mask and len(given) < 2:
        missing = " and ".join(port for port in LENGTH_PORTS if port not in given)
        yield view.invalid(f"use_padding_mask is set without {missing}", "pass both lengths")
    if given and not node.use_padding_mask:
        yield view.invalid(
            f"{' and '.join(given)} would have no effect", "pass use_padding_mask=True"
        )
    if node.right_bound not in (None, 0):
        yield view.unsupported(
            f"the right bound is {node.right_bound}", "use 0 (causal) or None (no mask)"
        )
    if not abs(node.attn_scale) <= FLOAT_MAX:
        yield view.invalid(
            f"attn_scale is {node.attn_scale}", "use a finite number that fits FLOAT"
        )
    results = ("O",) if isinstance(node, Sdpa) else ("dQ", "dK", "dV")
    if not any(map(view.is_used, results)):
        yield view.invalid(
            f"nothing uses {' or '.join(results)}", "call set_output(True) on the results you need"
        )
