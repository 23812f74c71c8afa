"""Fits a forward region into a Hopper processor's registers and shared memory."""

from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.plan import Setting
from sdpa_graph.nodes.regions import WHOLE, ForwardRegion
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.hopper.limits import (
    HEAVY_HOOK_REGISTERS,
    TILE_REGISTERS,
    WARPGROUP_ROWS,
    NotForHopperError,
    Room,
    parts_of,
    register_settings,
    registers_for,
    usable_memory,
)

_KEYS = (128, 64, 32)
# A step's waits cost the same at any width, and are much of an FP8 step of 128 keys.
_LONG_FP8_KEYS = 256
# The bytes in a row of an outbox.
_NARROW_OUTBOX, _WIDE_OUTBOX = 128, 256


def reuses_columns(region: ForwardRegion) -> bool:
    """As dQ does with K. The kernel then copies them once, unless it needs them transposed."""
    operand = region.accumulation.operand
    return operand is region.products[0].columns and operand.dtype not in FP8


@dataclass(frozen=True)
class ForwardTiling:
    warpgroups: int
    keys: int
    outbox_bytes: int
    settings: dict[str, Setting]


def _warpgroups_and_keys(region: ForwardRegion, is_long: bool) -> tuple[int, tuple[int, ...]]:
    """What pays only in a long loop: it takes more code, and wastes more of an edge."""
    accumulation, softmax = region.accumulation, region.softmax
    if not is_long or not softmax:
        return 2, _KEYS
    if accumulation.weight_type not in FP8:
        # With a small head, the exponentials outweigh the matmuls, and more warps hide more.
        widest = max(region.products[0].feature.size, accumulation.feature.size)
        return 3 if widest <= 64 else 2, _KEYS
    # Parts keep their tiles, so that the length changes none of their bits.
    has_room = accumulation.feature.size == 128 and len(region.products) == 1
    if has_room and softmax.only_drops(accumulation.weight) and region.domain.part is WHOLE:
        return 2, (_LONG_FP8_KEYS, *_KEYS)
    return 2, _KEYS


def fit_forward(
    region: ForwardRegion, target: Target, bias: Load | None, has_heavy_hooks: bool, is_long: bool
) -> ForwardTiling:
    """The most keys that fit. What is left goes to holding Q in registers, and to deeper rings."""
    is_plain = not has_heavy_hooks and bias is None
    warpgroups, key_counts = _warpgroups_and_keys(region, is_long and is_plain)
    itemsize, shares = region.accumulation.operand.dtype.itemsize, reuses_columns(region)
    products = [parts_of(product.feature) for product in region.products]
    parts, width = parts_of(region.accumulation.feature)
    queries, bias_size = warpgroups * WARPGROUP_ROWS, 0 if bias is None else bias.dtype.itemsize
    row_bytes = itemsize * sum(count * each for count, each in products)
    operand_bytes = itemsize * parts * width
    sums, is_fp8 = registers_for(parts * width, 4), region.accumulation.weight_type in FP8
    score_bytes = 4 * len(products) + itemsize + bias_size

    for keys in key_counts:
        slot = keys * (row_bytes + queries * bias_size + (0 if shares else operand_bytes))
        memory = usable_memory(target) - queries * (row_bytes + _NARROW_OUTBOX)
        memory -= 2 * slot + (keys * operand_bytes if shares else 0)
        # FP8 sums each tile apart before adding it in. Short of registers, it borrows the scores'.
        defers_accumulation = is_fp8 and parts == 1 and keys < _LONG_FP8_KEYS
        registers = TILE_REGISTERS[warpgroups] - sums * (1 + defers_accumulation)
        registers -= registers_for(keys, score_bytes)
        if keys == _LONG_FP8_KEYS:  # it just fits, as weights take the place of their scores
            registers = 0
        if memory >= 0 and registers >= 0:
            break
    else:
        raise NotForHopperError("even its smallest tiles do not fit in a processor")

    settings: dict[str, Setting] = {"keys": keys, "parts": parts, "width": width, "dp_parts": 0}
    registers -= HEAVY_HOOK_REGISTERS * has_heavy_hooks
    holds_all = True
    for product, (count, each) in zip(region.products, products, strict=True):
        held = max(0, min(count, registers // registers_for(each, itemsize)))
        registers -= held * registers_for(each, itemsize)
        holds_all &= held == count
        settings |= {f"{product.result.name}_parts": count, f"{product.result.name}_held": held}

    room = Room(memory)
    is_wide = width > 64 and room.takes(queries * (_WIDE_OUTBOX - _NARROW_OUTBOX))
    # Rows that stay in shared memory are in use to the end, so the next ones want their own slots.
    settings["rows_depth"] = 2 if not holds_all and room.takes(queries * row_bytes) else 1
    settings["depth"] = 4 if room.takes(2 * slot) else 2
    settings |= {"warpgroups": warpgroups, "defers_accumulation": defers_accumulation}
    settings |= register_settings(warpgroups)
    return ForwardTiling(warpgroups, keys, _WIDE_OUTBOX if is_wide else _NARROW_OUTBOX, settings)
