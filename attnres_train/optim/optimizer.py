"""The sharded optimizer: each rank updates what it owns, and the replicas get the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_parallel.params.sharding import Shard
from attnres_parallel.roles import Role
from attnres_train.optim.adamw import AdamW
from attnres_train.optim.config import OptimConfig
from attnres_train.optim.custom import CustomUpdate
from attnres_train.optim.muon import Muon


class Optimizer:
    """A distributed (ZeRO-1) optimizer, with Muon or AdamW for each of a rank's shards."""

    def __init__(
        self,
        optimizer_shards: Sequence[OptimizerShard],
        config: OptimConfig,
        query_lr_multiplier: float,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._optimizer_shards = optimizer_shards
        self._device = device
        self._clip_norm = config.clip_norm
        self._query_lr_multiplier = query_lr_multiplier
        self._rules = [_rule_for(owned, config, dtype, device) for owned in optimizer_shards]

    def step_numbers(self, lr: float, gradient_norm: float, earlier_updates: int) -> Tensor:
        """Returns all that changes from step to step.

        It lies on the device, so that a CUDA graph can replay the update.
        """
        clip_divisor = max(1.0, gradient_norm / self._clip_norm) if self._clip_norm else 1.0
        numbers = [lr, lr * self._query_lr_multiplier, clip_divisor, earlier_updates]
        return torch.tensor(numbers, dtype=torch.float32, device=self._device)

    def step(self, numbers: Tensor) -> None:
        """Changes the master weights, by the step's `step_numbers`. `all_gather_params` must follow."""
        for rule in self._rules:
            lr, query_lr, clip_divisor, earlier_updates = numbers.to(rule.owned.master.device)
            role_lr = query_lr if rule.owned.role is Role.QUERY else lr
            rule.step(role_lr * rule.owned.lr_scale, clip_divisor, earlier_updates)

    def scale_rows(self, scales: dict[str, Tensor]) -> None:
        """Multiplies the rows of the named master matrices and biases."""
        for owned in self._optimizer_shards:
            for shard in owned.shards(owned.master):
                if shard.name in scales:
                    shard.values.movedim(0, -1).mul_(scales[shard.name][shard.box[0]].to(shard.values.device))

    def shards(self, with_copies: bool) -> list[Shard]:
        """Views of the master weights and the state. Without copies, the job holds each value once."""
        return [
            shard
            for rule in self._rules
            if with_copies or not rule.owned.is_copy
            for kind, values in {"weight": rule.owned.master, **rule.state}.items()
            for shard in rule.owned.shards(values, prefix=f"{kind}/")
        ]


def _rule_for(
    owned: OptimizerShard, config: OptimConfig, dtype: torch.dtype, device: torch.device
) -> Muon | AdamW | CustomUpdate:
    if config._target_:
        return CustomUpdate(owned, config, device)
    if config.name == "muon" and owned.role is Role.MATRIX:
        return Muon(owned, config, dtype, device)
    return AdamW(owned, config)
