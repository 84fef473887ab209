"""Sums what the stages report over the microbatches of one batch, and then over the ranks."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.groups import Groups
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.moe.router import Router
from attnres_train.model.sublayer import AuxOutputs
from attnres_train.schema.config import Config


class StepStats:
    """The losses, expert loads and attention logits of one batch."""

    def __init__(
        self, config: Config, groups: Groups, routers: Sequence[Router], attentions: Sequence[SoftmaxAttention]
    ) -> None:
        self._config = config
        self._groups = groups
        self._routers = routers
        self._attentions = attentions
        self.loss_sum, self.aux_loss = torch.zeros(2, dtype=torch.float64, device=groups.device)
        self.counts = torch.zeros(len(routers), config.model.moe.experts, dtype=torch.int64, device=groups.device)
        self.logits = torch.full((len(attentions), config.model.heads), -torch.inf, device=groups.device)

    def add(self, aux: AuxOutputs, loss_sum: Tensor | None, aux_loss: Tensor | None = None) -> None:
        """Of one stage and microbatch."""
        if aux.routings:  # a stage's routers are neighbours
            first = self._routers.index(next(iter(aux.routings)))
            counts = torch.stack([routing.counts for routing in aux.routings.values()])
            self.counts[first : first + len(counts)].add_(counts[:, : self.counts.shape[1]])  # less a shared expert
        if aux_loss is not None:
            self.aux_loss.add_(aux_loss.detach(), alpha=1 / self._config.train.global_batch)
        for attention, logits in aux.largest_logits.items():
            self.logits[self._attentions.index(attention), attention.own_heads].clamp_(min=logits)
        if loss_sum is not None and self._groups.tp.rank() == 0:  # its peers have the same sum
            self.loss_sum += loss_sum.detach()

    def reduce_expert_counts(self) -> tuple[float, float] | None:
        """Returns the idlest and the busiest expert of any layer, against an even share."""
        extremes = torch.full((2,), -torch.inf, device=self._groups.device)
        if self._routers:
            loads = all_reduce(self.counts, self._groups.tp_cp_dp) / self.counts.float().mean(dim=1, keepdim=True)
            extremes = torch.stack([-loads.min(), loads.max()])
        negated_least, most = all_reduce(extremes, self._groups.pp, dist.ReduceOp.MAX).tolist()
        return (-negated_least, most) if most > 0 else None

    def reduce_logits(self) -> float | None:
        """Returns the largest of any layer."""
        largest = torch.full((), -torch.inf, device=self._groups.device)
        if self._attentions:
            largest = all_reduce(self.logits, self._groups.tp_cp_dp, dist.ReduceOp.MAX).max()
        overall = all_reduce(largest, self._groups.pp, dist.ReduceOp.MAX).item()
        return None if overall == -torch.inf else overall
