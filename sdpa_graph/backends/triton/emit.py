"""Writes a stage's hooks as Triton source. Only numbers and sanitised names reach that text."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import INT32, INT64, DataType
from sdpa_graph.nodes.elements import Axis, Buffer, Fold, Load, Slot, Store, Update, is_per_head
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.plan import Hook, Results, Setting, Stage, flatten
from sdpa_graph.nodes.sizes import gcd
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.nodes.values import (
    TRUE,
    Constant,
    Parameter,
    Pointwise,
    Value,
    cast,
    constant,
    is_constant,
    walk,
)
from sdpa_graph.passes.simplify.identities import simplify

_HEADER = """\
import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels{family} import lib, philox
"""
_TYPES = {
    "fp32": "tl.float32",
    "fp16": "tl.float16",
    "bf16": "tl.bfloat16",
    "fp8e4nv": "tl.float8e4nv",
    "fp8e5": "tl.float8e5",
    "i32": "tl.int32",
    "i64": "tl.int64",
    "u8": "tl.uint8",
    "u1": "tl.int1",
}


@dataclass(frozen=True)
class Argument:
    """An entry of `args`: a buffer's address, a host scalar's value, or a parameter."""

    source: Buffer | Parameter
    multiple_of: int = 1

    @property
    def is_pointer(self) -> bool:
        return isinstance(self.source, Buffer) and not self.source.on_host

    @property
    def type(self) -> str:
        return "*" * self.is_pointer + self.source.dtype.triton_name


@dataclass(frozen=True)
class HookSource:
    text: str
    arguments: tuple[Argument, ...]


def emit(stage: Stage, target: Target) -> HookSource:
    table = _ArgumentTable()
    functions = [_function(hook, table) for hook in stage.hooks]
    # Three TF32 products are as good as fp32, and far quicker to compile and to run.
    precision = "tf32x3" if target.is_nvidia else "ieee"
    # Only the Hopper kernels fix which rows a warp holds.
    is_hopper = stage.skeleton.family == "hopper"
    settings = {"amax_bands": stage.warps if is_hopper else 1, **stage.settings}
    texts = {name: _setting(value) for name, value in settings.items()}
    texts["fp32_precision"] = repr(precision)
    lines = (f"{name} = tl.constexpr({text})" for name, text in texts.items())
    preamble = "\n".join([_HEADER.format(family=".hopper" * is_hopper), *lines])
    return HookSource("\n\n\n".join([preamble, *functions]) + "\n", table.arguments())


def _setting(value: Setting) -> str:
    return _type(value) if isinstance(value, DataType) else repr(value)


class _ArgumentTable:
    def __init__(self) -> None:
        self._positions: dict[Buffer | Parameter, int] = {}
        self._multiples: dict[Buffer | Parameter, int] = {}

    def position(self, source: Buffer | Parameter) -> int:
        return self._positions.setdefault(source, len(self._positions))

    def offsets(self, access: Load | Store) -> list[Value]:
        """In elements, and 64-bit if the buffer is large enough to need it.

        Those that vary along fewer axes come first. Added to the pointer in turn, they share most
        of the work, and a thread's neighbouring elements differ by a constant in the instruction.
        """
        buffer = access.buffer
        is_large = buffer.is_ragged or buffer.span_bytes // buffer.dtype.itemsize >= 2**31
        dtype = INT64 if is_large else INT32
        if not buffer.on_host:
            self._multiples[buffer] = min(buffer.alignment, VECTOR_BYTES)
        is_tile = not all(map(is_per_head, access.indices))
        lanes = min(buffer.alignment, VECTOR_BYTES) // buffer.dtype.itemsize
        is_matrix = sum(not is_per_head(x) for x in access.indices[-2:]) == 2
        offsets: dict[frozenset[Value], Value] = {}
        for axis, (index, step) in enumerate(zip(access.indices, buffer.strides, strict=True)):
            stride: Value = constant(1, dtype)
            if step != 1:
                stride = Parameter(f"{buffer.name}_stride_{axis}", step, dtype)
                # Only rows of features are read as vectors. Other strides change with the length.
                if 1 in buffer.strides and buffer.shape[-1] > 1 and is_tile:
                    self._multiples[stride] = int(gcd(step, lanes))
            elif is_matrix and isinstance(index, Axis) and isinstance(index.extent, Parameter):
                # A bias whose rows end with a whole vector is guarded a vector at a time.
                if lanes > self._multiples.get(index.extent, 1) and index.size % lanes == 0:
                    self._multiples[index.extent] = lanes
            axes = frozenset(x for x in index.axes if not is_per_head(x))
            offsets[axes] = offsets.get(axes, constant(0, dtype)) + cast(index, dtype) * stride
        ordered = (simplify(offsets[axes]) for axes in sorted(offsets, key=len))
        return [offset for offset in ordered if not is_constant(offset, 0)]

    def arguments(self) -> tuple[Argument, ...]:
        return tuple(Argument(source, self._multiples.get(source, 1)) for source in self._positions)


def _function(hook: Hook, table: _ArgumentTable) -> str:
    parameters = ["args", *hook.parameters]
    lines = _Body(table).lines(hook.stores, hook.results)
    if hook.interior is not None:
        parameters.append("EDGE: tl.constexpr")
        interior = _Body(table).lines((), hook.interior)
        lines = ["if EDGE:", *_indented(lines), "else:", *_indented(interior)]
    return "\n".join(
        ["@triton.jit", f"def {hook.name}({', '.join(parameters)}):", *_indented(lines)]
    )


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Body:
    """Straight-line code: one assignment for each value."""

    def __init__(self, table: _ArgumentTable) -> None:
        self._table = table
        self._lines: list[str] = []
        self._names: dict[Value | Buffer, str] = {}

    def lines(self, stores: Iterable[Store], results: Results) -> list[str]:
        for write in stores:
            self._store(write)
        if any(True for _ in flatten(results)):
            returned = self._results(results)
            self._lines.append(f"return {returned}")
        return self._lines or ["pass"]

    def _results(self, results: Results) -> str:
        if isinstance(results, Value):
            return self._name(results)
        parts = [self._results(result) for result in results]
        return f"({', '.join(parts)}{',' * (len(parts) == 1)})"

    def _assign(self, hint: str, text: str) -> str:
        # The number keeps a name apart from keywords, parameters and the other names.
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint)[:32].strip("_").lstrip("0123456789") or "x"
        name = f"{stem}_{len(self._lines)}"
        self._lines.append(f"{name} = {text}")
        return name

    def _argument(self, source: Buffer | Parameter) -> str:
        if source not in self._names:
            self._names[source] = self._assign(source.name, f"args[{self._table.position(source)}]")
        return self._names[source]

    def _name(self, root: Value) -> str:
        def is_leaf(value: Value) -> bool:
            return value in self._names or isinstance(value, Load)

        for value in walk([root], stop=is_leaf):
            if value not in self._names:
                self._names[value] = self._define(value)
        return self._names[root]

    def _define(self, value: Value) -> str:
        match value:
            case Axis(name=name) | Slot(name=name):
                return name
            case Parameter():
                return self._argument(value)
            case Constant():
                return self._literal(value)
            case Load(buffer=buffer) if buffer.on_host:
                return self._argument(buffer)
            case Load(buffer=buffer, mask=mask):
                guard = "" if mask is TRUE else f", {self._name(mask)}, 0.0"
                return self._assign(buffer.name, f"tl.load({self._address(value)}{guard})")
            case Store(value=term, update=Update.ADD, mask=mask):  # gives the sum before this term
                addition = (
                    f'{self._address(value)}, {self._name(term)}, {self._name(mask)}, "relaxed"'
                )
                return self._assign(value.buffer.name, f"tl.atomic_add({addition})")
            case Fold(kind=kind, term=term):
                return self._assign(kind.name.lower(), kind.source.format(self._name(term)))
            case Pointwise(op=Op.RANDOM_BITS, args=(key, Axis() as i, Axis() as j)):
                return self._assign(
                    "bits", f"philox.tile_bits({self._name(key)}, {i.name}, {j.name})"
                )
            case Pointwise(op=op, args=args):
                names = [self._name(arg) for arg in args]
                if all(isinstance(arg, Constant) for arg in args):  # or Python would compute it
                    names[0] = self._assign(
                        "constant", f"tl.cast({names[0]}, {_type(args[0].dtype)})"
                    )
                text = op.source.format(*names, dtype=_type(value.dtype))
                return self._assign(op.name.lower(), text)
        raise TypeError(f"{type(value).__name__} is not an element expression")

    def _literal(self, value: Constant) -> str:
        number = value.number
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        # Triton gives a bare literal the type of the other operand, or else of its own size.
        is_subnormal = 0 < abs(number) < 2.0**-126
        if value.dtype is INT32 or (value.dtype is DataType.FLOAT and not is_subnormal):
            return f"({text})" if text.startswith("-") else text
        if value.dtype.is_float and value.dtype is not DataType.FLOAT:
            text = f"tl.cast({text}, tl.float32)"
        return self._assign("constant", f"tl.cast({text}, {_type(value.dtype)})")

    def _address(self, access: Load | Store) -> str:
        offsets = self._table.offsets(access)
        return " + ".join([self._argument(access.buffer), *map(self._name, offsets)])

    def _store(self, write: Store) -> None:
        operands = [self._address(write), self._name(write.value)]
        if write.mask is not TRUE:
            operands.append(self._name(write.mask))
        function = {
            Update.SET: "tl.store({})",
            Update.ADD: "lib.atomic_add({})",
            Update.AMAX: "lib.atomic_amax({}, amax_bands)",
        }[write.update]
        self._lines.append(function.format(", ".join(operands)))


def _type(dtype: DataType) -> str:
    return _TYPES[dtype.triton_name]
