"""A user's own optimizer. It says how values change, and sharding, clipping and checkpoints stay ours."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from attnres_parallel.roles import Role
from attnres_parallel.runtime.errors import require
from attnres_train.config.secrets import revealed
from attnres_train.config.targets import target_class
from attnres_train.optim.config import MUON_BATCH_ELEMENTS, OptimConfig

if TYPE_CHECKING:  # `plan` must not import megatron-core
    from attnres_parallel.params.matrices import Run
    from attnres_parallel.params.optimizer_shard import OptimizerShard


@dataclass(frozen=True)
class Owned:
    """This rank's elements of the parameters of one role. The tensors are flat, float32 and laid out alike."""

    role: Role
    weights: Tensor
    gradients: Tensor  # summed over the job, and clipped
    state: dict[str, Tensor]
    weight_decay: float  # `optim.weight_decay`, or 0 for gains, biases and queries
    # For `Role.MATRIX`: (f, flat values) -> flat values, where f maps whole matrices [matrices, rows, columns].
    map_matrices: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


class UpdateRule(ABC):
    """An optimizer. It is built with the keys beside `optim._target_`."""

    state_names: ClassVar[tuple[str, ...]] = ()  # each is a value for every weight, which starts at zero

    @abstractmethod
    def update(self, owned: Owned, lr: Tensor, step: Tensor) -> None:
        """Changes `owned.weights` and `owned.state` in place. `step` counts the updates from 1."""


def custom_rule(config: OptimConfig) -> UpdateRule:
    assert config._target_
    rule: UpdateRule = target_class("optim", config._target_, UpdateRule, config.arguments)(
        **revealed(config.arguments)
    )
    for name in rule.state_names:
        require(
            name.isidentifier() and name not in ("weight", "buffer", "fp8"),
            f"{config._target_} has the state {name!r}, which a checkpoint cannot hold under that name. Rename it.",
        )
    return rule


class CustomUpdate:
    """Applies the user's rule to one of a rank's shards."""

    def __init__(self, owned: OptimizerShard, config: OptimConfig, device: torch.device) -> None:
        self.owned = owned
        self._rule = custom_rule(config)
        self._decay = owned.weight_decay(config.weight_decay)
        self._matrices = owned.whole_matrices(MUON_BATCH_ELEMENTS) if owned.role is Role.MATRIX else None
        self._device = device
        self.state = {name: torch.zeros_like(owned.master) for name in self._rule.state_names}

    def step(self, lr: Tensor, clip_divisor: Tensor, earlier_updates: Tensor) -> None:
        owned = self.owned
        gradients = owned.owned_gradients.div_(clip_divisor)
        view = Owned(owned.role, owned.master, gradients, self.state, self._decay, self._map_matrices)
        self._rule.update(view, lr, earlier_updates + 1)

    def _map_matrices(self, function: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        if self._matrices is None:
            raise ValueError(f"map_matrices is for Role.MATRIX, not for {self.owned.role}. Check owned.role first.")

        def read(runs: list[Run]) -> Tensor:
            return torch.cat([values[:0], *(values[span] for span, _ in runs)]).to(self._device)

        results = torch.zeros_like(values)
        for runs, mapped in self._matrices.map(function, read):
            spans = [span for span, _ in runs]
            for span, part in zip(spans, mapped.split([s.stop - s.start for s in spans]) if spans else (), strict=True):
                results[span] = part
        return results
