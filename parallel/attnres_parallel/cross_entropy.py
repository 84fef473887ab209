"""The loss over logits that tensor parallelism splits by vocabulary. Shapes: T tokens, V this rank's words.

The logits are the largest tensor of a step. Forward reads them, backward overwrites them with their gradient, and
no float32 copy of them is kept.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.fusion import fusable
from attnres_parallel.groups import all_reduce


def token_losses(logits: Tensor, labels: Tensor, group: ProcessGroup) -> Tensor:
    """[T, V] and [T] -> [T], in float32."""
    losses: Tensor = _CrossEntropy.apply(logits, labels, group)
    return losses


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, group: ProcessGroup) -> Tensor:
        columns = labels - group.rank() * logits.shape[1]
        largest, total, chosen = _row_statistics(logits, columns)
        overall = all_reduce(largest.clone(), group, dist.ReduceOp.MAX)
        total, chosen = all_reduce(torch.stack([total * (largest - overall).exp(), chosen]), group)
        ctx.save_for_backward(logits, columns, overall, total)
        return torch.log(total).add_(overall - chosen)

    @staticmethod
    def backward(ctx: Any, loss_gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, columns, largest, total = ctx.saved_tensors
        _overwrite_with_gradient(logits, columns, largest, total, loss_gradients.contiguous())
        return logits.detach(), None, None


@fusable()
def _row_statistics(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The largest logit, the sum of exponentials below it, and the label's logit if this rank has it."""
    wide, nearest = logits.float(), columns.clamp(0, logits.shape[1] - 1)
    largest = wide.amax(1, keepdim=True)
    total = (wide - largest).exp_().sum(1, keepdim=True)
    chosen = logits.gather(1, nearest.unsqueeze(1)).squeeze(1).float().where(nearest == columns, 0.0)
    return largest.squeeze(1), total.squeeze(1), chosen


@fusable()
def _overwrite_with_gradient(logits: Tensor, columns: Tensor, largest: Tensor, total: Tensor, scale: Tensor) -> None:
    # In place throughout, so that the uncompiled form needs little more memory.
    softmax = logits.float().sub_(largest.unsqueeze(1)).exp_().div_(total.unsqueeze(1))
    is_label = torch.arange(logits.shape[1], device=logits.device) == columns.unsqueeze(1)
    logits.copy_(softmax.sub_(is_label.to(torch.int8)).mul_(scale.unsqueeze(1)))
