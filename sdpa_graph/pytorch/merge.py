"""`sdpa_graph.merge_attention`: its checks, its custom ops and their graphs."""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.nodes.enums import ReductionMode
from sdpa_graph.pytorch.autograd import refuse_transforms
from sdpa_graph.pytorch.cache import CachedGraph
from sdpa_graph.pytorch.call import Results, Tensors
from sdpa_graph.pytorch.checks import FLOATS, check_backend, check_tensor, wrong_shape
from sdpa_graph.pytorch.declarations import Declarations
from sdpa_graph.pytorch.ops import needs_dispatcher

# Each count of parts is a kernel of its own, so more than these are merged in rounds.
_MOST_PARTS = 8


def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Attention over all the keys, from its results over disjoint parts of them.

    Args:
        outputs: Each part's output. They have one shape, and their dtypes promote.
        lses: Each part's log-sum-exp, in fp32, with the shape `output.shape[:-1]`. Where it is
            -inf the part is empty, and its output is ignored.
        backend: As in `attention`.

    Returns:
        The output and its log-sum-exp. Both are differentiable.
    """
    _check(outputs, lses, backend)
    outputs, lses, dtype = list(outputs), list(lses), outputs[0].dtype
    for output in outputs:
        dtype = dtype if output.dtype == dtype else torch.float32
    while len(outputs) > _MOST_PARTS:
        out, lse = _merge(outputs[:_MOST_PARTS], lses[:_MOST_PARTS], torch.float32, backend)
        outputs, lses = [*outputs[_MOST_PARTS:], out], [*lses[_MOST_PARTS:], lse]
    return _merge(outputs, lses, dtype, backend)


def _check(outputs: Sequence[Tensor], lses: Sequence[Tensor], backend: str) -> None:
    for name, parts in (("outputs", outputs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise wrong_type(name, "a list or tuple with a tensor for each part", parts)
    if not outputs or len(outputs) != len(lses):
        raise ValueError(
            f"there are {len(outputs)} outputs and {len(lses)} lses, "
            "but there must be one of each for every part, and at least one part"
        )
    first = outputs[0]
    for n, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        for name, x, dtypes in ((f"outputs[{n}]", output, FLOATS), (f"lses[{n}]", lse, FLOATS[2:])):
            check_tensor(name, x, dtypes)
            if x.device != first.device:
                raise ValueError(f"{name} is on {x.device}, but outputs[0] is on {first.device}")
        if output.ndim == 0:
            raise wrong_shape(f"outputs[{n}]", output, "must be (..., features)")
        if output.shape != first.shape:
            raise wrong_shape(f"outputs[{n}]", output, f"outputs[0] has {tuple(first.shape)}")
        if lse.shape != first.shape[:-1]:
            raise wrong_shape(f"lses[{n}]", lse, f"must be {tuple(first.shape[:-1])}")
    check_backend(backend, first.device)
    refuse_transforms([*outputs, *lses])


def _merge(outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype, backend: str) -> Results:
    if outputs[0].shape[-1] == 0:  # a graph has no empty axis
        out, lse = _merge(
            [torch.nn.functional.pad(x, (0, 1)) for x in outputs], lses, dtype, backend
        )
        return out[..., :0], lse
    parts = [*outputs, *lses]
    if needs_dispatcher(parts) or (torch.is_grad_enabled() and any(x.requires_grad for x in parts)):
        return merge_op(outputs, lses, dtype, backend)  # type: ignore[no-any-return]
    return _launch_forward(outputs, lses, dtype, backend)


class _Parts:
    """What the two graphs share: each part's output, and its share of the total weight."""

    def __init__(self, declarations: Declarations, count: int) -> None:
        self._declarations, graph = declarations, declarations.graph
        self._leading = declarations.layouts["lse_0"].shape
        lses = [self.rows(f"lse_{n}") for n in range(count)]
        peak = reduce(graph.max, lses)
        shift = graph.binary_select(0.0, peak, graph.cmp_eq(peak, -math.inf))
        weights = [graph.exp(lse - shift) for lse in lses]
        total = reduce(operator.add, weights)
        self.lse = shift + graph.log(total)
        # The total is at least 1, or else 0 where every part is empty.
        self.shares = [weight / graph.max(total, 1.0) for weight in weights]
        self.outputs = [self.rows(f"out_{n}") for n in range(count)]
        self._is_empty = [graph.cmp_eq(lse, -math.inf) for lse in lses]

    def weighted(self, part: int, x: GraphTensor) -> GraphTensor:
        """Zero for an empty part, even if x is NaN."""
        graph = self._declarations.graph
        return graph.binary_select(0.0, self.shares[part] * x, self._is_empty[part])

    def total(self, terms: Sequence[GraphTensor]) -> GraphTensor:
        return reduce(operator.add, (self.weighted(n, x) for n, x in enumerate(terms)))

    def rows(self, name: str, result: GraphTensor | None = None) -> GraphTensor:
        """Declares a tensor with its longest leading axis last, which is the one kernels tile."""
        layout, rank = self._declarations.layouts[name], len(self._leading)
        shape, stride = (*layout.shape, 1), (*layout.stride, 1)
        longest = max(range(rank), key=self._leading.__getitem__, default=0)
        order = sorted(range(rank), key=lambda axis: axis == longest)
        dim = (*(shape[axis] for axis in order), int(shape[rank]))
        steps = (*(stride[axis] for axis in order), stride[rank])
        if result is None:
            return self._declarations.input(name, dim, steps)
        return self._declarations.output(name, result, dim, steps)


def _forward_graph(declarations: Declarations, count: int) -> None:
    parts = _Parts(declarations, count)
    parts.rows("out", parts.total(parts.outputs))
    parts.rows("lse", parts.lse)


def _backward_graph(declarations: Declarations, count: int) -> None:
    parts = _Parts(declarations, count)
    d_out, d_lse = parts.rows("d_out"), parts.rows("d_lse")
    d_shares = [
        declarations.graph.reduction(d_out * out, ReductionMode.ADD).set_dim(d_lse.get_dim())
        for out in parts.outputs
    ]
    mean = parts.total(d_shares)
    for n, d_share in enumerate(d_shares):
        parts.rows(f"d_out_{n}", parts.weighted(n, d_out))
        parts.rows(f"d_lse_{n}", parts.weighted(n, d_share - mean + d_lse))


_FORWARD, _BACKWARD = CachedGraph(_forward_graph), CachedGraph(_backward_graph)


def _named(outputs: Sequence[Tensor], lses: Sequence[Tensor], prefix: str = "") -> Tensors:
    kinds = ("out", outputs), ("lse", lses)
    return {f"{prefix}{kind}_{n}": x for kind, parts in kinds for n, x in enumerate(parts)}


def _empty_results(
    outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype, _: str
) -> Results:
    return torch.empty_like(outputs[0], dtype=dtype), torch.empty_like(lses[0])


def _launch_forward(
    outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype, backend: str
) -> Results:
    out, lse = _empty_results(outputs, lses, dtype, backend)
    if out.numel():
        _FORWARD(len(outputs), _named(outputs, lses) | {"out": out, "lse": lse}, (), backend)
    return out, lse


def _empty_gradients(outputs: list[Tensor], lses: list[Tensor], *_: object) -> list[Tensor]:
    return [torch.empty_like(x) for x in (*outputs, *lses)]


def _launch_backward(
    outputs: list[Tensor], lses: list[Tensor], d_out: Tensor, d_lse: Tensor, backend: str
) -> list[Tensor]:
    count, gradients = len(outputs), _empty_gradients(outputs, lses)
    if d_out.numel():
        tensors = _named(outputs, lses) | _named(gradients[:count], gradients[count:], "d_")
        _BACKWARD(count, tensors | {"d_out": d_out, "d_lse": d_lse}, (), backend)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    outputs, lses, _, ctx.backend = inputs
    ctx.save_for_backward(*outputs, *lses)


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    parts = list(ctx.saved_tensors)
    count = len(parts) // 2
    gradients = merge_backward_op(parts[:count], parts[count:], d_out, d_lse, ctx.backend)
    return gradients[:count], gradients[count:], None, None


merge_op = torch.library.custom_op("sdpa_graph::merge", _launch_forward, mutates_args=())
merge_op.register_fake(_empty_results)
merge_op.register_autograd(_gradients, setup_context=_save)
merge_backward_op = torch.library.custom_op(
    "sdpa_graph::merge_backward", _launch_backward, mutates_args=()
)
merge_backward_op.register_fake(_empty_gradients)
