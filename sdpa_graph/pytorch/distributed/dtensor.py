"""`attention` on DTensors: each rank computes its own sequences and heads, and sends nothing.

Dynamo can trace all of it.
"""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from sdpa_graph.pytorch.calls.arguments import prepare
from sdpa_graph.pytorch.calls.checks import is_causal_bias
from sdpa_graph.pytorch.calls.options import PER_SCORE, TENSOR_OPTIONS
from sdpa_graph.pytorch.calls.sequences import checked_scores
from sdpa_graph.pytorch.calls.shapes import Scores
from sdpa_graph.pytorch.distributed.alibi import standard_slopes
from sdpa_graph.pytorch.distributed.division import BATCH, HEADS, Axes, Division, sharded_roles
from sdpa_graph.pytorch.ops.dispatch import attend
from sdpa_graph.pytorch.tracing import as_function

_OPERANDS = ("query", "key", "value")


def attend_sharded(arguments: dict[str, Any]) -> Any:
    """`arguments` has all those of `attention`."""
    batch, heads, queries, keys = _checked_scores(arguments)
    sizes = {BATCH: batch, HEADS: heads}
    if arguments["cu_seqlens"] is None:  # or else a BlockMask is left to be refused
        arguments["mask_mod"] = as_function(arguments["mask_mod"], queries, keys)
    axes = _axes(arguments)
    division = _division(arguments, axes, sizes)

    query, alibi = arguments["query"], arguments["alibi"]
    if not isinstance(alibi, Tensor) and alibi and HEADS in division.roles:
        arguments["alibi"] = standard_slopes(sizes[HEADS], query.device)
    local = {
        name: division.local(name, x, axes.get(name, {})) if _holds_data(x) else x
        for name, x in arguments.items()
    }
    call, form = prepare({**local, **_shifted_mods(arguments, division)})
    for name, tensor in list(call.tensors.items()):
        if isinstance(tensor, DTensor):
            call.tensors[name] = division.local("a tensor that a mod reads", tensor, {})
    if "seed" in call.tensors:  # the indices repeat from shard to shard, and a mask must not
        call.tensors["seed"] = call.tensors["seed"] + division.number

    o, lse = form.restore(*attend(call))
    order = list(range(o.ndim))
    if query.ndim > 2 and query.stride(-3) < query.stride(-2):  # O is laid out as Q is
        order[-3], order[-2] = order[-2], order[-3]
    out = division.whole(o, axes["query"], order)
    if not arguments["return_lse"]:
        return out
    lse_axes = {role: axis + 1 for role, axis in axes["query"].items()}
    return out, division.whole(lse, lse_axes, list(range(lse.ndim)))


def _holds_data(argument: object) -> bool:
    return isinstance(argument, Tensor) and not is_causal_bias(argument)


def _checked_scores(arguments: dict[str, Any]) -> Scores:
    """Checks the whole call, so that every rank raises, and a message has the caller's shapes."""
    stand_ins: dict[str, Any] = {
        name: torch.empty(x.shape, dtype=_dtype(name, x), device="meta") if _holds_data(x) else x
        for name, x in arguments.items()
    }
    stand_ins.update({"dropout_p": 0.0, "score_mod": None, "mask_mod": None})
    call, _ = prepare(stand_ins)
    return checked_scores(call.tensors, call.integers)


def _dtype(name: str, tensor: Tensor) -> torch.dtype:
    """Autocast may unite the operands' types, but not on stand-ins. The real call checks them."""
    return torch.float32 if name in _OPERANDS else tensor.dtype


def _axes(arguments: dict[str, Any]) -> dict[str, Axes]:
    """By argument. Sequences that are packed, or on several axes, cannot be divided."""
    rank = max([arguments[name].ndim for name in _OPERANDS])
    is_packed = arguments["cu_seqlens"] is not None
    rows = {HEADS: -2 if is_packed and rank == 3 else -3}
    if rank == 4 and not is_packed:
        rows[BATCH] = -4
    keys = rows if arguments["page_table"] is None else {HEADS: -3}
    axes = {"query": rows, "key": keys, "value": keys}
    for argument, _, extent, *_ in TENSOR_OPTIONS:
        own = (BATCH, extent.batch_axis), (HEADS, extent.head_axis)
        found = {role: axis for role, axis in own if axis is not None}
        axes[argument] = rows if extent is PER_SCORE else found
    return axes


def _division(arguments: dict[str, Any], axes: dict[str, Axes], sizes: dict[str, int]) -> Division:
    """Each dimension of the mesh divides what it divides in the first operand that it shards."""
    names = [name for name in _OPERANDS if isinstance(arguments[name], DTensor)]
    mesh = arguments[names[0]].device_mesh
    roles: list[str | None] = [None] * mesh.ndim
    for name in names:
        if arguments[name].device_mesh == mesh:
            own = sharded_roles(name, arguments[name], axes[name])
            roles = [role or other for role, other in zip(roles, own, strict=True)]
    return Division(mesh, roles, sizes)


def _shifted_mods(arguments: dict[str, Any], division: Division) -> dict[str, Any]:
    """Mods that take a rank's own b and h. One that is no function is left to be refused."""
    score_mod, mask_mod = arguments["score_mod"], arguments["mask_mod"]
    first_b, first_h = division.span(BATCH)[0], division.span(HEADS)[0]

    def changed(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return score_mod(score, b + first_b, h + first_h, i, j)

    def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
        return mask_mod(b + first_b, h + first_h, i, j)

    pairs = ("score_mod", score_mod, changed), ("mask_mod", mask_mod, keeps)
    is_eager = not torch.compiler.is_compiling()  # only then do errors describe the function
    return {name: wraps(x)(new) if is_eager else new for name, x, new in pairs if callable(x)}
