"""`sdpa_graph.ContextParallel`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.call import Call, captured_names
from sdpa_graph.pytorch.calls.shapes import Form
from sdpa_graph.pytorch.distributed import sharding
from sdpa_graph.pytorch.distributed.agreement import Agreement, agreeing, checksum
from sdpa_graph.pytorch.distributed.positions import ORIGINS
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.distributed.ring_attention import RingAttention
from sdpa_graph.pytorch.distributed.ring_call import ring_call
from sdpa_graph.pytorch.ops import autograd
from sdpa_graph.pytorch.runtime.storage import refuse_freed
from sdpa_graph.pytorch.signatures import Arguments, bind

_SHARDS = ("query", "key", "value")


class ContextParallel:
    """Attention over a sequence whose tokens are spread over the ranks of a group.

    Args:
        group: A process group, or a device mesh of one dimension. The default is every process.
    """

    def __init__(self, group: dist.ProcessGroup | DeviceMesh | None = None) -> None:
        self._ring = Ring(_process_group(group))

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
        return sharding.shard(tensor, dim, cu_seqlens, self._ring.rank, self._ring.size)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unshard(self, tensor: Tensor, dim: int, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """The whole tensor, on every rank, from each rank's shard.

        Backward takes every rank to have computed the same loss from it, and counts that once.
        """
        with agreeing(self._ring, "unshard", tensor) as agreement:
            agreement.describe({"tensor": tensor, "dim": dim, "cu_seqlens": cu_seqlens})
            dim = _checked_dim(tensor, dim)
            refuse_freed({"tensor": tensor, "cu_seqlens": cu_seqlens})
            offsets = None if cu_seqlens is None else sharding.on_host(cu_seqlens)
            agreement.read({} if offsets is None else {"cu_seqlens": offsets})
        return sharding.unshard(tensor, dim, offsets, self._ring)

    @signatures.implements(signatures.context_parallel_attention)
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attention(self, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(partial(signatures.context_parallel_attention, self), args, kwargs)
        call, form, ranks = prepare_in_ring(self, arguments, "attention")
        forward, tensors = partial(ranks.forward, call), call.tensors.values()
        results = form.restore(*autograd.apply(forward, ranks.agreed_backward, call, *tensors))
        return results if arguments["return_lse"] else results[0]


def prepare_in_ring(
    parallel: ContextParallel,
    arguments: Arguments,
    method: str,
    check: Callable[[Call, Agreement], None] | None = None,
) -> tuple[Call, Form, RingAttention]:
    """Like `prepare`, on every rank together. Only the `RingAttention` can run the call.

    "q", "k" and "v" are this rank's shards. The caller may replace them with 8-bit tensors and
    add scales. Those that are not OF_QUERIES or OF_KEYS must be the same on all ranks. `ring_call`
    describes the other tensors. What `check` raises, or tells the agreement, is compared too.
    """
    ring = parallel._ring  # noqa: SLF001 (it is no part of the public class)
    with agreeing(ring, method, arguments["query"]) as agreement:
        agreement.describe({**arguments, "autocast": _autocast(arguments)})
        refuse_freed(arguments)
        call, form, validities = ring_call(arguments, ring.rank, ring.size)
        autograd.refuse_transforms(call.tensors.values())
        _tell_of_contents(agreement, arguments, call)
        if check is not None:
            check(call, agreement)
    return call, form, RingAttention(ring, agreement.number, validities + agreement.validities)


def _autocast(arguments: Mapping[str, Any]) -> torch.dtype | None:
    kind = "cuda" if getattr(arguments["query"], "is_cuda", False) else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _tell_of_contents(agreement: Agreement, arguments: Mapping[str, Any], call: Call) -> None:
    """Of the mods, and of every tensor of which all the ranks read the same elements."""
    tensors, options, integers = call
    agreement.describe(
        {
            "the program of score_mod and mask_mod": checksum(options.mods.encode()),
            "the list of integers in score_mod and mask_mod": integers[2:],
        }
    )
    shared = {n: x for n, x in arguments.items() if isinstance(x, Tensor) and n not in _SHARDS}
    if "mask" in tensors and tensors["mask"].shape[2] != 1:
        del shared["attn_mask"]  # a rank reads only the rows of its own queries
    captured = captured_names(tensors)[len(ORIGINS) :]
    shared |= {f"tensor {n} of score_mod and mask_mod": tensors[x] for n, x in enumerate(captured)}
    refuse_freed(shared)
    agreement.read(shared)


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
