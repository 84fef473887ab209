"""Muon: Nesterov momentum, orthogonalised one whole logical matrix at a time.

Updates are scaled to AdamW's typical size, as in "Muon is Scalable for LLM Training", so that the two can
share a learning rate. Shapes: M matrices, R rows, C columns.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.arena import Arena, Piece
from attnres_parallel.collectives import exchange_rows
from attnres_train.optim.config import MUON_BATCH_ELEMENTS, OptimConfig

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2


class Muon:
    def __init__(self, arena: Arena, config: OptimConfig, tensor_group: ProcessGroup) -> None:
        self.arena, self._config, self._tensor_group = arena, config, tensor_group
        self.state = {"muon_momentum": torch.zeros_like(arena.master)}
        alike = defaultdict(list)
        for piece in arena.pieces:
            alike[piece.logical.shape, piece.logical.split_axis].append(piece)
        self._batches: list[list[Piece]] = []
        for pieces in alike.values():
            size = max(tensor_group.size(), MUON_BATCH_ELEMENTS // math.prod(pieces[0].shape))
            self._batches += [pieces[first : first + size] for first in range(0, len(pieces), size)]

    def step(self, lr: float, earlier_updates: int) -> None:
        """Overwrites the gradients."""
        arena, config = self.arena, self._config
        momentum = self.state["muon_momentum"].mul_(config.momentum).add_(arena.owned_gradients)
        directions = arena.owned_gradients.add_(momentum, alpha=config.momentum)
        arena.master.mul_(1 - lr * config.weight_decay)
        for batch in self._batches:
            logical = batch[0].logical
            shards = torch.stack([arena.view(directions, piece) for piece in batch]).to(arena.weights.dtype)
            updates = self._orthogonalise_shards(shards, logical.split_axis).float()
            masters = [arena.view(arena.master, piece) for piece in batch]
            torch._foreach_add_(masters, updates.unbind(), alpha=-lr * _ADAMW_RMS * math.sqrt(max(logical.shape)))

    def _orthogonalise_shards(self, shards: Tensor, split_axis: int | None) -> Tensor:
        """Tensor-parallel ranks own the same matrices. They deal them out, so that each is done once."""
        group, ranks = self._tensor_group, self._tensor_group.size()
        if split_axis is None or ranks == 1:
            return orthogonalise(shards).contiguous()
        dealt = [len(range(rank, len(shards), ranks)) for rank in range(ranks)]
        mine = [dealt[group.rank()]] * ranks
        whole = torch.cat(exchange_rows(shards, group, dealt, mine).split(mine), dim=1 + split_axis)
        parts = orthogonalise(whole).chunk(ranks, dim=1 + split_axis)
        return exchange_rows(torch.cat(parts), group, mine, dealt)


def orthogonalise(matrices: Tensor) -> Tensor:
    """[M, R, C]. Newton-Schulz iteration, which brings every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x: Tensor = (matrices / norms.clamp(min=1e-7)).to(matrices.dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
