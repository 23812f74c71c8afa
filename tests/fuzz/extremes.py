"""Numbers at which arithmetic stops behaving as it does on paper."""

import math

import torch

FLOAT_MIN = torch.finfo(torch.float32).min
FLOATS = [
    *(0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 1e-30, 1e30, 2.0**24, 2.0**24 - 1, 2.0**31, -1e9),
    *(FLOAT_MIN, -FLOAT_MIN, math.inf, -math.inf, math.nan),
]


def extreme_integer(random, dtype):
    """Small, or else near a power of two or a limit of the type."""
    info = torch.iinfo(dtype)
    powers = [2**n for n in (7, 8, 20, 22, 23, 24, 25, 26, 28, 30, 31, 32, 53, 61, 62)]
    large = random.choice([sign * n for n in powers for sign in (1, -1) if n <= info.max])
    centre = random.choice([0, 0, large, large, info.min, info.max])
    nearby = centre + random.choice([0, 0, 1, -1, random.randint(-40, 40)])
    return min(max(nearby, info.min), info.max)


def extreme_tensor(random, dtype, size):
    """Few distinct numbers, so that some are equal."""
    if dtype.is_floating_point:
        numbers = random.choices(FLOATS, k=3)
    else:
        numbers = [extreme_integer(random, dtype) for _ in range(3)]
    return torch.tensor(
        random.choices(numbers, k=size), dtype=torch.float64 if dtype.is_floating_point else dtype
    ).to(dtype)
