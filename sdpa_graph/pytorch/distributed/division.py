"""How DTensors divide the batch and the heads over a mesh, and one rank's part of any tensor."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

BATCH, HEADS = "batch", "heads"

# Where a tensor has the batch and the heads, counted from its end.
Axes = dict[str, int]
Span = tuple[int, int]


def sharded_roles(name: str, tensor: DTensor, axes: Axes) -> list[str | None]:
    """What each dimension of the mesh divides in this tensor, if anything."""
    roles: list[str | None] = []
    by_dim = {tensor.ndim + axis: role for role, axis in axes.items() if tensor.ndim + axis >= 0}
    for placement in tensor.placements:
        if isinstance(placement, Replicate):
            roles.append(None)
        elif type(placement) is Shard and placement.dim in by_dim:
            roles.append(by_dim[placement.dim])
        else:
            allowed = ["Replicate()", *(f"Shard({dim}), by {x}" for dim, x in by_dim.items())]
            raise ValueError(
                f"{name} has the placement {placement!r}, but must have {' or '.join(allowed)}: "
                "redistribute it, or use ContextParallel to divide the sequence"
            )
    return roles


class Division(NamedTuple):
    mesh: DeviceMesh
    roles: list[str | None]  # for each dimension of the mesh
    sizes: dict[str, int]  # of the whole batch and the query heads

    @property
    def number(self) -> int:
        """Of this rank's shard. Replicas have the same."""
        number = 0
        for dim, role in enumerate(self.roles):
            if role is not None:
                number = number * self.mesh.size(dim) + self._coordinate(dim)
        return number

    def span(self, role: str) -> Span:
        """The sequences or the query heads that this rank computes."""
        span = 0, self.sizes[role]
        for dim in self._dims(role):
            span = _piece(span, self._coordinate(dim), self.mesh.size(dim))
        return span

    def local(self, name: str, tensor: Tensor, axes: Axes) -> Tensor:
        """What this rank's work reads of a DTensor, or of a plain tensor that is whole."""
        shape = tensor.shape
        own: list[str | None] = []
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != self.mesh:
                raise ValueError(f"{name} is on {tensor.device_mesh}, but must be on {self.mesh}")
            own = sharded_roles(name, tensor, axes)
            # Where the work is divided and the tensor is not, each rank has a term of its gradient.
            gradient = [
                Partial() if role is not None and placement.is_replicate() else placement
                for role, placement in zip(self.roles, tensor.placements, strict=True)
            ]
            tensor = tensor.to_local(grad_placements=gradient)
        for role, axis in axes.items():
            if role in own:
                self._check_lines_up(name, role, shape[axis], own)
            elif role in self.roles and len(shape) + axis >= 0 and shape[axis] != 1:
                tensor = self._needed(tensor, axis, role)
        return tensor

    def whole(self, local: Tensor, axes: Axes, order: list[int]) -> DTensor:
        """A result, with its axes in that order in memory on every rank."""
        shape = list(local.shape)
        for role, axis in axes.items():
            if role in self.roles:
                shape[axis] = self.sizes[role]
        stride, reach = [0] * len(shape), 1
        for axis in reversed(order):
            stride[axis], reach = reach, reach * shape[axis]
        back = [order.index(axis) for axis in range(len(order))]
        placements: list[Placement] = [
            Replicate() if role is None else Shard(local.ndim + axes[role]) for role in self.roles
        ]
        local = local.permute(order).contiguous().permute(back)
        return DTensor.from_local(
            local, self.mesh, placements, shape=torch.Size(shape), stride=tuple(stride)
        )

    def _needed(self, tensor: Tensor, axis: int, role: str) -> Tensor:
        """Of an axis that is whole. One of its entries may serve a group of query heads."""
        start, stop = self.span(role)
        if start == stop:
            return tensor.narrow(axis, 0, 0)
        group = self.sizes[role] // tensor.shape[axis]
        if (span := _shared_span((start, stop), group)) is not None:
            return tensor.narrow(axis, span[0], span[1] - span[0])
        return tensor.index_select(axis, torch.arange(start, stop, device=tensor.device) // group)

    def _check_lines_up(self, name: str, role: str, size: int, own: list[str | None]) -> None:
        """Looks at every rank's shard, so that all of them raise or none does."""
        whole = self.sizes[role]
        if [dim for dim, x in enumerate(own) if x == role] != self._dims(role):
            raise ValueError(
                f"{name} is sharded by {role} over other dimensions of the mesh than the operands "
                f"are, which is {self._dims(role)}: redistribute it"
            )
        if size != whole and self._spans(size, role) != [
            (size, size) if start == stop else _shared_span((start, stop), whole // size)
            for start, stop in self._spans(whole, role)
        ]:
            raise ValueError(
                f"the shards of the {size} {role} of {name} are not those that the shards of the "
                f"{whole} of query need: replicate {name}"
            )

    def _spans(self, size: int, role: str) -> list[Span]:
        spans = [(0, size)]
        for dim in self._dims(role):
            count = self.mesh.size(dim)
            spans = [_piece(span, n, count) for span in spans for n in range(count)]
        return [(size, size) if start == stop else (start, stop) for start, stop in spans]

    def _dims(self, role: str) -> list[int]:
        return [dim for dim, x in enumerate(self.roles) if x == role]

    def _coordinate(self, dim: int) -> int:
        coordinates = self.mesh.get_coordinate()
        if coordinates is None:
            raise ValueError(f"this process is not in {self.mesh}, where the operands are")
        return coordinates[dim]


def _piece(span: Span, number: int, count: int) -> Span:
    """As `torch.chunk` cuts, so the last pieces may be short or empty."""
    start, stop = span
    size = (stop - start + count - 1) // count
    return min(start + number * size, stop), min(start + (number + 1) * size, stop)


def _shared_span(heads: Span, group: int) -> Span | None:
    """The key heads of these query heads, if each of them serves equally many."""
    start, stop = heads
    first, last = start // group, (stop - 1) // group
    return (first, last + 1) if first == last or start % group == stop % group == 0 else None
