"""Random graphs of primitives."""

import math

import torch

from sdpa_graph import reduction_mode, reshape_mode
from tests.support.memory import DENSE, Layout
from tests.support.rig import Rig

SIZES = (1, 2, 3, 16, 33, 70)
UNARY = ("tanh", "sigmoid", "neg", "abs", "relu", "gelu", "softplus", "swish", "elu", "erf", "cos")
REDUCTIONS = ("ADD", "MAX", "MIN", "AMAX", "AVG", "NORM1", "NORM2")


class RandomGraph:
    """Each step keeps its result near 1 and is continuous, so a rounding error stays small."""

    def __init__(self, random, runner):
        self.random, self.rig, self.values = random, Rig(runner), {}
        self.g = self.rig.graph
        batch = random.choices((1, 2, 3), k=random.randint(0, 3))
        tensors = [self.input((*batch, *random.choices(SIZES, k=2)))]
        steps = [method for name, method in vars(RandomGraph).items() if name.startswith("add_")]
        for _ in range(random.randint(1, 10)):
            x = random.choice([*tensors, *[tensors[-1]] * 6])
            tensors.append(random.choice(steps)(self, x, tensors))
        for n, x in enumerate(tensors[1:]):
            if x is tensors[-1] or random.random() < 0.2:
                self.rig.output(f"y{n}", x, x.get_dim(), layout=self.layout(x.get_dim()))

    def layout(self, dim):
        order = tuple(self.random.sample(range(len(dim)), len(dim)))
        return self.random.choice([DENSE, DENSE, Layout(order, row_gap=3, is_aligned=False)])

    def input(self, dim, dtype=torch.float32, bound=0):
        name, generator = f"x{len(self.values)}", torch.Generator().manual_seed(len(self.values))
        noise = torch.randn(dim, generator=generator)
        self.values[name] = noise if dtype.is_floating_point else (noise * bound).round()
        return self.rig.input(name, dim, dtype, self.layout(dim))

    def partner(self, x, tensors):
        """A tensor that broadcasts to the dim of `x`."""
        dim = x.get_dim()
        alike = [other for other in tensors if other.get_dim() == dim]
        if alike and self.random.random() < 0.5:
            return self.random.choice(alike)
        return self.input([self.random.choice((1, size, size)) for size in dim])

    def reduced(self, x, mode, axes):
        dim = [1 if axis in axes else size for axis, size in enumerate(x.get_dim())]
        return self.g.reduction(x, reduction_mode[mode]).set_dim(dim)

    def add_unary(self, x, _):
        return getattr(self.g, self.random.choice(UNARY))(x)

    def add_binary(self, x, tensors):
        op = self.random.choice(("add", "sub", "mul", "max", "min"))
        return getattr(self.g, op)(x, self.g.tanh(self.partner(x, tensors)))

    def add_mask(self, x, tensors):
        i, j = self.g.gen_index(x, -2), self.g.gen_index(x, -1)
        keep = self.random.choice([j <= i, (i + j) % 3 < 1, abs(i - j) < 5, j // 16 <= i // 8])
        return self.g.binary_select(x, self.random.choice([0.0, self.partner(x, tensors)]), keep)

    def add_reduction(self, x, _):
        rank = len(x.get_dim())
        axes = self.random.sample(range(rank), self.random.randint(1, rank))
        total = self.reduced(x, self.random.choice(REDUCTIONS), axes)
        total = total * math.prod(x.get_dim()[axis] for axis in axes) ** -0.5
        return x - self.g.tanh(total) if self.random.random() < 0.5 else self.g.tanh(total)

    def add_matmul(self, x, _):
        *batch, rows, columns = x.get_dim()
        batch, size = [self.random.choice((1, n, n)) for n in batch], self.random.choice(SIZES)
        if self.random.random() < 0.3:
            return (self.input((*batch, size, rows)) @ x) * rows**-0.5
        return (x @ self.input((*batch, columns, size))) * columns**-0.5

    def add_attention(self, x, tensors):
        s = self.random.choice([self.add_mask, self.add_binary])(
            self.add_matmul(x, tensors), tensors
        )
        axes = [len(s.get_dim()) - self.random.choice((1, 1, 1, 2))]
        e = self.g.exp(s - self.reduced(s, "MAX", axes))
        tensors.append(e / self.reduced(e, "ADD", axes))
        return self.add_matmul(tensors[-1], tensors)

    def add_gradients(self, x, tensors):
        """One product, used up along both of its axes."""
        tensors.append(self.add_unary(self.add_matmul(x, tensors), tensors))
        tile = tensors[-1]
        tensors += [self.add_matmul(self.add_transpose(tile, tensors), tensors)]
        return self.add_matmul(tile, tensors) + self.reduced(tensors[-1], "AVG", range(8))

    def add_transpose(self, x, _):
        axes = list(range(len(x.get_dim())))
        swapped = [*axes[:-2], axes[-1], axes[-2]]
        return self.g.transpose(
            x, self.random.choice([swapped, self.random.sample(axes, len(axes))])
        )

    def add_slice(self, x, _):
        starts = (self.random.randrange(size) for size in x.get_dim())
        return self.g.slice(x, [slice(n, None, self.random.choice((1, 1, 2, -1))) for n in starts])

    def add_reshape(self, x, _):
        dim = self.random.sample(x.get_dim(), len(x.get_dim()))
        return self.g.reshape(x, reshape_mode=reshape_mode.LOGICAL).set_dim(dim)

    def add_gather(self, x, _):
        dim = x.get_dim()
        indices = [self.g.gen_index(x, axis) for axis in range(len(dim))]
        axis = self.random.randrange(len(dim))
        indices[axis] = self.input(dim[-self.random.randint(1, 2) :], torch.int32, bound=dim[axis])
        return x[tuple(indices)]
