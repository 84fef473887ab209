"""AdamW over one owned range, as a single fused call."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from attnres_parallel.holding import Holding
from attnres_parallel.roles import Role
from attnres_train.optim.config import OptimConfig


class AdamW:
    def __init__(self, arena: Holding, config: OptimConfig) -> None:
        self.arena, self._config = arena, config
        self.state = {name: torch.zeros_like(arena.master) for name in ("adam_mean", "adam_square")}

    def step(self, lr: Tensor, clip_divisor: Tensor, earlier_updates: Tensor) -> None:
        arena, config = self.arena, self._config
        adamw(
            [arena.master],
            [arena.owned_gradients],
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
            weight_decay=config.weight_decay if arena.role in (Role.MATRIX, Role.TABLE) else 0.0,
            eps=config.eps,
            maximize=False,
        )
