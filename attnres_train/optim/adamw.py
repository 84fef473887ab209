"""AdamW over one owned range, as a single fused call."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_train.optim.config import OptimConfig


class AdamW:
    """Adam with decoupled weight decay, for all that Muon does not take."""

    def __init__(self, owned: OptimizerShard, config: OptimConfig) -> None:
        self.owned = owned
        self._config = config
        self.state = {name: torch.zeros_like(owned.master) for name in ("adam_mean", "adam_square")}
        self._spans = _spans_by_rate(owned, config.embedding_lr_multiplier)

    def step(self, lr: Tensor, clip_divisor: Tensor, earlier_updates: Tensor) -> None:
        for span, factor in self._spans:
            self._step(span, lr if factor == 1 else lr * factor, clip_divisor, earlier_updates)

    def _step(self, span: slice, lr: Tensor, clip_divisor: Tensor, earlier_updates: Tensor) -> None:
        owned, config = self.owned, self._config
        adamw(
            [owned.master[span]],
            [owned.owned_gradients[span]],
            [self.state["adam_mean"][span]],
            [self.state["adam_square"][span]],
            max_exp_avg_sqs=[],
            state_steps=[earlier_updates.clone()],  # it counts this one in
            grad_scale=clip_divisor,
            fused=True,
            amsgrad=False,
            beta1=config.beta1,
            beta2=config.beta2,
            lr=lr,
            weight_decay=owned.weight_decay(config.weight_decay),
            eps=config.eps,
            maximize=False,
        )


def _spans_by_rate(owned: OptimizerShard, embedding_factor: float) -> list[tuple[slice, float]]:
    pieces = [piece for piece in owned.pieces if piece.logical.name == "embedding"]
    if embedding_factor == 1 or not pieces:
        return [(slice(None), 1.0)]
    ends = pairwise([0, pieces[0].offset, pieces[-1].stop, len(owned.master)])
    return [
        (slice(*pair), factor) for pair, factor in zip(ends, (1, embedding_factor, 1), strict=True) if pair[0] < pair[1]
    ]
