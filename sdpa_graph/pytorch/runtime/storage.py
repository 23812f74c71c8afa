"""Tensors that have no memory for a kernel to read.

Torch's lazy zeros and its functional and batched wrappers are of the plain type, and so is a tensor
whose storage has been freed. Each gives an address that is only its offset from null, or none.
"""

from collections.abc import Mapping

import torch

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
# No offset is this large, so an address above it needs no closer look.
FAR_FROM_NULL = 2**40


def has_memory(tensor: torch.Tensor) -> bool:
    """An empty tensor has all that it needs."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return False
    if address > FAR_FROM_NULL or tensor.numel() == 0:
        return True
    return address != tensor.storage_offset() * tensor.element_size()


def is_freed(tensor: torch.Tensor) -> bool:
    """Unlike the others, it has no values that the dispatcher could bring out."""
    try:
        return (
            not tensor.is_meta and tensor.numel() > 0 and tensor.untyped_storage().data_ptr() == 0
        )
    except RuntimeError:
        return False


def in_memory(x: torch.Tensor) -> torch.Tensor:
    """A ring's call skips the dispatcher, which would bring out lazy negatives and zeros."""
    return x.resolve_neg() if has_memory(x) or is_freed(x) or x.is_meta else x.clone()


def check_memory(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if not has_memory(tensor):
            raise no_memory(name, tensor)


def refuse_freed(arguments: Mapping[str, object]) -> None:
    """For code that reads tensors before any launch could refuse them."""
    for name, x in arguments.items():
        if isinstance(x, torch.Tensor) and type(x) in PLAIN_TENSORS and is_freed(x):
            raise no_memory(name, x)


def no_memory(name: str, tensor: torch.Tensor) -> ValueError:
    cause = (
        "its storage has been freed, as by resize_(0) or by resharding"
        if is_freed(tensor)
        else "it is lazy or a wrapper: pass its clone()"
    )
    return ValueError(f"{name} has shape {tuple(tensor.shape)}, but no memory: {cause}")
