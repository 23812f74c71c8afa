"""Random mods and biases in torch's own ops, with the extreme numbers drawn often."""

import math
import operator
from typing import NamedTuple

import torch

from tests.fuzz.extremes import FLOAT_MIN, extreme_integer, extreme_tensor

LONGEST = 200
INTEGER_TYPES = [torch.int32, torch.int32, torch.int64]
ORDERS = [operator.lt, operator.le, operator.gt, operator.ge]
BINARY = [
    *[operator.add, operator.sub] * 5,
    *(operator.mul, operator.and_, operator.xor, torch.minimum, torch.maximum),
]
UNARY = [
    *(torch.neg, torch.abs, torch.bitwise_not, *map(operator.methodcaller, ("long", "int"))),
    lambda x: x.to(torch.uint8).int(),
]
HIDING = [FLOAT_MIN, FLOAT_MIN, -1e9, -math.inf]


class Term(NamedTuple):
    """`function(*operands)`, whose operands may be terms, "b", "i" and "j"."""

    function: object
    operands: tuple

    def __call__(self, **indices):
        def value(x):
            return x(**indices) if isinstance(x, Term) else indices[x] if isinstance(x, str) else x

        return self.function(*map(value, self.operands))


def term(function, *operands):
    return Term(function, operands)


def _integer(random, depth, device):
    def table(dtype):
        return extreme_tensor(random, dtype, LONGEST).to(device)

    if depth <= 0:
        if random.random() < 0.7:
            return random.choice("ij")
        dtype = random.choice(INTEGER_TYPES)
        return term(operator.getitem, table(dtype), random.choice("bbbij"))
    x, number = _integer(random, depth - 1, device), extreme_integer(random, torch.int32)
    divisor = random.choice([1, 2, 7, 64, -3, 2**31 - 1])
    return random.choice(
        [
            *[term(random.choice(BINARY), x, _integer(random, depth - 2, device))] * 4,
            *[term(random.choice([operator.add, operator.sub, operator.mul]), x, number)] * 2,
            term(
                operator.add,
                term(operator.methodcaller("long"), x),
                extreme_integer(random, torch.int64),
            ),
            term(random.choice([operator.floordiv, operator.mod, torch.fmod]), x, divisor),
            term(random.choice([operator.lshift, operator.rshift]), x, random.choice([1, 26, 31])),
            term(random.choice(UNARY), x),
        ]
    )


def _comparison(random, device):
    left, right = (_integer(random, random.randint(0, 2), device) for _ in range(2))
    if random.random() < 0.25:
        offset = float(extreme_integer(random, torch.int32))
        left, right = (
            term(operator.add, term(operator.methodcaller("float"), x), offset)
            for x in (left, right)
        )
    return term(random.choice([*ORDERS, *ORDERS, operator.eq, operator.ne]), left, right)


def random_mask(random, device):
    """Most comparisons of extreme numbers come out alike everywhere, so few of those are kept."""
    index = torch.arange(LONGEST, dtype=torch.int32, device=device)
    while True:
        mask = _comparison(random, device)
        shows = mask(b=index[:2, None, None], i=index[:, None], j=index)
        if shows.any() != shows.all() or random.random() < 0.1:
            break
    causal = term(operator.ge, "i", "j")
    return random.choice(
        [mask, mask, term(random.choice([operator.and_, operator.or_]), causal, mask)]
    )


def random_options(random, shape, device):
    """Arguments of `attention`, for scores of that shape."""
    mask, hides, number = (
        random_mask(random, device),
        random_mask(random, device),
        random.choice(HIDING),
    )
    scalar = random.choice([number, torch.tensor(number, device=device)])
    temperature = random.choice([1.0, 0.5, 3.0])

    def selecting(score, b, h, i, j):
        return torch.where(hides(b=b, i=i, j=j), scalar, score)

    def adding(score, b, h, i, j):
        return score + hides(b=b, i=i, j=j).float() * scalar / temperature

    options = {}
    if random.random() < 0.8:
        options["mask_mod"] = lambda b, h, i, j: mask(b=b, i=i, j=j)
    if random.random() < 0.4:
        options["score_mod"] = (
            selecting if number == -math.inf else random.choice([selecting, adding])
        )
    if random.random() < 0.4:
        generator = torch.Generator().manual_seed(random.randrange(2**32))
        sizes = [n if random.random() < 0.7 else 1 for n in shape]
        is_hidden = torch.rand(sizes, generator=generator) < random.choice([0.1, 0.9])
        bias = torch.randn(sizes, generator=generator).masked_fill(is_hidden, random.choice(HIDING))
        if random.random() < 0.3:
            bias.view(-1)[random.randrange(bias.numel())] = random.choice([math.nan, math.inf])
        options["attn_mask"] = bias.to(device).requires_grad_()
    return options
