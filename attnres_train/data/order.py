"""The order of samples, computed where it is needed and never stored.

Each source is read in a fresh permutation for every epoch, from a place of its own. Neither the layout, a longer
run nor a change of weights can therefore repeat or drop a sample. Checkpoints hold only the places, so the
functions below are part of their format.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence

_ROUNDS = 8
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its fractional part, in 64 bits


def source_at(position: int, bounds: Sequence[float]) -> int:
    """`bounds` are the running sums of the weights. Multiples of the golden ratio fill any step range evenly."""
    fraction = ((position + 1) * _GOLDEN_RATIO % 2**64 >> 12) / 2**52
    return bisect_right(bounds, fraction * bounds[-1])


def sample_at(position: int, samples: int, seed: str) -> int:
    epoch, index = divmod(position, samples)
    return _permuted(index, samples, f"{seed}/{epoch}", is_inverse=False)


def position_of(sample: int, samples: int, epoch: int, seed: str) -> int:
    """Where `sample_at` gives that sample, counted from the start of the epoch."""
    return _permuted(sample, samples, f"{seed}/{epoch}", is_inverse=True)


def _permuted(index: int, count: int, seed: str, is_inverse: bool) -> int:
    half_bits = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four. Walking on past values that are too large permutes the rest.
    # With its halves swapped and its rounds reversed, it undoes itself.
    direction = -1 if is_inverse else 1
    while True:
        left, right = (index >> half_bits, index & mask)[::direction]
        for round_ in range(_ROUNDS)[::direction]:
            digest = hashlib.blake2b(f"{seed}/{round_}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & mask)
        left, right = (left, right)[::direction]
        index = left << half_bits | right
        if index < count:
            return index
