"""Initial weights depend on the seed and each tensor's global name, and never on the layout or the device."""

import hashlib
from collections.abc import Collection
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_parallel.params.sharding import LogicalTensor


def initialise(owned: OptimizerShard, seed: int, only: Collection[str] | None = None) -> None:
    """Fills the master weights that this rank owns, or `only` those of these names."""
    for logical, pieces in groupby(owned.pieces, key=lambda piece: piece.logical):
        if only is not None and logical.name not in only:
            continue
        whole = _draw(logical, seed)
        for shard in (piece.shard(owned.master) for piece in pieces):
            shard.values.copy_(whole[shard.box])


def _draw(logical: LogicalTensor, seed: int) -> Tensor:
    # torch's CPU generator keeps 32 bits of a seed: among 20,000 matrices, two are alike once in 20 runs.
    digest = hashlib.sha256(f"{seed}/{logical.name}".encode()).digest()
    generator = np.random.Generator(np.random.PCG64(int.from_bytes(digest)))
    noise = torch.from_numpy(generator.standard_normal(logical.shape, dtype=np.float32))
    return logical.initializer(noise)
