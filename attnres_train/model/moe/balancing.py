"""Load balancing as in DeepSeek-V3: by a bias on each expert, and by a small aux loss on each sequence."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnres_parallel.runtime.collectives import all_reduce
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.moe.config import IDLE_LOAD, MoEConfig
from attnres_train.model.moe.router import Routing
from attnres_train.model.update_hook import ScaleRows, UpdateHook


class LoadBalancer(UpdateHook):
    """Serves the MoE layers, which report their `Routing`."""

    def __init__(self, sublayers: Sequence[Any], build: Builder) -> None:
        super().__init__(sublayers, build)
        self._config: MoEConfig = sublayers[0].options
        device = build.groups.device
        self._counts = torch.zeros(len(sublayers), self._config.experts, dtype=torch.int64, device=device)
        self._entropies = torch.zeros(len(sublayers), dtype=torch.float64, device=device)

    def begin_step(self) -> None:
        self._counts.zero_()
        self._entropies.zero_()

    def collect(self, reports: Mapping[int, Routing], aux: AuxOutputs) -> None:
        routings = list(reports.values())
        layers = slice(min(reports), max(reports) + 1)  # a stage's layers are neighbours
        counts = torch.stack([routing.counts for routing in routings])
        self._counts[layers].add_(counts[:, : self._config.experts])  # less a shared expert
        self._entropies[layers].add_(torch.stack([routing.entropy for routing in routings]))
        self._add_losses(routings, aux)

    def reduce(self) -> dict[str, Tensor]:
        loads = all_reduce(self._counts, self.groups.tp_cp_dp) / self._counts.float().mean(dim=1, keepdim=True)
        return {"expert_load_min": loads.min(), "expert_load_max": loads.max()}

    def after_update(self, scale_rows: ScaleRows) -> None:
        """Moves each bias one notch against its expert's load over the whole step."""
        for sublayer, counts in zip(self.sublayers, self._counts, strict=True):
            sublayer.router.bias += self._config.bias_rate * (counts.sum() - len(counts) * counts).sign()

    def by_sublayer(self) -> dict[str, dict[str, float]]:
        entropies = all_reduce(self._entropies.clone(), self.groups.tp_cp_dp)
        counts = self._counts.double()
        loads = counts / counts.mean(1, keepdim=True)
        biases = torch.stack([sublayer.router.bias for sublayer in self.sublayers]).double()
        figures = {
            "load_min": loads.amin(1),
            "load_max": loads.amax(1),
            "idle_experts": (loads < IDLE_LOAD).double().sum(1),
            "router_entropy": entropies * self._config.top_k / counts.sum(1),
            "bias_spread": biases.amax(1) - biases.amin(1),
        }
        names = [sublayer.name for sublayer in self.sublayers]
        rows = torch.stack(list(figures.values())).tolist()
        return {quantity: dict(zip(names, row, strict=True)) for quantity, row in zip(figures, rows, strict=True)}

    def _add_losses(self, routings: list[Routing], aux: AuxOutputs) -> None:
        """Before its weight, the balance loss of a sequence with even routing is 1 in each layer."""
        moe, sequence_group = self._config, self.groups.tp_cp
        length = len(routings[0].choices) * sequence_group.size() // len(routings[0].shares)
        # With the whole sequence's counts the loss is linear in the scores, so the ranks' shares add up.
        favoured = all_reduce(torch.stack([routing.favoured for routing in routings]), sequence_group)
        shares = torch.stack([routing.shares for routing in routings])
        summed = (favoured * shares).sum() * (moe.experts / (moe.top_k * length**2))
        aux.add_loss("balance_loss", summed, scale=moe.balance_weight / aux.step_sequences)
        if squares := [routing.z_loss for routing in routings if routing.z_loss is not None]:
            aux.add_loss("router_z_loss", torch.stack(squares).sum() / (aux.step_sequences * length), scale=moe.z_loss)
