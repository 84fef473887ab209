"""Differentiable exchanges for tensor, context and expert parallelism.

Shapes: S positions, B sequences, N heads, D head width, T tokens, V vocabulary.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel import mcore
from attnres_parallel.groups import all_reduce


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


def token_losses(logits: Tensor, labels: Tensor, group: ProcessGroup) -> Tensor:
    """Cross entropy [T], in float32, of logits [T, V / ranks] split by vocabulary. It overwrites them."""
    losses: Tensor = _CrossEntropy.apply(logits, labels, group)
    return losses


class _CrossEntropy(torch.autograd.Function):
    """megatron-core's steps. Its own function for them reads a global group."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, group: ProcessGroup) -> Any:
        steps, words = mcore.VocabParallelCrossEntropy, logits.shape[-1]
        logits, largest = steps.calculate_logits_max(logits)
        all_reduce(largest, group, dist.ReduceOp.MAX)
        elsewhere, local_labels, chosen, total, exponentials = steps.calculate_predicted_logits(
            logits, labels, largest, group.rank() * words, (group.rank() + 1) * words
        )
        chosen, total = all_reduce(torch.stack([chosen, total]), group)
        softmax, losses = steps.calculate_cross_entropy_loss(exponentials, chosen, total)
        ctx.save_for_backward(softmax, elsewhere, local_labels)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor, None, None]:
        steps = mcore.VocabParallelCrossEntropy
        softmax, elsewhere, local_labels = ctx.saved_tensors
        flat, rows, here, gradients = steps.prepare_gradient_calculation_operands(softmax, elsewhere)
        return (
            steps.calculate_gradients(flat, rows, local_labels, here, gradients, loss_gradients),
            None,
            None,
        )
