"""Sums what the stages report over the microbatches of one batch, and then over the ranks."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.groups import Groups
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.moe.router import Router
from attnres_train.model.stage import Microbatch
from attnres_train.model.sublayer import AuxOutputs
from attnres_train.model.vocabulary import Losses
from attnres_train.schema.config import Config


class StepStats:
    """The losses, expert loads and attention logits of one batch."""

    def __init__(
        self,
        config: Config,
        groups: Groups,
        routers: Sequence[Router],
        attentions: Sequence[SoftmaxAttention],
        microbatches: Sequence[Microbatch],
    ) -> None:
        self._groups = groups
        self._routers = routers
        self._attentions = attentions
        zeros = partial(torch.zeros, dtype=torch.float64, device=groups.device)
        rows, depths, _ = microbatches[0].labels.shape
        self.loss_sums = zeros(len(microbatches), 2, depths, rows)  # each as `Losses.sums`
        self.aux_loss, self.router_z_loss = zeros(2)
        self.entropies = zeros(len(routers))
        self.counts = torch.zeros(len(routers), config.model.moe.experts, dtype=torch.int64, device=groups.device)
        self.logits = torch.full((len(attentions), config.model.heads), -torch.inf, device=groups.device)

    def add(self, aux: AuxOutputs) -> None:
        """Of one stage and microbatch."""
        if routings := list(aux.routings.values()):  # a stage's routers are neighbours
            first = self._routers.index(next(iter(aux.routings)))
            own = slice(first, first + len(routings))
            counts = torch.stack([routing.counts for routing in routings])
            self.counts[own].add_(counts[:, : self.counts.shape[1]])  # less a shared expert
            self.entropies[own].add_(torch.stack([routing.entropy for routing in routings]))
        for attention, logits in aux.largest_logits.items():
            self.logits[self._attentions.index(attention), attention.own_heads].clamp_(min=logits)

    def add_losses(self, microbatch: int, losses: Losses | None) -> None:
        if losses and self._groups.tp.rank() == 0:  # its peers have the same sums
            self.loss_sums[microbatch] = losses.sums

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
