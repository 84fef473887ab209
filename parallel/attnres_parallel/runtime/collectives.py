"""Differentiable exchanges that end before anything else runs. `async_collectives.py` has those that overlap."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.runtime import mcore
from attnres_parallel.runtime.waits import waiting_for


def all_gather_sequence(tokens: Tensor, group: ProcessGroup | None) -> Tensor:
    """Joins the parts of the sequence that the ranks hold."""
    if group is None or group.size() == 1:
        return tokens
    return mcore.gather_from_sequence_parallel_region(tokens, group=group)


def reduce_scatter_sequence(tokens: Tensor, group: ProcessGroup | None) -> Tensor:
    """Sums over the ranks, and leaves each its own part of the sequence."""
    if group is None or group.size() == 1:
        return tokens
    return mcore.reduce_scatter_to_sequence_parallel_region(tokens, group=group)


def all_to_all(
    tokens: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """All-to-all along the first axis: `sent[r]` rows go to rank r, or equally many to each."""
    return mcore.all_to_all(group, tokens, received, sent)


def all_reduce(tensor: Tensor, group: ProcessGroup, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """It works in place. A group of one rank is never used, so that NCCL spends no memory on it."""
    if group.size() > 1:
        with waiting_for("a sum"):
            dist.all_reduce(tensor, op, group)
    return tensor
