"""`sdpa_graph.merge_attention`: its checks and its custom ops."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.backends.torch_interop import allocator_beside
from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.pytorch.calls.call import Results, Tensors
from sdpa_graph.pytorch.calls.checks import FLOATS, check_backend, check_tensor, wrong_shape
from sdpa_graph.pytorch.merge import graphs
from sdpa_graph.pytorch.ops import incoming_gradients
from sdpa_graph.pytorch.ops.autograd import needs_grad, refuse_transforms
from sdpa_graph.pytorch.ops.interception import define_op, needs_dispatcher, profiled
from sdpa_graph.pytorch.ops.residuals import empty_lse, has_residual, residual_of
from sdpa_graph.pytorch.runtime.cache import CachedGraph
from sdpa_graph.pytorch.symbolic import certainly

# Each count of parts is a kernel of its own, so more than these are merged in rounds.
_MOST_PARTS = 8
_FORWARD_OP = "sdpa_graph::merge"

_FORWARD = CachedGraph("merge", graphs.forward)
_BACKWARD = CachedGraph("merge_backward", graphs.backward)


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
    outputs, lses, parts = list(outputs), list(lses), [*outputs, *lses]
    refuse_transforms(parts)
    is_traced = needs_dispatcher(parts)
    _check_shapes(outputs, lses, _certainly_differ if is_traced else operator.ne)
    dtype = outputs[0].dtype
    for output in outputs:
        dtype = dtype if output.dtype == dtype else torch.float32

    if certainly(outputs[0].shape[-1] == 0):  # a graph has no empty axis
        padded = [torch.nn.functional.pad(x, (0, 1)) for x in outputs]
        out, lse = merge_attention(padded, lses, backend=backend)
        return out[..., :0], lse
    merge = _through_op if is_traced or needs_grad(parts) else _directly
    while len(outputs) > _MOST_PARTS:
        out, lse = merge(outputs[:_MOST_PARTS], lses[:_MOST_PARTS], torch.float32, backend)
        outputs, lses = [*outputs[_MOST_PARTS:], out], [*lses[_MOST_PARTS:], lse]
    return merge(outputs, lses, dtype, backend)


def merge_with_residuals(parts: Sequence[Sequence[Tensor]], backend: str) -> list[Tensor]:
    """Each part, like the result, is an O, its lse and that one's residual. It has no gradient."""
    outputs, lses, residuals = map(list, zip(*parts, strict=True))
    run = merge_with_residuals_op if needs_dispatcher(outputs) else _launch_with_residuals
    return run(outputs, lses, residuals, backend)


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
    check_backend(backend, first.device)


def _check_shapes(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], differ: Callable[..., bool]
) -> None:
    """What a trace cannot decide is found when the op runs."""
    shape = outputs[0].shape
    for n, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        if output.ndim == 0:
            raise wrong_shape(f"outputs[{n}]", output, "must be (..., features)")
        if differ(output.shape, shape):
            raise wrong_shape(f"outputs[{n}]", output, f"outputs[0] has {tuple(shape)}")
        if differ(lse.shape, shape[:-1]):
            raise wrong_shape(f"lses[{n}]", lse, f"must be {tuple(shape[:-1])}")


def _certainly_differ(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(certainly(a != b) for a, b in pairs)


def _through_op(*arguments: Any) -> Results:
    out, lse, *_shares = merge_op(*arguments)
    return out, lse


def _directly(outputs: list[Tensor], lses: list[Tensor], *settings: Any) -> Results:
    return profiled(_FORWARD_OP, [*outputs, *lses], _launch, outputs, lses, [], *settings)


def _named(**kinds: Sequence[Tensor]) -> Tensors:
    return {f"{kind}_{n}": x for kind, parts in kinds.items() for n, x in enumerate(parts)}


def _launch(
    outputs: list[Tensor],
    lses: list[Tensor],
    shares: list[Tensor],
    dtype: torch.dtype,
    backend: str,
) -> Results:
    """It also fills in `shares`, if there are any: each part's fraction of the total weight."""
    out, like = torch.empty_like(outputs[0], dtype=dtype), torch.empty_like(lses[0], device="meta")
    lse = empty_lse(like.shape, like.stride(), allocator_beside(out))
    if out.numel():
        # An lse is too large to be its own residual, so the graph takes it for none.
        residuals = [residual_of(x) if has_residual(x) else x for x in lses]
        parts = _named(out=outputs, lse=lses, residual=residuals, share=shares)
        results = {"out": out, "lse": lse, "residual": residual_of(lse)}
        _FORWARD(len(outputs), parts | results, (), backend)
    return out, lse


def _empty_with_shares(
    outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype, _: str
) -> list[Tensor]:
    return [torch.empty_like(outputs[0], dtype=dtype), *map(torch.empty_like, (lses[0], *lses))]


def _launch_with_shares(
    outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype, backend: str
) -> list[Tensor]:
    """Backward takes the shares, since an lse that is saved may be moved without its residual."""
    _check_shapes(outputs, lses, operator.ne)
    shares = [torch.empty_like(lse) for lse in lses]
    return [*_launch(outputs, lses, shares, dtype, backend), *shares]


def _empty_with_residual(outputs: list[Tensor], lses: list[Tensor], *_: object) -> list[Tensor]:
    return [torch.empty_like(x) for x in (outputs[0], lses[0], lses[0])]


def _launch_with_residuals(
    outputs: list[Tensor], lses: list[Tensor], residuals: list[Tensor], backend: str
) -> list[Tensor]:
    results = _empty_with_residual(outputs, lses)
    if results[0].numel():
        tensors = _named(out=outputs, lse=lses, residual=residuals)
        tensors |= zip(("out", "lse", "residual"), results, strict=True)
        _FORWARD(len(outputs), tensors, (), backend)
    return results


def _empty_gradients(outputs: list[Tensor], shares: list[Tensor], *_: object) -> list[Tensor]:
    return [torch.empty_like(x) for x in (*outputs, *shares)]


def _launch_backward(
    outputs: list[Tensor], shares: list[Tensor], d_out: Tensor, d_lse: Tensor, backend: str
) -> list[Tensor]:
    count, gradients = len(outputs), _empty_gradients(outputs, shares)
    if d_out.numel():
        parts = _named(out=outputs, share=shares, d_out=gradients[:count], d_lse=gradients[count:])
        _BACKWARD(count, parts | {"d_out": d_out, "d_lse": d_lse}, (), backend)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    (outputs, _, _, ctx.backend), shares = inputs, output[2:]
    ctx.mark_non_differentiable(*shares)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*outputs, *shares)


def _gradients(ctx: Any, d_results: list[Tensor | None]) -> tuple[Any, ...]:
    parts = list(ctx.saved_tensors)
    count = len(parts) // 2
    outputs, shares = parts[:count], parts[count:]
    d_out, d_lse = (
        torch.zeros_like(like) if given is None else given
        for given, like in zip(d_results, (outputs[0], shares[0]), strict=False)
    )
    backward = partial(merge_backward_op, outputs, shares, backend=ctx.backend)
    gradients = list(incoming_gradients.run_backward(backward, d_out, d_lse))
    return gradients[:count], gradients[count:], None, None


merge_op = define_op(_FORWARD_OP, _launch_with_shares, _empty_with_shares)
merge_op.register_autograd(_gradients, setup_context=_save)
merge_backward_op = define_op("sdpa_graph::merge_backward", _launch_backward, _empty_gradients)
merge_with_residuals_op = define_op(
    "sdpa_graph::merge_with_residuals", _launch_with_residuals, _empty_with_residual
)
