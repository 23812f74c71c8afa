"""What the kernels of every family pass around."""

from typing import NamedTuple, TypeAlias

import triton.language as tl

# A kernel's arguments, which only hooks look inside.
Args: TypeAlias = tl.tuple
# What a program's hooks share. Only they look inside.
Uniforms: TypeAlias = tl.tuple
# Tiles or blocks side by side: a tensor's sides are powers of two, so a head may take several.
Parts: TypeAlias = tl.tuple


class Places(NamedTuple):
    """A loop goes through `start..stop`, of which the interior `low..high` needs no mask."""

    start: tl.tensor
    low: tl.tensor
    high: tl.tensor
    stop: tl.tensor


class Piece(NamedTuple):
    """Of work: a head's tile that begins at `first`."""

    b: tl.tensor
    h: tl.tensor
    first: tl.tensor


class RowStats(NamedTuple):
    """An online softmax so far. Exponents have had `shift` taken off."""

    max: tl.tensor
    shift: tl.tensor
    sum: tl.tensor
    weight_max: tl.tensor
