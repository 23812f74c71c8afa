"""Brings Q, K and V to (batch, heads, rows, features), and the results back."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from sdpa_graph.nodes.targets import MAX_FEATURES
from sdpa_graph.pytorch.calls.checks import wrong_shape
from sdpa_graph.pytorch.symbolic import certainly, possibly, presently

Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Scores = tuple[int, int, int, int]  # batch, heads, queries and keys

_NAMES = ("query", "key", "value")


class Form(NamedTuple):
    """How the caller's tensors differ from the four axes."""

    leading: tuple[int, ...] | None = None  # the axes before the rows, unless batch and heads
    tokens_first: bool = False
    has_features: bool = True

    def restore(self, o: torch.Tensor, lse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.restore_output(o), self._restore_rows(lse)

    def restore_output(self, o: torch.Tensor) -> torch.Tensor:
        return self._restore_rows(o if self.has_features else o[..., :0])

    def _restore_rows(self, x: torch.Tensor) -> torch.Tensor:
        if self.tokens_first:
            return x.squeeze(0).transpose(0, 1)
        return x if self.leading is None else x.view(*self.leading, *x.shape[2:])


FOUR_AXES = Form()


def dense_operands(operands: Operands, enable_gqa: bool) -> tuple[Operands, Form]:
    """Axes before the rows broadcast, as they do in a matmul."""
    query, key, value = operands
    q, k, v = query.shape, key.shape, value.shape
    if len(q) == len(k) == len(v) == 4 and not _needs_broadcast(q, k, v):
        _check_sizes(operands, q, k, v, enable_gqa)
        return operands, FOUR_AXES

    rank = max(len(q), len(k), len(v))
    for name, tensor in zip(_NAMES, operands, strict=True):
        if tensor.ndim < 2:
            raise wrong_shape(name, tensor, "must be (..., rows, features)")
    q, k, v = (torch.Size((1,) * (max(rank, 3) - len(x)) + tuple(x)) for x in (q, k, v))
    batch = [_common(sizes) for sizes in zip(q[:-3], k[:-3], v[:-3], strict=True)]
    for name, tensor, shape in zip(_NAMES, operands, (q, k, v), strict=True):
        if not _may_broadcast(shape[:-3], batch):
            raise wrong_shape(name, tensor, f"its batch axes must broadcast to {tuple(batch)}")
    heads = q[-3] if possibly(enable_gqa) else _common((q[-3], k[-3], v[-3]))
    q = torch.Size((heads, *q[-2:]))
    _check_sizes(operands, q, k, v, enable_gqa)
    query, key, value = (
        _flattened(x, batch, shape[-3:]) for x, shape in zip(operands, (q, k, v), strict=True)
    )
    return (query, key, value), Form(None if rank == 4 else (*batch, heads) if rank > 2 else ())


def listed_operands(
    operands: Operands, enable_gqa: bool, is_packed: bool, is_paged: bool
) -> tuple[Operands, Form]:
    """Those whose sequences are packed along the tokens, or lie in pages."""
    query, key, value = operands
    if is_packed:
        query = _packed("query", query, query.ndim)
    elif query.ndim != 4:
        raise wrong_shape("query", query, "with page_table must be (batch, heads, rows, features)")
    if not is_paged:
        key, value = _packed("key", key, operands[0].ndim), _packed("value", value, key.ndim)
    else:
        _check_pages(key, value)
    _check_sizes(operands, query.shape, key.shape, value.shape, enable_gqa)
    return (query, key, value), Form(tokens_first=operands[0].ndim == 3)


def with_features(operands: Operands, form: Form) -> tuple[Operands, Form]:
    """A graph has no empty axis, and a feature of zeros changes nothing."""
    query, key, value = operands
    if certainly(query.shape[3] == 0):
        query, key = F.pad(query, (0, 1)), F.pad(key, (0, 1))
    if certainly(value.shape[3] == 0):
        value, form = F.pad(value, (0, 1)), Form(form.leading, form.tokens_first, False)
    return (query, key, value), form


def fitted_per_score(name: str, mask: torch.Tensor, scores: Scores, form: Form) -> torch.Tensor:
    """With four axes."""
    whole = scores if form.leading is None else (*form.leading, *scores[2:])
    if not _may_broadcast(mask.shape, whole):
        raise wrong_shape(name, mask, f"must broadcast to the scores' {whole}")
    if mask.ndim == len(whole) == 4:
        return mask
    shape = (1,) * (3 - mask.ndim) + tuple(mask.shape)
    if certainly(math.prod(shape[:-3]) == 1):
        return mask.reshape(1, *shape[-3:])
    return _flattened(mask, list(whole[:-3]), shape[-3:])


def fitted_per_head(name: str, tensor: torch.Tensor, scores: Scores, _form: Form) -> torch.Tensor:
    (batch, heads, _, _), shape = scores, tensor.shape
    if not (shape and possibly(shape[-1] == heads) and _may_broadcast(shape[:-1], (batch,))):
        expected = f"must be ({heads},) or ({batch}, {heads}): one for each head"
        raise wrong_shape(name, tensor, expected)
    return tensor


def check_four_axes(operands: Operands, is_packed: bool, is_paged: bool) -> None:
    """What the functions above could not tell of operands whose sizes were symbols."""
    query, key, value = operands
    q, k, v = query.shape, key.shape, value.shape
    if is_packed:
        _packed("query", query, 4)
    if is_paged:
        _check_pages(key, value)
    for name, tensor, shape in zip(_NAMES, operands, (q, k, v), strict=True):
        if not is_paged and certainly(shape[0] != q[0]):
            expected = f"must have the batch size of query, {q[0]}: dynamic sizes do not broadcast"
            raise wrong_shape(name, tensor, expected)
        if certainly(shape[3] == 0):
            raise wrong_shape(name, tensor, "a number of features that is dynamic may not be 0")
    _check_sizes(operands, q, k, v, enable_gqa=True)


def _needs_broadcast(q: torch.Size, k: torch.Size, v: torch.Size) -> bool:
    """As in torch's own ops, a size that is a symbol does not broadcast."""
    if certainly(q[1] == 1) and (possibly(k[1] != 1) or possibly(v[1] != 1)):
        return True
    return _differ(q[0], k[0]) or _differ(q[0], v[0])


def _differ(size: int, other: int) -> bool:
    if certainly(size == other):
        return False
    return certainly(size != other) or certainly(size == 1) or certainly(other == 1)


def _may_broadcast(shape: Sequence[int], to: Sequence[int]) -> bool:
    for size, whole in zip(shape[::-1], to[::-1], strict=False):
        if certainly(size != whole) and certainly(size != 1):
            return False
    return len(shape) <= len(to)


def _common(sizes: tuple[int, ...]) -> int:
    for size in sizes:
        if possibly(size != 1):
            return size
    return 1


def _flattened(tensor: torch.Tensor, batch: list[int], inner: tuple[int, ...]) -> torch.Tensor:
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _packed(name: str, tensor: torch.Tensor, rank: int) -> torch.Tensor:
    if tensor.ndim == rank == 3:
        return tensor.transpose(0, 1).unsqueeze(0)
    if tensor.ndim == rank == 4 and possibly(tensor.shape[0] == 1):
        return tensor
    forms = "(tokens, heads, features), or all (1, heads, tokens, features)"
    raise wrong_shape(name, tensor, f"with cu_seqlens the operands must all be {forms}")


def _check_pages(key: torch.Tensor, value: torch.Tensor) -> None:
    if key.ndim != 4 or certainly(key.shape[0] == 0) or certainly(key.shape[2] == 0):
        raise wrong_shape("key", key, "with page_table must be (pages, heads, page size, features)")
    if value.ndim != 4 or certainly(value.shape[0] != key.shape[0]):
        raise wrong_shape("value", value, f"must have the pages of key {tuple(key.shape)}")


def _check_sizes(
    given: Operands, q: torch.Size, k: torch.Size, v: torch.Size, enable_gqa: bool
) -> None:
    """Each shape ends in (heads, rows, features). `given` is for the messages."""
    query, key, value = given
    if certainly(k[-1] != q[-1]):
        raise wrong_shape("key", key, f"must have the {q[-1]} features of query")
    if certainly(v[-2] != k[-2]):
        raise wrong_shape("value", value, f"must have the {k[-2]} rows of key")
    if certainly(q[-1] > MAX_FEATURES) or certainly(v[-1] > MAX_FEATURES):
        name, tensor = ("query", query) if certainly(q[-1] > MAX_FEATURES) else ("value", value)
        raise wrong_shape(name, tensor, f"a head may have at most {MAX_FEATURES} features")
    heads = q[-3]
    if certainly(k[-3] == heads) and certainly(v[-3] == heads):
        return
    for name, tensor, shared in (("key", key, k[-3]), ("value", value, v[-3])):
        if certainly(shared == 0) or certainly(heads % shared != 0):
            raise wrong_shape(name, tensor, f"its {shared} heads must divide the {heads} of query")
        if not possibly(enable_gqa) and possibly(shared != 1) and presently(shared != heads):
            raise wrong_shape(name, tensor, f"query has {heads} heads: pass enable_gqa=True")
