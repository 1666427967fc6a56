"""Randomness as a function of a key, so that nothing depends on what was drawn before."""

import xxhash

_MASK = 2**64 - 1
_ROUNDS = 6


def key(*parts: int | str) -> int:
    """A stable 64-bit hash. A sum would give (seed 1, step 2) the draws of (seed 2, step 1)."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def uniform(*parts: int | str) -> float:
    """A number in [0, 1)."""
    return (key(*parts) >> 11) / 2**53


def permute(index: int, size: int, secret: int) -> int:
    """Where `index` goes in the shuffle of `range(size)` that `secret` names.

    A Feistel network permutes the next power of four, and walking its cycle until it is back in
    range restricts it to `size`. No table is needed, whatever the size.
    """
    half = ((size - 1).bit_length() + 1) // 2
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (mix(right + ((secret + (turn << 40)) & _MASK)) & low)
        index = (left << half) | right
        if index < size:
            return index


def mix(value: int) -> int:
    """The finaliser of SplitMix64: each bit of the result depends on every bit of `value`."""
    value &= _MASK
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)
