"""Tiles for the portable kernels: the first row of a table that fits in shared memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Axis, Load, Slot
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, ForwardRegion, Product, Sweep
from sdpa_graph.nodes.sizes import least
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Value, walk
from sdpa_graph.passes.schedule.feeds.rows import looked_up
from sdpa_graph.passes.schedule.loops.forward import mask_conditions
from sdpa_graph.passes.schedule.loops.hook_length import is_long
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES, feature_block, power_of_two


@dataclass(frozen=True)
class Tiling:
    block_i: int
    block_j: int
    pipeline_depth: int
    warps: int
    # Wider heads would spill the accumulators out of the registers.
    max_features: int = 256
    # About how many programs a processor runs at once.
    resident: int = 2
    registers: int | None = None


_FORWARD = (
    Tiling(128, 64, 3, 4, max_features=64),
    Tiling(128, 64, 3, 8, max_features=128),
    Tiling(128, 64, 2, 8, max_features=128),
    Tiling(64, 64, 2, 4),
    Tiling(64, 32, 2, 4),
    Tiling(32, 32, 1, 4),
)
_BACKWARD = (
    Tiling(64, 128, 2, 8, max_features=64),
    Tiling(32, 128, 2, 8, max_features=128),
    Tiling(32, 64, 2, 8),
    Tiling(32, 32, 1, 4),
)
_SWEEP = (
    Tiling(64, 64, 3, 4, max_features=64),
    Tiling(64, 64, 1, 4, max_features=128),
    Tiling(32, 32, 1, 4, max_features=128),
)
# For long hooks, a thread holds eight scores. Their arithmetic then sets the pace, not the matmuls.
_LONG_FORWARD = Tiling(64, 16, 1, 4), Tiling(32, 16, 1, 2)
_LONG_BACKWARD = Tiling(16, 64, 1, 4, max_features=128), Tiling(16, 32, 1, 2, max_features=128)
# With wgmma these come first, if their resident programs fit. A program waits for its matmuls, so
# its softmax overlaps only with another program's, and two small ones mostly beat a large one.
_WGMMA_FORWARD = Tiling(64, 64, 3, 4, 128), Tiling(128, 64, 3, 8, 128, resident=1)
_WGMMA_UNMASKED = Tiling(64, 64, 3, 4, 64), Tiling(128, 128, 3, 8, 128, resident=1)
_WGMMA_BACKWARD = Tiling(64, 64, 3, 4, 64), Tiling(64, 128, 3, 8, 128, resident=1)
_WGMMA_DK_DV = Tiling(64, 64, 3, 4, 64), Tiling(64, 64, 2, 4, 128)
_WGMMA_SWEEP = Tiling(64, 64, 3, 4, 64), Tiling(128, 64, 2, 8, 128, resident=1)
# Their needs are known exactly, so they may also take what `tile_fraction` keeps back.
_WGMMA_ALLOWANCE = 1.25
# A tile of few rows waits for memory. One program keeps a processor busy if a step reads this much.
_STREAMED_BYTES = 2**16
# A head that is too wide for a tile is taken in slices, as wide as will fit.
_WIDTHS = (256, 128, 64, 32)
_MIN_ROWS = 16


def guards_loops(target: Target) -> bool:
    """Whether a loop is first tested for being empty. With that, Triton 3.9 aborts for gfx950."""
    return target.is_nvidia


def forward_tiling(target: Target, region: ForwardRegion, group: int = 1) -> Tiling:
    """`group` heads are going to share their tiles."""
    domain, accumulation, products = region.domain, region.accumulation, len(region.products)
    scores = [region.softmax.score] if region.softmax else []
    loads = _loads([accumulation.weight, *scores], domain.j)
    fit = _Fit(target, [*region.products, accumulation], _loads(loads, domain.i, domain.j))
    streams = {x.columns: x.feature for x in region.products} | {
        accumulation.operand: accumulation.feature
    }
    key_bytes = sum(fit.width * _stored_bytes(x, d) for x, d in streams.items())

    def exact_bytes(t: Tiling) -> int:
        held = products * t.block_i * fit.row_bytes
        if t.block_i < FEW_QUERIES:  # its operands go through registers, which frees a buffer
            return held + (t.pipeline_depth - 1) * t.block_j * key_bytes
        return held + t.pipeline_depth * t.block_j * len(streams) * fit.row_bytes

    def rows(t: Tiling) -> int:
        return products * t.block_i + (products + 1) * t.pipeline_depth * t.block_j

    if is_long(region):
        return fit.estimated(fit.deep_enough(_LONG_FORWARD), rows)
    is_paged = any(looked_up(x, domain.j) for x in streams)
    is_unmasked = products == 1 and not loads and not mask_conditions(region)
    preferred: Sequence[Tiling] = _WGMMA_UNMASKED if is_unmasked else _WGMMA_FORWARD
    preferred, table = preferred if fit.has_wgmma else (), list(_FORWARD)
    if region.softmax and region.softmax.is_coarse:  # each tile has sums of its own
        table = [replace(t, max_features=min(t.max_features, 128)) for t in table]
    if domain.i.size <= FEW_QUERIES:
        preferred = _WGMMA_FORWARD[:1] if fit.has_wgmma else ()
        block_i = max(_MIN_ROWS, power_of_two(least(domain.i.size * group, _FORWARD[0].block_i)))
        table = [replace(t, block_i=block_i, warps=4) if block_i < t.block_i else t for t in table]
        if block_i < FEW_QUERIES and target.has_wgmma and fit.itemsize == 2:
            preferred = [_streaming(block_i, key_bytes, has_loads=bool(loads))]
            if is_paged and block_i == _MIN_ROWS and _outnumbers_processors(target, region, group):
                preferred.insert(0, _crowded(block_i, key_bytes))
    tiling = fit.exact(preferred, exact_bytes) or fit.estimated(table, rows)
    if target.is_nvidia and is_paged:
        # Triton's pipeliner gives half of the stages to the page table.
        return replace(tiling, pipeline_depth=2 * tiling.pipeline_depth - 1)
    return tiling


def _streaming(block_i: int, key_bytes: int, has_loads: bool) -> Tiling:
    """A mask or a bias may be too narrow to be fetched ahead, and other programs hide that wait."""
    block_j = 64 if has_loads else 128
    resident = 1 if block_j * key_bytes >= _STREAMED_BYTES else 2
    return Tiling(block_i, block_j, 3, 4, 128, resident)


def _outnumbers_processors(target: Target, region: ForwardRegion, group: int) -> bool:
    """With parts of a given size, the batch must not choose the tiles, since that changes bits."""
    programs = region.domain.b.size * (region.domain.h.size // group)
    return region.accumulation.summation.part_size is None and programs > 2 * target.processors


def _crowded(block_i: int, key_bytes: int) -> Tiling:
    """A program starts by waiting for its page table. With small ones, the others hide that.

    Four leave each thread all its registers. With fewer, FP8 caches were read up to 7% slower.
    """
    block_j = 64 if 64 * key_bytes <= _STREAMED_BYTES // 4 else 32
    return Tiling(block_i, block_j, 3, 2, 128, resident=4, registers=255)


def backward_tiling(target: Target, region: BackwardRegion) -> Tiling:
    accumulations, domain = list(region.accumulations.values()), region.domain
    loads = _loads((accumulation.weight for accumulation in accumulations), domain.i, domain.j)
    fit = _Fit(target, [*region.products, *accumulations], loads)

    def exact_bytes(t: Tiling) -> int:
        dq_bytes = t.block_i * fit.width * FLOAT.itemsize if region.dq else 0
        return 2 * (t.block_j + t.pipeline_depth * t.block_i) * fit.row_bytes + dq_bytes

    def rows(t: Tiling) -> int:
        return 3 * t.block_j + 2 * (t.pipeline_depth + 1) * t.block_i

    if is_long(region):
        return fit.estimated(fit.deep_enough(_LONG_BACKWARD), rows)
    preferred = (_WGMMA_BACKWARD if region.dq else _WGMMA_DK_DV) if fit.has_wgmma else ()
    return fit.exact(preferred, exact_bytes) or fit.estimated(_BACKWARD, rows)


def sweep_tiling(target: Target, work: Sweep) -> Tiling:
    fit = _Fit(
        target, work.products, _loads([work.term, *work.scatters], work.domain.i, work.domain.j)
    )
    if not work.folds:  # each step has the same elements of a bias, or else there is only one
        fit = replace(fit, loads=[x for x in fit.loads if _reads_scores(x)])

    def rows(t: Tiling) -> int:
        return len(work.products) * t.pipeline_depth * (t.block_i + t.block_j)

    if is_long(work):
        return fit.estimated(_SWEEP[-1:], rows)
    preferred = _WGMMA_SWEEP if fit.has_wgmma else ()
    return fit.exact(preferred, lambda t: rows(t) * fit.row_bytes) or fit.estimated(_SWEEP, rows)


def _loads(roots: Iterable[Value], *axes: Axis) -> list[Load]:
    return [x for x in walk(roots) if isinstance(x, Load) and x.axes.issuperset(axes)]


def _stored_bytes(operand: Value, d: Axis) -> int:
    return max((x.dtype.itemsize for x in _loads([operand], d)), default=0)


def _reads_scores(load: Load) -> bool:
    return any(isinstance(x, Slot) for x in walk([load]))


@dataclass(frozen=True)
class _Fit:
    """`loads` are what the loop reads for each score, such as a bias."""

    target: Target
    matmuls: Sequence[Product | Accumulation]
    loads: Sequence[Load]

    @property
    def _operand_sizes(self) -> set[int]:
        return {
            (x.rows if isinstance(x, Product) else x.operand).dtype.itemsize for x in self.matmuls
        }

    @property
    def has_wgmma(self) -> bool:
        """Whether the matrix units read the operands as they lie in shared memory."""
        return self.target.has_wgmma and self._operand_sizes == {2}

    @property
    def itemsize(self) -> int:
        """FP8 is also held transposed, or widened. fp32 is held as two TF32s."""
        return 8 if 4 in self._operand_sizes else 2

    @property
    def width(self) -> int:
        return max(feature_block(each.feature) for each in self.matmuls)

    @property
    def row_bytes(self) -> int:
        return self.width * self.itemsize

    @property
    def _budget(self) -> float:
        return self.target.shared_memory * self.target.tile_fraction

    @property
    def _can_pipeline(self) -> bool:
        """Triton's pipeliner fails on a load whose address comes from the same step's product."""
        return not any(map(_reads_scores, self.loads))

    def _loaded_bytes(self, t: Tiling) -> int:
        return t.block_i * t.block_j * sum(load.dtype.itemsize for load in self.loads)

    def deep_enough(self, table: Iterable[Tiling]) -> list[Tiling]:
        """An FP8 matmul sums over 32 or more."""
        side = 32 if 1 in self._operand_sizes else _MIN_ROWS
        return [
            replace(t, block_i=max(t.block_i, side), block_j=max(t.block_j, side)) for t in table
        ]

    def exact(
        self, table: Iterable[Tiling], operand_bytes: Callable[[Tiling], int]
    ) -> Tiling | None:
        for t in table if self._can_pipeline else ():
            needed = t.resident * (
                operand_bytes(t) + (t.pipeline_depth - 1) * self._loaded_bytes(t)
            )
            if self.width <= t.max_features and needed <= self._budget * _WGMMA_ALLOWANCE:
                return replace(t, max_features=self.width)
        return None

    def estimated(self, table: Sequence[Tiling], operand_rows: Callable[[Tiling], int]) -> Tiling:
        if not self._can_pipeline:
            table = [replace(t, pipeline_depth=1) for t in table]
        for limit in _WIDTHS:
            width = min(self.width, limit)
            for t in table:
                elements = operand_rows(t) * width + 2 * t.block_i * t.block_j
                needed = elements * self.itemsize + t.pipeline_depth * self._loaded_bytes(t)
                if width <= t.max_features and needed <= self._budget:
                    return replace(t, max_features=width)
        return replace(table[-1], max_features=_WIDTHS[-1])
