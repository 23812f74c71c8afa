"""A log-sum-exp that the caller is given takes along what it lost in being rounded to fp32.

Beside a row max of `finfo.min`, that residual is all that tells `merge_attention` how many keys a
part has. It lies in the second half of the log-sum-exp's own storage, so it follows every view,
crosses compiled code unseen, and lives exactly as long.
"""

import math

import torch
from torch import Tensor

from sdpa_graph.backends.torch_interop import Allocator
from sdpa_graph.nodes.tensor import VECTOR_BYTES, Shape

_VECTOR = VECTOR_BYTES // torch.float32.itemsize
_DISTANCE = "sdpa_graph_residual_distance"  # an attribute of the storage, in elements


def empty_lse(shape: Shape, stride: Shape, allocate: Allocator) -> Tensor:
    """With room for its residual. The strides leave no gaps."""
    distance = -(-math.prod(shape) // _VECTOR) * _VECTOR
    lse = allocate((2 * distance,), (1,), torch.float32)
    setattr(lse.untyped_storage(), _DISTANCE, distance)
    return lse.as_strided_(shape, stride)


def residual_of(lse: Tensor) -> Tensor:
    """Of an `empty_lse`, or of a view of one."""
    offset = lse.storage_offset() + getattr(lse.untyped_storage(), _DISTANCE)
    # Detached, or autograd would make a cycle in saving a view of its own result.
    return lse.as_strided(lse.shape, lse.stride(), offset).detach()


def has_residual(lse: Tensor) -> bool:
    """Not once its storage has been resized."""
    storage = lse.untyped_storage()
    return storage.nbytes() == 2 * getattr(storage, _DISTANCE, -1) * lse.itemsize
