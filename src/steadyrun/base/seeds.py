"""Randomness as a function of a key, so that nothing depends on what was drawn before."""

import xxhash


def key(*parts: int | str) -> int:
    """A stable 64-bit hash. A sum would give (seed 1, step 2) the draws of (seed 2, step 1)."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode())


def uniform(*parts: int | str) -> float:
    """A number in [0, 1)."""
    return (key(*parts) >> 11) / 2**53
