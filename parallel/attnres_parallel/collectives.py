"""Differentiable exchanges for tensor, context and expert parallelism.

Shapes: S positions, B sequences, N heads, D head width.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel import mcore


def gather_rows(rows: Tensor, group: ProcessGroup | None) -> Tensor:
    """Joins the parts of the sequence that the ranks hold."""
    if group is None or group.size() == 1:
        return rows
    gathered: Tensor = mcore.gather_from_sequence_parallel_region(rows, group=group)
    return gathered


def scatter_row_sums(rows: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sums over the ranks, and leaves each its own part of the sequence."""
    if group is None or group.size() == 1:
        return rows
    scattered: Tensor = mcore.reduce_scatter_to_sequence_parallel_region(rows, group=group)
    return scattered


def exchange_rows(
    rows: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """All-to-all along the first axis: `sent[r]` rows go to rank r, or equally many to each."""
    exchanged: Tensor = mcore.all_to_all(group, rows, received, sent)
    return exchanged


def split_heads_join_sequence(tensors: list[Tensor], group: ProcessGroup) -> list[Tensor]:
    """[S / ranks, B, N, D] -> [S, B, N / ranks, D] for each tensor, in one exchange. N and D may differ."""
    by_rank = [tensor.unflatten(2, (group.size(), -1)).flatten(3).movedim(2, 0) for tensor in tensors]
    joined = exchange_rows(torch.cat(by_rank, dim=3), group).flatten(0, 1)
    parts = joined.split([tensor.shape[3] for tensor in by_rank], dim=2)
    return [part.unflatten(2, (-1, tensor.shape[3])) for part, tensor in zip(parts, tensors, strict=True)]


def split_sequence_join_heads(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """[S, B, N / ranks, D] -> [S / ranks, B, N, D]."""
    return exchange_rows(tensor.unflatten(0, (group.size(), -1)), group).movedim(0, 2).flatten(2, 3)
