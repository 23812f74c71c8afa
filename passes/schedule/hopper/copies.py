"""What the Hopper kernels ask of their operands, and the tensor maps that feed them."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sdpa_graph.nodes.dtypes import FLOAT, FP8, INT32, SIXTEEN_BIT
from sdpa_graph.nodes.elements import Axis, Buffer, Load, Slot, Store, Update, is_per_head
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.plan import Results, TensorMap
from sdpa_graph.nodes.regions import Domain
from sdpa_graph.nodes.sizes import gcd
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Parameter,
    Pointwise,
    Value,
    all_of,
    cast,
    is_constant,
    maximum,
    walk,
)
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper.limits import WARPGROUP_ROWS, NotForHopperError
from sdpa_graph.passes.schedule.masks.bounds import prefix_length
from sdpa_graph.passes.simplify.identities import conjuncts, simplify

_COPIED = (FLOAT, *SIXTEEN_BIT, *FP8)
_ALIGNMENT = 16
_MAX_COORDINATE = 2**31 - 1
# See `Copies.window`. The kernels use the same number.
_WRAP = 2**30
_WRAP_STRIDE = 2**34


def bias_stand_in(bias: Load | None, domain: Domain) -> dict[Value, Value]:
    """The kernels put a copied tile last among a hook's uniforms."""
    return {} if bias is None else {bias: Slot("u[-1]", bias.dtype, (domain.i, domain.j))}


def _swizzle(row_bytes: int) -> int:
    return min(row_bytes, 128)


def _first_row(is_live: Value, row: Axis, block: int) -> tuple[Value | None, Value]:
    """Where the live rows start, if they are the last `block` or more, and the other conditions."""
    conditions = conjuncts(is_live)
    for condition in conditions:
        match condition:
            case Pointwise(op=Op.LE, args=(Pointwise(op=Op.SUB, args=(end, count)) as first, x)):
                fewest = count.operands[-1] if count.operands else None
                is_bounded = isinstance(count, Pointwise) and count.op is Op.MAX
                if x is row and is_bounded and isinstance(fewest, Parameter):
                    if fewest.number < block:
                        raise NotForHopperError("its window may hide both ends of one tile of keys")
                    if (row < end) in conditions:
                        return maximum(first, 0), all_of(
                            c for c in conditions if c is not condition
                        )
    return None, is_live


@dataclass
class Copies:
    """A stage's tensor maps. Each has a hook `locate_<name>`, which finds a head's rows in it."""

    domain: Domain
    maps: dict[str, TensorMap] = field(default_factory=dict)
    _locations: dict[str, Results] = field(default_factory=dict)

    def add_hooks(self, hooks: Hooks) -> None:
        for name, location in self._locations.items():
            hooks.add(f"locate_{name}", "b h", location)

    def operand(
        self,
        name: str,
        operand: Value,
        row: Axis,
        d: Axis,
        block: tuple[int, int],
        swizzle_bytes: int = 0,
    ) -> None:
        """An operand is copied as it lies in memory, with zeros after its live rows."""
        conditions = []
        while isinstance(operand, Pointwise) and operand.op is Op.SELECT:
            condition, operand, other = operand.args
            if not is_constant(other, 0):
                raise NotForHopperError("an operand is selected from two tensors")
            conditions.append(condition)
        if not isinstance(operand, Load):
            raise NotForHopperError("an operand is converted as it is read")
        self.window(name, operand, row, d, all_of(conditions), block, swizzle_bytes)

    def find_bias(self, tiles: Iterable[Value]) -> Load | None:
        """What they load for each score, if the copy engine can fetch that in the hooks' stead."""
        i, j = self.domain.i, self.domain.j
        for x in walk(tiles):
            if (
                isinstance(x, Load)
                and {i, j} <= set(x.indices)
                and x.mask is TRUE
                and x.dtype in _COPIED
            ):
                with suppress(NotForHopperError):
                    Copies(self.domain).operand("bias", x, i, j, (WARPGROUP_ROWS, WARPGROUP_ROWS))
                    return x
        return None

    def result(
        self, name: str, stores: Sequence[Store], row: Axis, d: Axis, width: int, outbox_bytes: int
    ) -> Store | None:
        """The store, if there is one, that the copy engine takes over from the epilogue hook.

        The hook gives `width` columns at a time. A row of the outbox has `outbox_bytes`.
        """
        for write in stores:
            dtype = write.buffer.dtype
            if write.update is Update.SET and dtype in _COPIED and {row, d} <= write.value.axes:
                block = WARPGROUP_ROWS, min(width, outbox_bytes // dtype.itemsize)
                with suppress(NotForHopperError):
                    self.window(name, write, row, d, TRUE, block)
                    return write
        return None

    def window(
        self,
        name: str,
        access: Load | Store,
        row: Axis,
        d: Axis,
        is_live: Value,
        block: tuple[int, int],
        swizzle_bytes: int = 0,
    ) -> None:
        """Maps a tensor so that the hardware's bounds check ends at a length held on the device.

        Row r of n live ones is asked for at (WRAP, n, head, WRAP - n + r, 0), on a row axis of size
        WRAP, so the rows from n on are out of bounds. The second axis adds the n rows back, and the
        first adds 2**64 bytes less WRAP rows, which the 64-bit address wraps away.

        Where the live rows start at f > 0, a block that begins before f is asked for at
        (0, f, head, r - f, 0) instead. It must then end before n.
        """
        buffer = access.buffer
        unit = _ALIGNMENT // buffer.dtype.itemsize
        indices = [simplify(index) for index in access.indices]
        strides = dict(zip(indices, buffer.strides, strict=True))
        axes = list(zip(indices, buffer.shape, buffer.strides, strict=True))
        outer = [
            (index, size, stride)
            for index, size, stride in axes[buffer.is_ragged :]
            if index not in (row, d, ZERO) and stride
        ]
        row_stride = strides.get(row, 0) if row.size > 1 else unit
        head_stride = gcd(unit * buffer.is_ragged, *(stride for *_, stride in outer)) or unit
        heads = 1 + sum((size - 1) * stride // head_stride for _, size, stride in outer)

        first, is_live = _first_row(simplify(is_live & access.mask), row, block[0])
        live = prefix_length(is_live, row)
        others = (index for index in indices if index not in (row, d))
        if strides.get(d) != 1 or live is None or not all(map(is_per_head, others)):
            raise NotForHopperError(f"tensor {buffer.name!r} is not read in contiguous rows")
        if (
            buffer.alignment < _ALIGNMENT
            or not row_stride
            or row_stride % unit
            or head_stride % unit
        ):
            raise NotForHopperError(f"the rows of tensor {buffer.name!r} are not 16 bytes apart")
        if max(row_stride, head_stride) >= _WRAP_STRIDE or heads > _MAX_COORDINATE:
            raise NotForHopperError(f"the strides of tensor {buffer.name!r} are too large")

        head: Value = ZERO
        for n, (index, _, stride) in enumerate(outer):
            head = head + index * Parameter(f"{name}_step_{n}", stride // head_stride, INT32)
        slide, slides = live, _WRAP + 1
        if buffer.is_ragged:
            if max(heads, row_stride // unit) > _WRAP // 4:
                raise NotForHopperError(f"the strides of tensor {buffer.name!r} are too large")
            # A start may be too far for the head axis, so the second axis takes whole rows of it.
            row_units = Parameter(f"{name}_row_units", row_stride // unit, INT32)
            leap = Parameter(f"{name}_leap", _WRAP // (row_stride // unit), INT32)
            start = indices[0] // unit
            skipped = start // _WRAP * leap
            head = head + cast(start - skipped * row_units, INT32)
            slide, slides, heads = live + cast(skipped, INT32), _MAX_COORDINATE, _MAX_COORDINATE
        self._locations[name] = (head, live, slide) if first is None else (head, live, slide, first)
        self.maps[name] = TensorMap(
            buffer,
            shape=(_WRAP + 1, slides, heads, _WRAP, d.size),
            strides=(_WRAP_STRIDE - row_stride, row_stride, head_stride, row_stride, 1),
            block=(1, 1, 1, *block),
            swizzle_bytes=swizzle_bytes or _swizzle(block[1] * buffer.dtype.itemsize),
        )

    def workspace(
        self, name: str, buffer: Buffer, block: tuple[int, ...], staging: Staging
    ) -> None:
        """Maps a dense buffer of (batch, heads, ...) as one matrix, or one vector."""
        columns = buffer.shape[-1:] if len(block) == 2 else ()
        rows = math.prod(buffer.shape) // math.prod(columns)
        if rows > _MAX_COORDINATE:
            raise NotForHopperError("its workspace has more than 2**31 rows")
        batch, heads = buffer.shape[:2]
        head = staging.sequence * Parameter(f"{name}_heads", heads, INT32)
        head += self.domain.h // staging.group
        first = staging.place(ZERO)
        if staging.packing and len(buffer.shape) == 5:  # transposed tiles
            first = first // buffer.shape[-1] * buffer.shape[-2]
        head_rows = Parameter(f"{name}_rows", rows // batch // heads, INT32)
        self._locations[name] = head * head_rows + first
        swizzle = _swizzle(block[-1] * buffer.dtype.itemsize) if columns else 0
        self.maps[name] = TensorMap(buffer, (rows, *columns), (*columns, 1), block, swizzle)
