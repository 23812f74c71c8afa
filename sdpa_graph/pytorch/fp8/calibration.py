"""Tells the host, without waiting for the device, which rows of a state have a history.

The kernels choose between a history's scale and a measured one. The host only leaves out the
measuring once it would be wasted, so news that comes late costs time and changes no result.
"""

from collections.abc import Iterable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from sdpa_graph.pytorch.fp8.recipe import OPERANDS, ROWS


class _Mirror:
    """A copy of the scales in pinned memory. A row that has had a history keeps one."""

    def __init__(self) -> None:
        self.scale = torch.zeros(len(ROWS), dtype=torch.float32, device="cpu", pin_memory=True)
        self.copied = torch.cuda.Event()
        self.known: set[str] = set()
        self.is_lacking = False


# By storage, which is all that a custom op is sure to share with the module.
_MIRRORS = WeakIdKeyDictionary()
# The rows with a history where no GPU is asked: of a copy, which gains none, and of a meta state.
_KNOWN_ROWS = WeakIdKeyDictionary()


def has_history(scale: torch.Tensor, rows: Iterable[str], waits: bool = False) -> bool:
    """Ranks that must give one answer `waits` for the last step's news, until all of it is good."""
    if scale.is_cpu:
        return _filled(scale).issuperset(rows)
    if (known := _KNOWN_ROWS.get(scale.untyped_storage())) is not None:
        return bool(known.issuperset(rows))
    if scale.is_meta:
        return False
    mirror = _MIRRORS.get(scale.untyped_storage())
    if mirror is not None and mirror.known.issuperset(rows):
        return True
    is_capturing = torch.cuda.is_current_stream_capturing()
    if mirror is None:
        if is_capturing:
            return False
        mirror = _MIRRORS[scale.untyped_storage()] = _Mirror()
    if waits and not is_capturing:
        mirror.copied.synchronize()
    mirror.known = _filled(mirror.scale)
    mirror.is_lacking = not mirror.known.issuperset(rows)
    _refresh(scale)
    return not mirror.is_lacking


def copy_of(scale: torch.Tensor) -> torch.Tensor:
    """For a forward, which asks only about the operands."""
    copy = scale.clone()
    if not scale.is_cpu:
        _KNOWN_ROWS[copy.untyped_storage()] = set(OPERANDS if has_history(scale, OPERANDS) else ())
    return copy


def note_step(scale: torch.Tensor, rows: Iterable[str]) -> None:
    """The state has been advanced. A meta one is taken to have a history in those rows now."""
    if scale.is_meta:
        _KNOWN_ROWS[scale.untyped_storage()] = set(rows)
    else:
        _refresh(scale)


def _refresh(scale: torch.Tensor) -> None:
    """Starts a copy of the scales, if the host is still waiting for one of them."""
    mirror = None if scale.is_cpu else _MIRRORS.get(scale.untyped_storage())
    if mirror is not None and mirror.is_lacking and not torch.cuda.is_current_stream_capturing():
        mirror.scale.copy_(scale, non_blocking=True)
        mirror.copied.record(torch.cuda.current_stream(scale.device))


def forget(scale: torch.Tensor) -> None:
    """For a state that is being overwritten."""
    if not scale.is_cpu:
        _MIRRORS.pop(scale.untyped_storage(), None)
        _KNOWN_ROWS.pop(scale.untyped_storage(), None)


def _filled(scale: torch.Tensor) -> set[str]:
    return {row for row, number in zip(ROWS, scale.tolist(), strict=True) if number > 0}
