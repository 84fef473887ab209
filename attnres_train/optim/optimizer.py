"""The sharded optimizer: each rank updates what it owns, and the replicas get the result."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnres_parallel.holding import Holding
from attnres_parallel.roles import Role
from attnres_parallel.sharding import Shard
from attnres_train.config.schema import Config
from attnres_train.optim.adamw import AdamW
from attnres_train.optim.muon import Muon


class Optimizer:
    def __init__(
        self,
        arenas: Sequence[Holding],
        publish: Callable[[], None],
        config: Config,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._arenas, self._publish, self._device = arenas, publish, device
        self._clip_norm, self._query_lr_multiplier = config.optim.clip_norm, config.residual.query_lr_multiplier
        self._rules = [
            Muon(arena, config.optim, dtype, device)
            if config.optim.name == "muon" and arena.role is Role.MATRIX
            else AdamW(arena, config.optim)
            for arena in arenas
        ]

    def step_numbers(self, lr: float, gradient_norm: float, earlier_updates: int) -> Tensor:
        """All that changes from step to step. It lies on the device, so that a CUDA graph can replay the update."""
        clip_divisor = max(1.0, gradient_norm / self._clip_norm) if self._clip_norm else 1.0
        numbers = [lr, lr * self._query_lr_multiplier, clip_divisor, earlier_updates]
        return torch.tensor(numbers, dtype=torch.float32, device=self._device)

    def step(self, numbers: Tensor) -> None:
        """Changes the master weights, by the step's `step_numbers`. `publish` must follow."""
        for rule in self._rules:
            lr, query_lr, clip_divisor, earlier_updates = numbers.to(rule.arena.master.device)
            rule.step(query_lr if rule.arena.role is Role.QUERY else lr, clip_divisor, earlier_updates)

    def scale_rows(self, scales: dict[str, Tensor]) -> None:
        """Of the named master matrices."""
        for arena in self._arenas:
            for shard in arena.shards(arena.master):
                if shard.name in scales:
                    shard.values.mul_(scales[shard.name][shard.box[0]].unsqueeze(1).to(shard.values.device))

    def publish(self) -> None:
        self._publish()

    def shards(self, with_copies: bool) -> list[Shard]:
        """Views of the master weights and the state. Without copies, the job holds each value once."""
        return [
            shard
            for rule in self._rules
            if with_copies or not rule.arena.is_copy
            for kind, values in {"weight": rule.arena.master, **rule.state}.items()
            for shard in rule.arena.shards(values, prefix=f"{kind}/")
        ]
