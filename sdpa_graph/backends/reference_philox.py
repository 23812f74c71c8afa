"""The kernels' random bits in torch. `triton.kernels.philox` says which bits a score gets."""

import torch

_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 7
_WORD = 2**32 - 1


def philox(key: torch.Tensor, *counter: torch.Tensor) -> list[torch.Tensor]:
    """Philox4x32-7. Each 32-bit word is held in an int64."""
    k0, k1 = key & _WORD, key >> 32 & _WORD
    c0, c1, c2, c3 = (word.long() & _WORD for word in counter)
    for _ in range(_ROUNDS):
        first, second = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c2 = (second >> 32 & _WORD) ^ c1 ^ k0, (first >> 32 & _WORD) ^ c3 ^ k1
        c1, c3 = second & _WORD, first & _WORD
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return [c0, c1, c2, c3]


def head_key(
    seed: torch.Tensor, offset: torch.Tensor, b: torch.Tensor, h: torch.Tensor
) -> torch.Tensor:
    low, high, *_ = philox(seed, offset, offset >> 32, b, h)
    return high << 32 | low


def bits(key: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
    zero = torch.zeros_like(key)
    w0, w1, w2, w3 = philox(key, i | 9, j | 9, zero, zero)
    is_left = j & 8 == 0
    word = torch.where(i & 8 == 0, torch.where(is_left, w0, w1), torch.where(is_left, w2, w3))
    turn = (i & 1) * 16 + (j & 1) * 8
    return (word >> turn | word << (32 - turn)).int()
