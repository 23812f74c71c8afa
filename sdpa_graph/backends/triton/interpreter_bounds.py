"""Makes the interpreter fail any load, store or atomic outside the buffers of its launch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder


class Extent(NamedTuple):
    name: str
    start: int
    end: int


class OutOfBoundsError(RuntimeError):
    """A kernel is at fault, whatever its inputs were."""


def _check(what: str, extents: Sequence[Extent], pointers: Any, mask: Any) -> None:
    """One access stays within one buffer."""
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not addresses.size:
        return
    width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    start, end = int(addresses.min()), int(addresses.max()) + width
    if not any(each.start <= start and end <= each.end for each in extents):
        name, base, limit = min(extents, key=lambda x: max(x.start - start, end - x.end))
        raise OutOfBoundsError(
            f"{what} bytes {start - base} to {end - base} of {name!r}, which has {limit - base}"
        )


def _guarded(
    method: str, what: str, extents: Sequence[Extent], pointers_at: int, mask_at: int
) -> Any:
    shipped: Callable[..., Any] = getattr(InterpreterBuilder, method)

    def access(builder: Any, *args: Any, **keywords: Any) -> Any:
        _check(what, extents, args[pointers_at], args[mask_at])
        return shipped(builder, *args, **keywords)

    return patch.object(InterpreterBuilder, method, access)


@contextmanager
def confined(stage: str, read: Sequence[Extent], written: Sequence[Extent]) -> Iterator[None]:
    """An access that has no mask comes to these methods too, with one that is all true."""
    with ExitStack() as stack:
        stack.enter_context(_guarded("create_masked_load", f"{stage} reads", read, 0, 1))
        stack.enter_context(_guarded("create_masked_store", f"{stage} writes", written, 0, 2))
        stack.enter_context(_guarded("create_atomic_rmw", f"{stage} updates", written, 1, 3))
        yield
