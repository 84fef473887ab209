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

_Run = list[Piece]  # matrices that lie back to back, so that one kernel serves all of a layer's experts


class Muon:
    def __init__(self, arena: Arena, config: OptimConfig, tensor_group: ProcessGroup) -> None:
        self.arena, self._config, self._tensor_group = arena, config, tensor_group
        self.state = {"muon_momentum": torch.zeros_like(arena.master)}
        alike = defaultdict(list)
        for piece in arena.pieces:
            alike[piece.logical.shape, piece.logical.split_axis].append(piece)
        self._batches: list[list[_Run]] = []
        for pieces in alike.values():
            size = max(tensor_group.size(), MUON_BATCH_ELEMENTS // math.prod(pieces[0].shape))
            self._batches += [_runs(pieces[first : first + size]) for first in range(0, len(pieces), size)]

    def step(self, lr: float, earlier_updates: int) -> None:
        arena, config, momentum = self.arena, self._config, self.state["muon_momentum"]
        torch.add(arena.owned_gradients, momentum, alpha=config.momentum, out=momentum)
        arena.master.mul_(1 - lr * config.weight_decay)
        for batch in self._batches:
            first, counts = batch[0][0], [len(run) for run in batch]
            directions = arena.weights.new_empty(sum(counts), *first.shape)
            for run, part in zip(batch, directions.split(counts), strict=True):
                gradients = self._view(arena.owned_gradients, run)
                torch.add(gradients, self._view(momentum, run), alpha=config.momentum, out=part)
            updates = self._orthogonalise_shards(directions, first.logical.split_axis)
            rate = lr * _ADAMW_RMS * math.sqrt(max(first.logical.shape))
            for run, part in zip(batch, updates.split(counts), strict=True):
                self._view(arena.master, run).sub_(part, alpha=rate)

    def _view(self, owned_values: Tensor, run: _Run) -> Tensor:
        origin = self.arena.owned.start
        return owned_values[run[0].offset - origin : run[-1].stop - origin].view(len(run), *run[0].shape)

    def _orthogonalise_shards(self, shards: Tensor, split_axis: int | None) -> Tensor:
        """Tensor-parallel ranks own the same matrices. They deal them out, so that each is done once."""
        group, ranks = self._tensor_group, self._tensor_group.size()
        if split_axis is None or ranks == 1:
            return orthogonalise(shards)
        dealt = [len(range(rank, len(shards), ranks)) for rank in range(ranks)]
        mine = [dealt[group.rank()]] * ranks
        whole = torch.cat(exchange_rows(shards, group, dealt, mine).split(mine), dim=1 + split_axis)
        parts = orthogonalise(whole).chunk(ranks, dim=1 + split_axis)
        return exchange_rows(torch.cat(parts), group, mine, dealt)


def _runs(pieces: list[Piece]) -> list[_Run]:
    runs: list[_Run] = []
    for piece in pieces:
        if runs and runs[-1][-1].stop == piece.offset:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def orthogonalise(matrices: Tensor) -> Tensor:
    """[M, R, C]. Newton-Schulz iteration, which brings every singular value near 1."""
    a, b, c = _COEFFICIENTS
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = torch.div(matrices, norms.clamp(min=1e-7), out=torch.empty_like(matrices))
    # The smaller Gram matrix is the cheaper one. Transposing a tall matrix for that would cost copies.
    is_wide = x.shape[1] <= x.shape[2]
    for _ in range(_ITERATIONS):
        gram = x @ x.mT if is_wide else x.mT @ x
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a) if is_wide else torch.baddbmm(x, x, polynomial, beta=a)
    return x
