"""AdamW over one owned range, as a single fused call."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_parallel.roles import Role
from attnres_train.optim.config import OptimConfig


class AdamW:
    """Adam with decoupled weight decay, for all that Muon does not take."""

    def __init__(self, owned: OptimizerShard, config: OptimConfig) -> None:
        self.owned = owned
        self._config = config
        self.state = {name: torch.zeros_like(owned.master) for name in ("adam_mean", "adam_square")}

    def step(self, lr: Tensor, clip_divisor: Tensor, earlier_updates: Tensor) -> None:
        owned, config = self.owned, self._config
        adamw(
            [owned.master],
            [owned.owned_gradients],
            [self.state["adam_mean"]],
            [self.state["adam_square"]],
            max_exp_avg_sqs=[],
            state_steps=[earlier_updates.clone()],  # it counts this one in
            grad_scale=clip_divisor,
            fused=True,
            amsgrad=False,
            beta1=config.beta1,
            beta2=config.beta2,
            lr=lr,
            weight_decay=config.weight_decay if owned.role in (Role.MATRIX, Role.TABLE) else 0.0,
            eps=config.eps,
            maximize=False,
        )
