"""`sdpa_graph.merge_attention`: its checks and its custom ops."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.pytorch import incoming, merge_graphs
from sdpa_graph.pytorch.autograd import refuse_transforms
from sdpa_graph.pytorch.cache import CachedGraph
from sdpa_graph.pytorch.call import Results, Tensors
from sdpa_graph.pytorch.checks import FLOATS, check_backend, check_tensor, wrong_shape
from sdpa_graph.pytorch.ops import needs_dispatcher, profiled
from sdpa_graph.pytorch.symbolic import certainly

# Each count of parts is a kernel of its own, so more than these are merged in rounds.
_MOST_PARTS = 8
_FORWARD_OP = "sdpa_graph::merge"

_FORWARD, _BACKWARD = CachedGraph(merge_graphs.forward), CachedGraph(merge_graphs.backward)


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
    if len(outputs) <= _MOST_PARTS:
        return _merge(outputs, lses, dtype, backend)

    # Beside a huge lse, that of a round would not show how many parts it stands for.
    peak = torch.stack(lses).detach().amax(0).nan_to_num(math.nan, math.inf, 0.0)
    lses = [lse - peak for lse in lses]
    while len(outputs) > _MOST_PARTS:
        out, lse = _merge(outputs[:_MOST_PARTS], lses[:_MOST_PARTS], torch.float32, backend)
        outputs, lses = [*outputs[_MOST_PARTS:], out], [*lses[_MOST_PARTS:], lse]
    out, lse = _merge(outputs, lses, dtype, backend)
    return out, lse + peak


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
    _check_shapes(outputs, lses)
    check_backend(backend, first.device)
    refuse_transforms([*outputs, *lses])


def _check_shapes(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    """What a trace cannot decide is found when the op runs."""
    shape = outputs[0].shape
    for n, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        if output.ndim == 0:
            raise wrong_shape(f"outputs[{n}]", output, "must be (..., features)")
        if _certainly_differ(output.shape, shape):
            raise wrong_shape(f"outputs[{n}]", output, f"outputs[0] has {tuple(shape)}")
        if _certainly_differ(lse.shape, shape[:-1]):
            raise wrong_shape(f"lses[{n}]", lse, f"must be {tuple(shape[:-1])}")


def _certainly_differ(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) != len(second) or any(certainly(a != b) for a, b in pairs)


def _merge(outputs: list[Tensor], lses: list[Tensor], dtype: torch.dtype, backend: str) -> Results:
    if certainly(outputs[0].shape[-1] == 0):  # a graph has no empty axis
        out, lse = _merge(
            [torch.nn.functional.pad(x, (0, 1)) for x in outputs], lses, dtype, backend
        )
        return out[..., :0], lse
    parts = [*outputs, *lses]
    if needs_dispatcher(parts) or (torch.is_grad_enabled() and any(x.requires_grad for x in parts)):
        return merge_op(outputs, lses, dtype, backend)  # type: ignore[no-any-return]
    return profiled(_FORWARD_OP, parts, _launch_forward, outputs, lses, dtype, backend)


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
    _check_shapes(outputs, lses)
    out, lse = _empty_results(outputs, lses, dtype, backend)
    if out.numel():
        _FORWARD(len(outputs), _named(outputs, lses) | {"out": out, "lse": lse}, (), backend)
    return out, lse


def _empty_with_residual(outputs: list[Tensor], lses: list[Tensor], *_: object) -> list[Tensor]:
    return [torch.empty_like(x) for x in (outputs[0], lses[0], lses[0])]


def _launch_with_residuals(
    outputs: list[Tensor], lses: list[Tensor], residuals: list[Tensor], backend: str
) -> list[Tensor]:
    results = _empty_with_residual(outputs, lses)
    if results[0].numel():
        tensors = _named(outputs, lses) | {f"residual_{n}": x for n, x in enumerate(residuals)}
        tensors |= zip(("out", "lse", "residual"), results, strict=True)
        _FORWARD(len(outputs), tensors, (), backend)
    return results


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
    backward = partial(merge_backward_op, parts[:count], parts[count:], backend=ctx.backend)
    gradients = list(incoming.run_backward(backward, d_out, d_lse))
    return gradients[:count], gradients[count:], None, None


merge_op = torch.library.custom_op(_FORWARD_OP, _launch_forward, mutates_args=())
merge_op.register_fake(_empty_results)
merge_op.register_autograd(_gradients, setup_context=_save)
merge_backward_op = torch.library.custom_op(
    "sdpa_graph::merge_backward", _launch_backward, mutates_args=()
)
merge_backward_op.register_fake(_empty_gradients)
merge_with_residuals_op = torch.library.custom_op(
    "sdpa_graph::merge_with_residuals", _launch_with_residuals, mutates_args=()
)
merge_with_residuals_op.register_fake(_empty_with_residual)
