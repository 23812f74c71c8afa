"""Writes element expressions as Triton source. Only numbers and sanitised names reach that text."""

import math
import re
from collections.abc import Iterable

from sdpa_graph.backends.triton.arguments import ArgumentTable
from sdpa_graph.backends.triton.pieces import Piece, long_pieces
from sdpa_graph.nodes.dtypes import FLOAT, INT8, INT32, DataType
from sdpa_graph.nodes.elements import (
    Address,
    Axis,
    Buffer,
    Fold,
    Load,
    PairLoad,
    Slot,
    Store,
    Update,
)
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.specs.spec import Results, flatten
from sdpa_graph.nodes.values import TRUE, ZERO, Constant, Parameter, Pointwise, Value, walk

_MAX_NESTED_LOADS = 16
_TYPES = {
    "fp32": "tl.float32",
    "fp16": "tl.float16",
    "bf16": "tl.bfloat16",
    "fp8e4nv": "tl.float8e4nv",
    "fp8e5": "tl.float8e5",
    "i8": "tl.int8",
    "i32": "tl.int32",
    "i64": "tl.int64",
    "u8": "tl.uint8",
    "u1": "tl.int1",
}


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


class Body:
    """Straight-line code: one assignment for each value. Long runs go to `callees`, if given."""

    def __init__(
        self,
        table: ArgumentTable,
        callees: list[str] | None,
        amax_bands: int = 1,
        has_ptx: bool = False,
    ) -> None:
        self._table = table
        self._callees = callees
        self._amax_bands = amax_bands
        self._has_ptx = has_ptx
        self._pieces: dict[Value, Piece] = {}
        self._lines: list[str] = []
        self._names: dict[Value | Buffer, str] = {}

    def lines(self, stores: Iterable[Value], results: Results) -> list[str]:
        writes = [write for write in stores if isinstance(write, Store)]
        roots = [*writes, *flatten(results)]
        self._pieces = {} if self._callees is None else long_pieces(roots)
        self._name_deep_loads(roots)
        for write in writes:
            self._store(write)
        if any(True for _ in flatten(results)):
            returned = self._results(results)
            self._lines.append(f"return {returned}")
        return self._lines or ["pass"]

    def load_ahead(self, roots: Iterable[Value]) -> None:
        for value in walk(roots):
            if isinstance(value, Load):
                self._name(value)

    def _name_deep_loads(self, roots: Iterable[Value]) -> None:
        """Naming a load names those in its address, and a long chain would exhaust the stack."""
        depths: dict[Value, int] = {}
        for value in walk(roots):
            depths[value] = max(map(depths.__getitem__, value.operands), default=0)
            depths[value] += isinstance(value, Load)
            if depths[value] > _MAX_NESTED_LOADS:
                self._name(value)
                depths[value] = 0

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
            return value in self._names or value in self._pieces or isinstance(value, Load)

        for value in walk([root], stop=is_leaf):
            if value not in self._names and value in self._pieces:
                self._call(self._pieces[value])
            elif value not in self._names:
                self._names[value] = self._define(value)
        return self._names[root]

    def _call(self, piece: Piece) -> None:
        assert self._callees is not None
        given = ", ".join(map(self._name, piece.inputs))
        name, body = f"piece_{len(self._callees)}", Body(self._table, None)
        body._names = {value: f"in{n}" for n, value in enumerate(piece.inputs)}
        head = f"@triton.jit(noinline=True)\ndef {name}({', '.join(body._names.values())}):"
        self._callees.append("\n".join([head, *indented(body.lines((), piece.outputs))]))
        results = self._assign(name, f"tl.map_elementwise({name}, {given})")
        self._names |= {value: f"{results}[{n}]" for n, value in enumerate(piece.outputs)}

    def _define(self, value: Value) -> str:
        match value:
            case Axis(name=name) | Slot(name=name):
                return name
            case Parameter():
                return self._argument(value)
            case Constant():
                return self._literal(value)
            case Address(buffer=buffer):
                return self._assign(buffer.name, self._address(value))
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
            case Fold(kind=kind, term=term, over=over, row=row):
                axis, restored = (0, "[None, :]") if over is row else (1, "[:, None]")
                text = kind.source.format(self._name(term), axis=axis)
                return self._assign(kind.name.lower(), text + restored)
            case Pointwise(op=Op.RANDOM_BITS, args=(key, Axis() as i, Axis() as j)):
                return self._assign(
                    "bits", f"philox.tile_bits({self._name(key)}, {i.name}, {j.name})"
                )
            case Pointwise(op=Op.ROUNDED, args=(Pointwise(op=Op.DIV | Op.SQRT as op, args=args),)):
                operands = ", ".join(self._name(arg) for arg in args)
                return self._assign("rounded", f"tl.{op.name.lower()}_rn({operands})")
            case Pointwise(op=Op.CAST, args=(x,)) if value.dtype is INT8 and x.dtype.is_float:
                function = "to_int8_by_ptx" if self._has_ptx and x.dtype is FLOAT else "to_int8"
                return self._assign("cast", f"lib.{function}({self._name(x)})")
            case Pointwise(op=Op.CAST, args=(x,)) if x.dtype is INT8 and value.dtype.is_float:
                return self._assign("cast", f"lib.from_int8({self._name(x)})")
            case Pointwise(op=Op.CAST, args=(x,)) if self._is_bytes(value.dtype):
                return self._assign("cast", self._converted(self._name(x), value.dtype))
            case Pointwise(op=Op.CAST, args=(x,)) if self._is_bytes(x.dtype):
                return self._assign("cast", f"lib.from_{x.dtype.name.lower()}({self._name(x)})")
            case Pointwise(op=op, args=args):
                names = [self._name(arg) for arg in args]
                if all(isinstance(arg, Constant) for arg in args):  # or Python would compute it
                    names[0] = self._assign(
                        "constant", f"tl.cast({names[0]}, {type_name(args[0].dtype)})"
                    )
                text = op.source.format(*names, dtype=type_name(value.dtype))
                return self._assign(op.name.lower(), text)
        raise TypeError(f"{type(value).__name__} is not an element expression")

    def _literal(self, value: Constant) -> str:
        number = value.number
        text = repr(number) if math.isfinite(number) else f'float("{number}")'
        # Triton gives a bare literal the type of the other operand, or else of its own size.
        is_subnormal = 0 < abs(number) < 2.0**-126
        if value.dtype is INT32 or (value.dtype is FLOAT and not is_subnormal):
            return f"({text})" if text.startswith("-") else text
        if value.dtype.is_float and value.dtype is not FLOAT:
            text = f"tl.cast({text}, tl.float32)"
        return self._assign("constant", self._converted(text, value.dtype))

    def _is_bytes(self, dtype: DataType) -> bool:
        return self._table.held_as(dtype) is not dtype

    def _converted(self, operand: str, dtype: DataType) -> str:
        if self._is_bytes(dtype):
            return f"lib.to_{dtype.name.lower()}({operand})"
        return f"tl.cast({operand}, {type_name(dtype)})"

    def _address(self, access: Load | Store) -> str:
        if isinstance(access, PairLoad):
            *row, pair = access.indices
            start = self._address(Load(access.buffer, (*row, ZERO), TRUE))
            return f"lib.as_pairs({start}) + {self._name(pair)}"
        offsets = self._table.offsets(access)
        return " + ".join([self._argument(access.buffer), *map(self._name, offsets)])

    def _store(self, write: Store) -> None:
        operands = [self._address(write), self._name(write.value)]
        if write.mask is not TRUE:
            operands.append(self._name(write.mask))
        function = {
            Update.SET: "tl.store({})",
            Update.ADD: 'tl.atomic_add({}, sem="relaxed")'
            if write.mask is TRUE
            else "lib.atomic_add({})",
            Update.AMAX: f"lib.atomic_amax({{}}, {self._amax_bands})",
        }[write.update]
        self._lines.append(function.format(", ".join(operands)))


def type_name(dtype: DataType) -> str:
    return _TYPES[dtype.triton_name]
