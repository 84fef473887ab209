"""The order of samples: a fresh permutation for every epoch, computed where it is needed and never stored.

It depends on the seed and the number of samples alone, so lengthening a run or changing its layout keeps it.
Checkpoints hold only a position in this order. The function below is therefore part of their format.
"""

import hashlib

_ROUNDS = 8


def sample_at(position: int, samples: int, seed: int) -> int:
    epoch, index = divmod(position, samples)
    half_bits = max(1, ((samples - 1).bit_length() + 1) // 2)
    mask = (1 << half_bits) - 1
    # A Feistel network permutes a power of four. Walking on past values that are too large permutes the rest.
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(_ROUNDS):
            digest = hashlib.blake2b(f"{seed}/{epoch}/{round_}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & mask)
        index = left << half_bits | right
        if index < samples:
            return index
