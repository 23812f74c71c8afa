"""Random bits from Philox4x32-7. They depend on a score's coordinates, and never on its tile.

One call serves 16 scores: rows r, r + 1, r + 8 and r + 9 of the same four columns. A thread holds
8 of those whether its tile has queries or keys down the side. Bit 3 of the row and of the column
pick one of the four words. Bit 0 of each picks how many bytes it is rotated by.
"""

import triton
import triton.language as tl

# The fewest that pass the BigCrush tests.
_ROUNDS = tl.constexpr(7)
_SHARED_BITS = tl.constexpr(9)


@triton.jit
def head_key(seed: tl.tensor, offset: tl.tensor, b: tl.tensor, h: tl.tensor) -> tl.tensor:
    low, high, _, _ = tl.philox(
        seed, offset.to(tl.int32), (offset >> 32).to(tl.int32), b, h, _ROUNDS
    )
    return (high.to(tl.int64) << 32) | low.to(tl.int64)


@triton.jit
def _words(key: tl.tensor, i: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, ...]:
    """`tl.philox`, with one wide multiplication where that has a high and a low one."""
    k0, k1 = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    c0, c1 = (i | _SHARED_BITS).to(tl.uint32), (j | _SHARED_BITS).to(tl.uint32)
    c2, c3 = c0 * 0, c0 * 0
    for _ in tl.static_range(_ROUNDS):
        first, second = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c1 = (second >> 32).to(tl.uint32) ^ c1 ^ k0, second.to(tl.uint32)
        c2, c3 = (first >> 32).to(tl.uint32) ^ c3 ^ k1, first.to(tl.uint32)
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


@triton.jit
def rotation(i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return ((i & 1) * 16 + (j & 1) * 8).to(tl.uint32)


@triton.jit
def rotated(word: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The other bytes only break a tie, which makes a probability exact to 32 bits and not 8."""
    steps = rotation(i, j)
    return ((word >> steps) | (word << ((32 - steps) & 31))).to(tl.int32)


@triton.jit
def bits(key: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """For any indices, at one call an element."""
    i, j = tl.cast(i, tl.int32), tl.cast(j, tl.int32)
    w0, w1, w2, w3 = _words(key, i, j)
    is_left = (j & 8) == 0
    return rotated(
        tl.where((i & 8) == 0, tl.where(is_left, w0, w1), tl.where(is_left, w2, w3)), i, j
    )


@triton.jit
def _leaders(tile: tl.tensor) -> tl.tensor:
    """The first of each 8 elements that a thread holds and that share a call."""
    eights = tile.reshape([tile.shape[0] // 16, 2, 8, tile.shape[1] // 16, 2, 4, 2])
    fours, _ = eights.permute((0, 2, 3, 5, 1, 4, 6)).split()
    twos, _ = fours.split()
    first, _ = twos.split()
    return first


@triton.jit
def tile_words(key: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """Each element's word, for consecutive indices that start at multiples of 16."""
    all_i, all_j = i + 0 * j, j + 0 * i
    w0, w1, w2, w3 = _words(key, _leaders(all_i), _leaders(all_j))
    if i.shape[0] == 1:  # keys run down the side
        w1, w2 = w2, w1
    fours = tl.join(tl.join(w0, w2), tl.join(w1, w3))
    return tl.join(fours, fours).permute((0, 4, 1, 2, 5, 3, 6)).reshape(all_i.shape)


@triton.jit
def tile_bits(key: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """`bits` for two of a kernel's own indices."""
    shape: tl.constexpr = (i + j).shape
    if len(i.shape) + len(j.shape) < 4:
        return bits(key, i, j)
    elif shape[0] < 16 or shape[1] < 16:
        return bits(key, i, j)
    else:
        return rotated(tile_words(key, i, j), i, j)
