"""The sharded optimizer: each rank updates what it owns, and the replicas get the result."""

from collections.abc import Sequence

from torch import Tensor
from torch.profiler import record_function

from attnres_parallel.arena import Arena
from attnres_parallel.groups import Groups
from attnres_parallel.roles import Role
from attnres_parallel.sharding import Shard
from attnres_train.optim.adamw import AdamW
from attnres_train.optim.config import OptimConfig
from attnres_train.optim.muon import Muon


class Optimizer:
    def __init__(
        self, arenas: Sequence[Arena], config: OptimConfig, query_lr_multiplier: float, groups: Groups
    ) -> None:
        self._arenas, self._clip_norm, self._query_lr_multiplier = arenas, config.clip_norm, query_lr_multiplier
        self._rules = [
            Muon(arena, config, groups.tensor)
            if config.name == "muon" and arena.role is Role.MATRIX
            else AdamW(arena, config)
            for arena in arenas
            if arena.pieces
        ]

    def step(self, lr: float, gradient_norm: float, earlier_updates: int) -> None:
        """Changes the master weights. `publish` must follow."""
        for rule in self._rules:
            if 0 < self._clip_norm < gradient_norm:
                rule.arena.owned_gradients.mul_(self._clip_norm / gradient_norm)
            rule.step(lr * (self._query_lr_multiplier if rule.arena.role is Role.QUERY else 1), earlier_updates)

    def scale_rows(self, scales: dict[str, Tensor]) -> None:
        """Of the named master matrices."""
        for arena in self._arenas:
            for shard in arena.shards(arena.master):
                if shard.name in scales:
                    shard.values.mul_(scales[shard.name][shard.box[0]].unsqueeze(1))

    def publish(self) -> None:
        with record_function("publish weights"):
            for broadcast in [broadcast for arena in self._arenas for broadcast in arena.publish()]:
                broadcast.wait()

    def shards(self, with_copies: bool) -> list[Shard]:
        """Views of the master weights and the state. Without copies, the job holds each value once."""
        return [
            shard
            for rule in self._rules
            if with_copies or not rule.arena.is_copy
            for kind, values in {"weight": rule.arena.master, **rule.state}.items()
            for shard in rule.arena.shards(values, prefix=f"{kind}/")
        ]
