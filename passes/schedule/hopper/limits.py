"""What the Hopper kernels can take, and what they have room for."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from sdpa_graph.nodes.dtypes import EIGHT_BIT, FP8, SIXTEEN_BIT
from sdpa_graph.nodes.elements import Axis, Load
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, Domain, ForwardRegion, Product
from sdpa_graph.nodes.specs.feeds import shared_bytes
from sdpa_graph.nodes.specs.spec import Spec
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Pointwise, Value, walk
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.schedule.loops.hook_length import is_long
from sdpa_graph.passes.schedule.tile_sizes import power_of_two

WARPGROUP_ROWS = 64
# The widest head, and the widest whose dQ can be summed beside dK and dV.
MAX_FEATURES, ONE_PASS_FEATURES = 256, 128
HEAVY_HOOK_REGISTERS = 32
# Barriers, the queue, and what Triton takes for reductions.
RESERVED_BYTES = 1536

SomeSpec = TypeVar("SomeSpec", bound=Spec)


def usable_memory(target: Target) -> int:
    return target.shared_memory - RESERVED_BYTES


def grown(spec: SomeSpec, target: Target, *steps: Callable[[SomeSpec], SomeSpec]) -> SomeSpec:
    """After each of the steps that shared memory still has room for."""
    for step in steps:
        if shared_bytes(larger := step(spec)) <= usable_memory(target):
            spec = larger
    return spec


def check_hooks(region: ForwardRegion | BackwardRegion) -> None:
    if is_long(region):
        raise DeclinedError("the work on each score is too long for that kernel's tiles")


def check_operands(products: Sequence[Product], accumulations: Sequence[Accumulation]) -> None:
    """Beside FP8, a product may be of INT8."""
    summed = {x for each in accumulations for x in (each.weight_type, each.operand.dtype)}
    dtypes = summed | {x.dtype for each in products for x in (each.rows, each.columns)}
    matmuls: list[Product | Accumulation] = [*products, *accumulations]
    widest = max(each.feature.size for each in matmuls)
    is_narrow = summed <= set(FP8) and dtypes <= set(EIGHT_BIT)
    if not (is_narrow or (len(dtypes) == 1 and dtypes <= set(SIXTEEN_BIT))):
        names = " and ".join(sorted(dtype.name for dtype in dtypes))
        raise DeclinedError(f"its operands are {names}, not FP8 or of one 16-bit type")
    if widest > MAX_FEATURES:
        raise DeclinedError(f"its head size is {widest}, which is over {MAX_FEATURES}")


def check_transposable(d: Axis) -> None:
    if d.size != math.prod(parts_of(d)):
        raise DeclinedError(f"its FP8 head size is {d.size}, not a multiple of 64")


def padded_size(d: Axis) -> int:
    """TMA fills a head up with zeros."""
    return max(64, power_of_two(d.size))


def parts_of(d: Axis) -> tuple[int, int]:
    """(count, width) of the tiles that hold a head's features."""
    if d.size <= 128:
        return 1, padded_size(d)
    return (3, 64) if d.size <= 192 else (2, 128)


def registers_for(columns: int, itemsize: int) -> int:
    """Of each thread, for a warpgroup's tile."""
    return columns * itemsize // 8


def is_heavy(tiles: Iterable[Value], domain: Domain, bias: Load | None) -> bool:
    """Whether hooks need tiles of their own in registers: random bits, or what they load."""
    return any(
        (isinstance(x, Pointwise) and x.op is Op.RANDOM_BITS)
        or (isinstance(x, Load) and x is not bias and {domain.i, domain.j} <= x.axes)
        for x in walk(tiles)
    )
