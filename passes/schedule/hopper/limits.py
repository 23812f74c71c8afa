"""What the Hopper kernels can take, and what they have room for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FP8, SIXTEEN_BIT, DataType
from sdpa_graph.nodes.elements import Axis, Load
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.plan import Setting
from sdpa_graph.nodes.regions import Domain
from sdpa_graph.nodes.targets import HOPPER_MAX_FEATURES, Target
from sdpa_graph.nodes.values import Pointwise, Value, walk
from sdpa_graph.passes.schedule.tile_sizes import power_of_two

WARPGROUP_ROWS = 64
# By the number of warpgroups: the registers of one of their threads, and of the copying warp's.
_REGISTERS = {2: (240, 24), 3: (160, 32)}
# How many of the former can hold tiles. The rest go to indices, addresses and each row's numbers.
TILE_REGISTERS = {2: 208, 3: 128}
HEAVY_HOOK_REGISTERS = 32
# Barriers, the queue, and what Triton takes for reductions.
_RESERVED_BYTES = 1536


class NotForHopperError(Exception):
    """Why a region takes the portable kernel."""


@dataclass
class Room:
    """Bytes of shared memory, for the first things that fit."""

    left: int

    def takes(self, size: int) -> bool:
        fits = size <= self.left
        self.left -= size * fits
        return fits


def check_operands(types: Iterable[DataType], features: Iterable[Axis]) -> None:
    dtypes, widest = set(types), max(axis.size for axis in features)
    if not (dtypes <= set(FP8) or (len(dtypes) == 1 and dtypes <= set(SIXTEEN_BIT))):
        names = " and ".join(sorted(dtype.name for dtype in dtypes))
        raise NotForHopperError(f"its operands are {names}, not FP8 or of one 16-bit type")
    if widest > HOPPER_MAX_FEATURES:
        raise NotForHopperError(f"its head size is {widest}, which is over {HOPPER_MAX_FEATURES}")


def check_transposable(d: Axis) -> None:
    if d.size != math.prod(parts_of(d)):
        raise NotForHopperError(f"its FP8 head size is {d.size}, not a multiple of 64")


def padded_size(d: Axis) -> int:
    """The copy engine fills a head up with zeros."""
    return max(64, power_of_two(d.size))


def parts_of(d: Axis) -> tuple[int, int]:
    """(count, width) of the tiles that hold a head's features."""
    if d.size <= 128:
        return 1, padded_size(d)
    return (3, 64) if d.size <= 192 else (2, 128)


def registers_for(columns: int, itemsize: int) -> int:
    """Of each thread, for a warpgroup's tile."""
    return columns * itemsize // 8


def register_settings(warpgroups: int) -> dict[str, Setting]:
    registers, copier_registers = _REGISTERS[warpgroups]
    return {"registers": registers, "copier_registers": copier_registers}


def usable_memory(target: Target) -> int:
    return target.shared_memory - _RESERVED_BYTES


def is_heavy(tiles: Iterable[Value], domain: Domain, bias: Load | None) -> bool:
    """Whether hooks need tiles of their own in registers: random bits, or what they load."""
    return any(
        (isinstance(x, Pointwise) and x.op is Op.RANDOM_BITS)
        or (isinstance(x, Load) and x is not bias and {domain.i, domain.j} <= x.axes)
        for x in walk(tiles)
    )
