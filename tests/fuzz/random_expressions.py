"""Random element expressions, full of extreme numbers, and what torch makes of them."""

import torch

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.nodes.dtypes import FLOAT, FP8_MAX, INT32, INT64, DataType
from sdpa_graph.nodes.elements import Load, load, runtime_axis, scratch
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.sizes import Tape, as_traced
from sdpa_graph.nodes.values import Constant, Parameter, apply, cast, constant, walk, where
from tests.fuzz.extremes import FLOATS, extreme_integer, extreme_tensor

EXTENTS = [23, 23, 31, 31, 70, 2**20, 2**22, 2**24 + 9, 2**30]
PARAMETER_TYPES = [INT32, INT32, INT64]
TABLE_SIZE = 7
COMPARISONS = [Op.LT, Op.LT, Op.LE, Op.LE, Op.EQ, Op.NE]
OTHER_INTEGER_OPS = [
    *(Op.MUL, Op.MIN, Op.MAX, Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT)
]
NARROW_FLOATS = [DataType.HALF, DataType.BFLOAT16, DataType.FP8_E4M3, DataType.FP8_E5M2]


class RandomExpressions:
    """The extents and the parameters are traced, as they are in a plan that serves many shapes."""

    def __init__(self, random):
        self.random = random
        self._tape = Tape(self._launch_numbers())
        rows, keys, *numbers = self._tape.inputs
        self.i, self.j = runtime_axis("i", rows), runtime_axis("j", keys)
        self._parameters = [
            Parameter(f"n{at}", number, PARAMETER_TYPES[at]) for at, number in enumerate(numbers)
        ]
        self._tables, self._value_of = {}, as_traced

    def _launch_numbers(self):
        numbers = [extreme_integer(self.random, torch_dtype(x)) for x in PARAMETER_TYPES]
        return [*self.random.choices(EXTENTS, k=2), *numbers]

    def relaunch(self):
        """Changes as many extents and parameters as the analyses so far say that they hold for."""
        numbers = [self._value_of(x) for x in self._tape.inputs]
        for at, number in enumerate(self._launch_numbers()):
            changed = [*numbers[:at], number, *numbers[at + 1 :]]
            numbers = changed if self._tape.replay(changed) else numbers
        self._value_of = self._tape.replay(numbers)

    def extent(self, axis):
        return self._value_of(axis.size)

    def _pick(self, *makers):
        return self.random.choice(makers)()

    def _loaded(self, dtype, *axes):
        """Of a head, or along one of the axes."""
        buffer = scratch("table", dtype, (TABLE_SIZE,))
        self._tables[buffer] = extreme_tensor(self.random, torch_dtype(dtype), TABLE_SIZE)
        return load(buffer, [self.random.choice(axes) % TABLE_SIZE if axes else constant(0)])

    def _number(self, dtype=None):
        dtype = dtype or self.random.choice(PARAMETER_TYPES)
        return constant(extreme_integer(self.random, torch_dtype(dtype)), dtype)

    def _fixed(self):
        dtype = self.random.choice(PARAMETER_TYPES)
        return self._pick(
            self._number,
            lambda: constant(self.random.randint(-3, 3)),
            lambda: self.random.choice(self._parameters),
            lambda: self._loaded(dtype),
            lambda: apply(Op.MAX, apply(Op.MIN, self._loaded(dtype), self.j.extent), 0),
        )

    def linear(self, depth):
        if depth <= 0:
            i, j = self.i, self.j
            return self._pick(
                lambda: i, lambda: j, lambda: self.random.choice([i, j]) // 4, *[self._fixed] * 2
            )
        x = self.linear(depth - self.random.randint(1, 2))
        return self._pick(
            *[lambda: x + self.linear(depth - 2), lambda: x - self.linear(depth - 2)] * 2,
            lambda: x + self._fixed(),
            lambda: x * self._number(x.dtype),
            lambda: apply(Op.SHIFT_LEFT, x, self.random.choice([0, 1, 26, 31, 32, -1])),
            lambda: apply(self.random.choice([Op.NEG, Op.BIT_NOT]), x),
            lambda: cast(x, INT64 if x.dtype is INT32 else INT32),
        )

    def integer(self, depth):
        if depth <= 0:
            dtype = self.random.choice([INT32, INT64, DataType.UINT8])
            return self._pick(
                lambda: self.linear(1), lambda: self._loaded(dtype, self.i, self.j) + 0
            )
        x = self.integer(depth - 1)
        return self._pick(
            lambda: apply(self.random.choice(OTHER_INTEGER_OPS), x, self.integer(depth - 2)),
            lambda: apply(self.random.choice([Op.MIN, Op.MAX]), self.linear(1), self.linear(1)),
            lambda: apply(self.random.choice([Op.ADD, Op.SUB]), x, self.integer(depth - 1)),
            lambda: apply(Op.MOD, x, self.random.choice([1, 3, 2**31 - 1])),
            lambda: abs(x),
            lambda: cast(cast(x, self.random.choice([DataType.UINT8, INT32, INT64])), x.dtype),
            lambda: where(self.condition(depth - 2), x, self.integer(depth - 2)),
            lambda: cast(self.condition(depth - 2), INT32),
        )

    def float_sum(self, depth):
        if depth <= 0:
            return self._pick(
                *[lambda: cast(self.linear(0), FLOAT)] * 4,
                lambda: cast(self.integer(0), FLOAT),
                lambda: constant(self.random.choice(FLOATS)),
            )
        op = self.random.choice([Op.ADD, Op.SUB])
        return apply(op, self.float_sum(depth - 1), self.float_sum(depth - 2))

    def real(self, depth):
        if depth <= 0:
            return self._pick(
                lambda: self.float_sum(0),
                lambda: constant(self.random.choice(FLOATS)),
                lambda: self._loaded(FLOAT, self.i, self.j),
                lambda: cast(self._loaded(self.random.choice(NARROW_FLOATS[:2]), self.j), FLOAT),
            )
        x, narrow = self.real(depth - 1), self.random.choice(NARROW_FLOATS)
        op = self.random.choice([Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MIN, Op.MAX])
        return self._pick(
            *[lambda: apply(op, *self.random.sample([x, self.real(depth - 2)], 2))] * 3,
            lambda: apply(op, x, self.random.choice([0.0, -0.0, 1.0])),
            lambda: apply(self.random.choice([Op.NEG, Op.ABS, Op.EXP, Op.RSQRT]), x),
            lambda: cast(cast(cast(cast(x, narrow), FLOAT), narrow), FLOAT),
            lambda: where(self.condition(depth - 2), x, self.random.choice([0.0, -torch.inf])),
        )

    def condition(self, depth):
        if depth <= 0:
            side = self.random.choice(
                [*[self.linear] * 5, self.float_sum, self.float_sum, self.integer, self.real]
            )
            left, right = (side(self.random.randint(0, 2) + min(depth, 0)) for _ in range(2))
            return apply(self.random.choice(COMPARISONS), left, right)
        x = self.condition(depth - 1)
        return self._pick(
            lambda: x,
            lambda: ~x,
            lambda: x & self.condition(depth - 1),
            lambda: x | self.condition(depth - 1),
        )

    def by_torch(self, root, known):
        """`known` has tensors for the axes and the slots."""
        found = dict(known)
        for value in walk([root], stop=known.__contains__):
            if value not in found:
                found[value] = self._step(value, [found[x] for x in value.operands])
        return found[root]

    def _step(self, value, operands):
        dtype = torch_dtype(value.dtype)
        if isinstance(value, Constant | Parameter):
            wide = torch.float64 if value.dtype.is_float else torch.int64
            return torch.tensor([[self._value_of(value.number)]], dtype=wide).to(dtype)
        if isinstance(value, Load):
            return self._tables[value.buffer][operands[0].long()]
        if value.op is not Op.CAST:
            return getattr(torch, value.op.torch_name)(*operands)
        limit = FP8_MAX.get(value.dtype)
        return (operands[0].clamp(-limit, limit) if limit else operands[0]).to(dtype)
