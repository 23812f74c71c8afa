"""`sdpa_graph.ContextParallel`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.pytorch import autograd
from sdpa_graph.pytorch.arguments import Mod, Window, prepare
from sdpa_graph.pytorch.call import Call, Results, Tensors
from sdpa_graph.pytorch.checks import check_flag
from sdpa_graph.pytorch.distributed import layout, steps
from sdpa_graph.pytorch.distributed.agreement import check_agreement
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.distributed.ring_call import ring_call
from sdpa_graph.pytorch.shapes import Form

_PREPARE = inspect.signature(prepare)


class ContextParallel:
    """Attention over a sequence whose tokens are spread over the ranks of a group.

    Args:
        group: A process group, or a device mesh of one dimension. The default is every process.
    """

    def __init__(self, group: dist.ProcessGroup | DeviceMesh | None = None) -> None:
        self._ring = Ring(_process_group(group))
        self._has_compared = False

    def __deepcopy__(self, memo: object) -> "ContextParallel":
        """A group cannot be copied, so the copies of a model share it."""
        return self

    @property
    def group(self) -> dist.ProcessGroup:
        return self._ring.group

    def shard(self, tensor: Tensor, dim: int, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """This rank's tokens of a whole tensor, whose sequence lies along `dim`.

        With n ranks, the length must be a multiple of 2n. Packed sequences, which `cu_seqlens`
        describes, are each padded to one with zeros.
        """
        dim = _checked_dim(tensor, dim)
        return layout.shard(tensor, dim, cu_seqlens, self._ring.rank, self._ring.size)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unshard(self, tensor: Tensor, dim: int, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """The whole tensor, on every rank, from each rank's shard.

        Backward takes every rank to have computed the same loss from it, and counts that once.
        """
        self._compare({"tensor": tensor, "dim": dim, "cu_seqlens": cu_seqlens}, tensor)
        return layout.unshard(tensor, _checked_dim(tensor, dim), cu_seqlens, self._ring)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        *,
        window: Window | None = None,
        alignment: Literal["top_left", "bottom_right"] | None = None,
        softcap: float | None = None,
        alibi: bool | Tensor = False,
        sinks: Tensor | None = None,
        seqlens_q: Tensor | None = None,
        seqlens_kv: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        max_seqlen: int | None = None,
        max_seqlen_kv: int | None = None,
        page_table: Tensor | None = None,
        score_mod: Mod | None = None,
        mask_mod: Mod | None = None,
        deterministic: bool = False,
        return_lse: bool = False,
        backend: str = "auto",
    ) -> Any:
        """This rank's shard of `sdpa_graph.attention`, from its shards of the three operands.

        Every other argument describes the whole sequence, and is the same on all ranks. The
        gradient of such a tensor is this rank's term of a sum over the ranks. `page_table` is
        refused.
        """
        check_flag("return_lse", return_lse)
        # fmt: off
        call, form = self._prepare(
            query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, window,
            alignment, softcap, alibi, sinks, seqlens_q, seqlens_kv, cu_seqlens, cu_seqlens_kv,
            max_seqlen, max_seqlen_kv, page_table, score_mod, mask_mod, deterministic, backend,
        )
        # fmt: on
        autograd.refuse_transforms(call.tensors.values())
        found = _RingAttention.apply(self, call, *call.tensors.values())  # type: ignore[no-untyped-call]
        results = form.restore(*found)
        return results if return_lse else results[0]

    def _prepare(self, *args: Any, **kwargs: Any) -> tuple[Call, Form]:
        """Like `arguments.prepare`, but only `_forward` and `_backward` can run the call.

        "q", "k" and "v" are this rank's shards. The caller may replace them with FP8 tensors and
        add scales, which must be the same on all ranks. `ring_call` describes the other tensors.
        """
        arguments = _PREPARE.bind(*args, **kwargs)
        arguments.apply_defaults()
        self._compare(arguments.arguments, arguments.arguments["query"])
        return ring_call(arguments.arguments, self._ring.size)

    def _forward(self, call: Call) -> Tensors:
        """Like `ops.forward`, on every rank together."""
        return steps.forward(call, self._ring)

    def _backward(self, call: Call, wanted: Sequence[str]) -> Tensors:
        """Like `ops.backward`, on every rank together. An amax is the largest of this rank's.

        "d_q", "d_k" and "d_v" are complete, in the options' dtype. Other gradients are this
        rank's terms.
        """
        return steps.backward(call, wanted, self._ring)

    def _compare(self, arguments: Mapping[str, object], operand: object) -> None:
        """Comparing through a GPU waits for it, so then only the first call is compared."""
        if self._ring.size == 1 or (self._has_compared and not self._ring.reaches_host):
            return
        device = operand.device if isinstance(operand, Tensor) else torch.device("cpu")
        is_cast = torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if is_cast else None
        check_agreement(self._ring, {**arguments, "autocast": autocast}, device)
        self._has_compared = True


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: ContextParallel, call: Call, *_tensors: Tensor) -> Results:
        found = owner._forward(call)
        autograd.save(ctx, call, {"o": found["o"], "lse": found["lse"]})
        ctx.run = owner._backward
        return found["o"], found["lse"]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[2:]
        return None, None, *autograd.gradients(ctx, ctx.run, needs, *incoming)


def _process_group(group: object) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("context parallel needs torch.distributed.init_process_group first")
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f'group is a mesh of {group.ndim} dimensions: choose one, as in mesh["context"]'
            )
        return group.get_group()
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group does not include this process, rank {dist.get_rank()}")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise wrong_type("group", "a process group, a device mesh or None", group)
    return group


def _checked_dim(tensor: Tensor, dim: int) -> int:
    if not isinstance(tensor, Tensor):
        raise wrong_type("tensor", "a torch tensor", tensor)
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise wrong_type("dim", "an int", dim)
    if not -tensor.ndim <= dim < tensor.ndim:
        raise IndexError(f"dim is {dim}, but tensor has {tensor.ndim} axes")
    return dim % tensor.ndim
