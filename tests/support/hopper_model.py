"""Runs the Hopper kernels' own source on the CPU, against a model of the hardware.

Roles are threads that take turns. Copies follow the tensor maps, with bounds checks and 64-bit
wrap-around. Products and stores read shared memory as late as they may, and loads write it as
early, so a buffer that is released too soon gives a wrong result. Layouts, registers and fences are
not modelled: only a GPU checks those.
"""

import ctypes
import functools
import importlib
import math
import pkgutil
import re
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from sdpa_graph.backends.triton import interpreter
from sdpa_graph.backends.triton.interpreter_patches import run_grid
from sdpa_graph.backends.triton.kernels import gluon, hopper


def as_tensor(data, dtype):
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def widened(x):
    return (x.load() if isinstance(x, Shared) else x).to(tl.float32).handle.data


class Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape, self.numel = data, dtype, data.shape, data.size

    def index(self, n):
        return Shared(self.data[_number(n)], self.dtype)

    def slice(self, start, length, dim=0):
        rows = slice(_number(start), _number(start) + _number(length))
        return Shared(self.data[(slice(None),) * dim + (rows,)], self.dtype)

    def reshape(self, shape):
        return Rearranged(self, lambda data: data.reshape([_number(size) for size in shape]))

    def permute(self, order):
        return Rearranged(self, lambda data: data.transpose(order))

    def load(self, _layout=None):
        return as_tensor(self.data.copy(), self.dtype)

    def store(self, tile):
        assert tile.dtype == self.dtype
        self.data[...] = tile.handle.data


class Rearranged(Shared):
    """NumPy may copy as it reshapes, so that is put off until the memory is used."""

    def __init__(self, memory, rearrange):
        self._memory, self._rearrange = memory, rearrange
        self.dtype, self.shape, self.numel = memory.dtype, self.data.shape, memory.numel

    @property
    def data(self):
        return self._rearrange(self._memory.data)


def _number(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(getattr(x, "value", x))


def allocate(dtype, shape, _layout):
    """All bits set, which is NaN in every float type."""
    item = np.dtype(_get_np_dtype(dtype))
    size = [_number(n) for n in shape]
    return Shared(np.full([*size, item.itemsize], 255, np.uint8).view(item).reshape(size), dtype)


class Boxes:
    """A swizzled block lies in memory as strips of 128 bytes or fewer, one after another."""

    def __init__(self, block, shape):
        self._block, self._box, self.shape = block, shape[1:], shape
        assert np.prod(shape) == block.data.size
        assert shape[-1] * block.data.itemsize == min(128, block.data[0].nbytes)

    def index(self, n):
        *ones, rows, columns = self._box
        strip, down = divmod(_number(n), self._block.shape[0] // rows)
        box = self._block.slice(down * rows, rows).slice(strip * columns, columns, dim=1)
        return Shared(box.data[(None,) * len(ones)], box.dtype)


def reinterpret(memory, dtype, shape, _layout):
    size = [_number(n) for n in shape]
    if len(size) in (4, 6) and len(memory.shape) == 2:  # an array of a tensor map's boxes
        return Boxes(memory, size)
    items = memory.data.reshape(-1).view(_get_np_dtype(dtype))
    return Shared(items[: np.prod(size)].reshape(size), dtype)


class TensorMap:
    def __init__(self, view, extent):
        self._view, self._extent, self.layout = view, extent, None
        self.dtype = tl.str_to_ty(view.buffer.dtype.triton_name, None)
        self._itemsize = view.buffer.dtype.itemsize
        self.block_type = SimpleNamespace(shape=list(view.box), numel=math.prod(view.box))

    def elements(self, at):
        """(the whole buffer, which of the block's elements are in bounds, and where those lie)."""
        view = self._view
        offsets, inside = np.zeros(view.box, np.uint64), np.ones(view.box, bool)
        axes = zip(at, np.indices(view.box), view.shape, view.strides, strict=True)
        for first, steps, size, stride in axes:
            index = _number(first) + steps
            inside &= (index >= 0) & (index < size)
            offsets += index.astype(np.uint64) * np.uint64(stride * self._itemsize)
        size = int(offsets[inside].max(initial=0)) + self._itemsize
        assert not inside.any() or self._extent.start + size <= self._extent.end
        raw = (ctypes.c_char * size).from_address(self._extent.start)
        memory = np.frombuffer(raw, _get_np_dtype(self.dtype))
        return memory, inside, offsets[inside] // np.uint64(self._itemsize)


@dataclass
class Barrier:
    arrivals: int
    arrived: int = 0
    bytes_due: int = 0
    phase: int = 0

    def update(self, arrived=0, bytes_due=0):
        self.arrived += arrived
        self.bytes_due += bytes_due
        assert self.arrived <= self.arrivals
        if self.arrived == self.arrivals and not self.bytes_due:
            self.arrived, self.phase = 0, self.phase + 1


@dataclass
class Product:
    left: object
    right: Shared
    acc: object
    dtype: tl.dtype
    value: object = None

    def finish(self):
        total = (widened(self.left) @ widened(self.right)).astype(_get_np_dtype(self.dtype))
        if self.acc is not None:
            total += (self.acc.value if isinstance(self.acc, Product) else self.acc).handle.data
        self.value = as_tensor(total, self.dtype)


@dataclass
class Role:
    products: list = field(default_factory=list)
    stores: list = field(default_factory=list)
    outcome: bool = False
    is_ready: object = lambda: True


class Machine:
    def __init__(self):
        self._barriers = {}
        self._turn = threading.Condition()
        self._roles = {}
        self._errors = []
        self._arrivals = set()

    @property
    def _role(self):
        return self._roles[threading.current_thread()]

    def _barrier(self, memory):
        return self._barriers[memory.data.ctypes.data]

    def warp_specialize(self, roles, _warps, _registers):
        def run(function, args):
            with self._turn, np.errstate(all="ignore"):
                try:
                    function(*args)
                    assert not self._role.products, "a product was left in flight"
                    assert not self._role.stores, "a store was left in flight"
                except BaseException as error:
                    self._errors.append(error)
                del self._roles[threading.current_thread()]
                self._turn.notify_all()

        threads = [threading.Thread(target=run, args=role) for role in roles]
        self._roles = {thread: Role() for thread in threads}
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def init(self, memory, count):
        self._barriers[memory.data.ctypes.data] = Barrier(_number(count))

    def wait(self, memory, parity):
        barrier, parity = self._barrier(memory), _number(parity)
        self._block_until(lambda: barrier.phase % 2 != parity)

    def inline_asm(self, ptx, _constraints, operands, *_):
        """Named barriers and votes are the machine's business."""
        if turn := re.match(r"bar.(sync|arrive) (\d+), 256", ptx):
            barrier = self._barriers.setdefault(("named", turn[2]), Barrier(2))
            phase, arrival = barrier.phase, (turn[2], barrier.phase, turn[1])
            assert arrival not in self._arrivals, "a turn was passed twice"
            self._arrivals.add(arrival)
            barrier.update(arrived=1)
            self._block_until(lambda: turn[1] == "arrive" or barrier.phase > phase)
        elif vote := re.search(r"setp.gtu.f32 upper, \$2, ([\d.]+)", ptx):
            self._role.outcome = not (operands[0].handle.data <= float(vote[1])).all()
        elif "setp.ne.or.s32 outcome" in ptx:
            self._role.outcome = operands[0].handle.data.any()
        elif "vote.sync" in ptx:
            return tl.cast(int(self._role.outcome), tl.int32)
        return elementwise_asm(ptx, operands) if operands else None

    def _block_until(self, is_ready):
        self._role.is_ready = is_ready
        while not self._role.is_ready():
            assert not self._errors
            assert any(role.is_ready() for role in self._roles.values()), "deadlock"
            self._turn.notify_all()
            self._turn.wait()
        self._role.is_ready = lambda: True

    def arrive(self, memory, pred=True):
        if _number(pred):
            self._barrier(memory).update(arrived=1)

    def expect(self, memory, nbytes):
        self._barrier(memory).update(arrived=1, bytes_due=_number(nbytes))

    def tma_load(self, tensor_map, at, barrier, block):
        memory, inside, where = tensor_map.elements(at)
        block.data[...] = 0
        block.data[inside] = memory[where]
        self._barrier(barrier).update(bytes_due=-block.data.nbytes)

    def async_load(self, block, pointers, mask):
        block.store(tl.load(pointers, mask, 0.0))

    def mbarrier_arrive(self, memory, increment_count):
        """Each thread of the warpgroup arrives."""
        assert not increment_count
        self._barrier(memory).update(arrived=128)

    def tma_store(self, tensor_map, at, block, combine=lambda _old, new: new):
        self._role.stores.append((tensor_map.elements(at), block, combine))

    def tma_add(self, tensor_map, at, block):
        self.tma_store(tensor_map, at, block, np.add)

    def store_wait(self, pending):
        while len(self._role.stores) > pending:
            (memory, inside, where), block, combine = self._role.stores.pop(0)
            memory[where] = combine(memory[where], block.data[inside])

    def warpgroup_mma(self, left, right, acc, use_acc=True, is_async=True):
        assert is_async
        assert left.dtype == right.dtype or (left.dtype.is_fp8() and right.dtype.is_fp8())
        self._role.products.append(Product(left, right, acc if use_acc else None, acc.dtype))
        return self._role.products[-1]

    def warpgroup_mma_wait(self, pending, deps):
        while len(self._role.products) > pending:
            self._role.products.pop(0).finish()
        values = [dep.value if isinstance(dep, Product) else dep for dep in deps]
        assert all(value is not None for value in values), "a product was read while in flight"
        return values[0] if len(values) == 1 else tuple(values)


def elementwise_asm(ptx, operands):
    if "shf.r.wrap" in ptx:
        word, steps = (x.handle.data.astype(np.uint64) for x in operands)
        return as_tensor(((word << 32 | word) >> steps).astype(np.uint32).view(np.int32), tl.int32)
    if selector := re.fullmatch(r"prmt.b32 \$0, \$1, \$2, 0x(\d{4});", ptx):
        return permuted_bytes(selector[1], *operands)
    if lanes := re.match(r"shfl.sync.bfly.b32 \$0, \$1, (\d+),", ptx):  # four lanes share a row
        rows = operands[0].handle.data
        return as_tensor(rows[np.arange(len(rows)) ^ int(lanes[1]) // 4], operands[0].dtype)
    if "tanh" in ptx:
        return as_tensor(np.tanh(operands[0].handle.data), tl.float32)
    if "max.NaN" in ptx:
        x, y = operands
        return tl.maximum(tl.abs(x), tl.abs(y), tl.PropagateNan.ALL)
    if "bf16x2" in ptx:
        sums, before = operands[0], operands[1].to(tl.float32)
        after = (before + sums.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16)
        return sums - (after.to(tl.float32) - before).to(tl.bfloat16).to(tl.float32), after
    if "max.s32" in ptx:
        return tl.maximum(tl.maximum(operands[0], operands[1]), operands[2])
    if "min.s32" in ptx:
        return tl.minimum(tl.minimum(operands[0], operands[1]), operands[2])
    if "cvt.sat" in ptx:
        return as_tensor(np.nan_to_num(operands[0].handle.data).clip(0, 1), tl.float32)
    if "cvt.pack.sat.u8" in ptx:
        bits = np.nan_to_num(operands[0].handle.data).round().clip(0, 255)
        return as_tensor(bits.astype(np.uint8).view(np.int8), tl.int8)
    if "mul.f16x2" in ptx:
        return operands[0] * operands[1]
    if "f16x2" in ptx or "add.f16" in ptx:
        return half_arithmetic(ptx, [x.handle.data for x in operands], operands[0])
    if "0x5140" in ptx:
        low, high = (x.handle.data.astype(np.uint16) for x in operands)
        return as_tensor((low | high << 8).view(np.float16), tl.float16)
    return operands[0]  # packing, which changes no number


def permuted_bytes(selector, low, high):
    """Neighbours along the last axis share a word."""
    words = [np.ascontiguousarray(x.handle.data).view(np.uint8).reshape(-1, 4) for x in (low, high)]
    picked = np.hstack(words).take([int(digit) for digit in reversed(selector)], 1)
    return as_tensor(picked.view(np.float16).reshape(low.handle.data.shape), tl.float16)


def half_arithmetic(ptx, operands, first):
    """On words that hold two fp16. Of every four FP8 numbers, the first gives the word."""
    if "e4m3x2" in ptx:
        pairs = widened(first).astype(np.float16).reshape(len(operands[0]), -1, 2, 2).sum(2)
        words = np.zeros(operands[0].shape, np.int32)
        words[:, ::4] = pairs.view(np.int32)[..., 0]
        return as_tensor(words, tl.int32)
    halves = [np.ascontiguousarray(x)[..., None].view(np.float16) for x in operands]
    if len(halves) == 2:
        return as_tensor((halves[0] + halves[1]).view(np.int32)[..., 0], tl.int32)
    return as_tensor(halves[0].sum(-1).astype(np.float32), tl.float32)


def reduce(tiles, axis, combine):
    def parts(tile):
        return [as_tensor(part, tile.dtype) for part in np.moveaxis(tile.handle.data, axis, 0)]

    if isinstance(tiles, tl.tensor):
        return functools.reduce(combine, parts(tiles))
    steps = zip(*map(parts, tiles), strict=True)
    return functools.reduce(lambda so_far, more: combine(*so_far, *more), steps)


class Gluon:
    """Stands in for `gluon.language`: Triton's own language, with layouts ignored."""

    def __init__(self, machine):
        self.warp_specialize = machine.warp_specialize
        self.inline_asm_elementwise = machine.inline_asm

    def __getattr__(self, name):
        if name.endswith("Layout"):
            return lambda *_: None
        return {
            "allocate_shared_memory": allocate,
            "arange": lambda start, stop, _: tl.arange(start, _number(stop)),
            "convert_layout": lambda x, *_, **__: x,
            "num_warps": lambda: None,
            "reduce": reduce,
            "to_tensor": lambda x: tl.cast(x, tl.int32),
            "zeros": lambda shape, dtype, _: tl.zeros([_number(n) for n in shape], dtype),
        }.get(name) or getattr(tl, name)


@contextmanager
def modelled():
    machine = Machine()
    machine.MBarrierLayout = lambda: None
    stand_ins = {
        "gl": Gluon(machine),
        "mbarrier": machine,
        "tma": machine,
        "async_copy": machine,
        "async_load": machine.async_load,
        "fence_async_shared": lambda: None,
        "reinterpret": reinterpret,
    }
    for name in ("accumulator", "operand", "lane", "swizzled", "team", "pair"):
        stand_ins[f"{name}_layout"] = lambda *_: None
    for name in ("tma_load", "tma_store", "tma_add", "warpgroup_mma", "warpgroup_mma_wait"):
        stand_ins[name] = getattr(machine, name)
    with ExitStack() as stack:
        stack.enter_context(patch.object(tl.block_type, "layout", None, create=True))
        for module in _modules():
            names = vars(module)
            numbers = {n: x.value for n, x in names.items() if isinstance(x, tl.constexpr)}
            stack.enter_context(patch.multiple(module, create=True, **stand_ins, **numbers))
        yield


def _modules():
    found = (pkgutil.iter_modules(x.__path__, f"{x.__name__}.") for x in (gluon, hopper))
    names = [module.name for package in found for module in package]
    return [importlib.import_module(name) for name in names if not name.endswith("compat")]


class ModelledExecutable(interpreter.InterpretedExecutable):
    def __init__(self, plan):
        _modules()  # before the language is patched
        super().__init__(plan)

    def _launch(self, stage, skeleton, extents, args, hooks):
        if not stage.tensor_maps:
            super()._launch(stage, skeleton, extents, args, hooks)
            return
        maps = [TensorMap(each, extents[each.buffer]) for each in stage.tensor_maps.values()]
        with modelled():
            run_grid(skeleton, stage.programs, args, maps, hooks)
