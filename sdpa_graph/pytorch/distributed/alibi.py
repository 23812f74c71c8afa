"""ALiBi's slopes as a tensor, for calls that see only some of the heads or the positions."""

import torch


def standard_slopes(heads: int, device: torch.device) -> torch.Tensor:
    """Those that an attention node gives to this many heads."""
    power = 1
    while 2 * power <= heads:
        power *= 2
    h = torch.arange(heads, device=device, dtype=torch.float32)
    return torch.exp2(torch.where(h < power, 2 * (h + 1), 2 * (h - power) + 1) * (-4 / power))
