"""Which example stands at each position of the endless sequence of epochs."""

import functools
from collections.abc import Callable

import numpy as np

from steadyrun.base.seeds import key

Order = Callable[[np.ndarray], np.ndarray]  # positions -> indices

_ROUNDS = 6
_BLOCK = 4096


def sequential(size: int) -> Order:
    return lambda positions: positions % size


def shuffled(size: int, seed: int, name: str, epoch: int | None = None) -> Order:
    """Each example once per epoch, in an order of that epoch's own; a short epoch ends early."""

    def order(positions: np.ndarray) -> np.ndarray:
        epochs, offsets = np.divmod(positions, min(epoch or size, size))
        return permute(offsets, size, _mix(epochs.astype(np.uint64) ^ np.uint64(key(seed, name))))

    return order


def weighted(weights: np.ndarray, seed: int, name: str) -> Order:
    """Independent draws, as a `WeightedRandomSampler` makes with replacement."""
    edges = np.cumsum(weights / weights.sum())

    def order(positions: np.ndarray) -> np.ndarray:
        bits = _mix(positions.astype(np.uint64) ^ np.uint64(key(seed, name)))
        return np.asarray(np.searchsorted(edges, (bits >> 11) / 2**53 * edges[-1], side="right"))

    return order


def by_blocks(order: Order) -> Callable[[range], np.ndarray]:
    """`order` for a span of positions, computed ahead in blocks to spread NumPy's overhead."""

    @functools.lru_cache(maxsize=2)
    def block(number: int) -> np.ndarray:
        return order(np.arange(number * _BLOCK, (number + 1) * _BLOCK))

    def indices(span: range) -> np.ndarray:
        first, offset = divmod(span.start, _BLOCK)
        blocks = [block(number) for number in range(first, (span.stop - 1) // _BLOCK + 1)]
        joined = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return joined[offset : offset + len(span)]

    return indices


def permute(indices: np.ndarray, size: int, secrets: np.ndarray) -> np.ndarray:
    """Where each index goes in the shuffle of `range(size)` that its secret names.

    A Feistel network permutes the next power of four, and walking its cycle until it is back in
    range restricts it to `size`. No table is needed, whatever the size.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    low = (1 << half) - 1
    result = indices.astype(np.uint64)
    walking = np.arange(len(result))
    while len(walking):
        left, right = result[walking] >> half, result[walking] & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_mix(right + secrets[walking] + (turn << 40)) & low)
        result[walking] = (left << half) | right
        walking = walking[result[walking] >= size]
    return result.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64: each bit of the result depends on every bit of the value."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = values ^ (values >> 31)
    return mixed
