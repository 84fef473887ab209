"""Initial weights depend on the seed and each tensor's global name, and never on the layout or the device."""

import hashlib
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from attnres_parallel.holding import Holding
from attnres_parallel.sharding import Logical


def initialise(arena: Holding, seed: int) -> None:
    """Fills the master weights that this rank owns."""
    for logical, pieces in groupby(arena.pieces, key=lambda piece: piece.logical):
        whole = _draw(logical, seed)
        for shard in (piece.shard(arena.master) for piece in pieces):
            shard.values.copy_(whole[shard.box])


def _draw(logical: Logical, seed: int) -> Tensor:
    # torch's CPU generator keeps 32 bits of a seed: among 20,000 matrices, two are alike once in 20 runs.
    digest = hashlib.sha256(f"{seed}/{logical.name}".encode()).digest()
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(digest)))
    noise = torch.from_numpy(generator.standard_normal(logical.shape, dtype=np.float32))
    return logical.draw(noise)
