"""The `optim` section of the configuration."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from attnres_parallel.runtime.errors import require
from attnres_train.config.typed import BelowOne, Fraction, FrozenDict, Natural, NonNegative, Positive

MUON_ITERATIONS = 5
MUON_BATCH_ELEMENTS = 2**26  # of the matrices that are orthogonalised at once; bounds the scratch memory


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer, and the learning-rate schedule."""

    name: Literal["muon", "adamw", "custom"] = "muon"
    """The optimizer, which `optim=NAME` sets. With `muon`, AdamW still trains all but the hidden matrices."""
    lr: NonNegative = 3e-3
    """The peak learning rate, for Muon and AdamW alike."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Gains, biases and depth queries have none."""
    momentum: BelowOne = 0.95
    """Muon's Nesterov momentum."""
    beta1: BelowOne = 0.9
    """The decay of AdamW's first moment."""
    beta2: BelowOne = 0.95
    """The decay of AdamW's second moment."""
    eps: Positive = 1e-8
    """The epsilon in AdamW's denominator."""
    clip_norm: NonNegative = 1.0
    """Gradient clipping: the largest global L2 norm; 0 is off."""
    qk_clip: Positive | None = None
    """The attention logit above which [QK-clip](model.md#qk-clip) acts; 100 is usual."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """The learning-rate schedule after the warm-up. `wsd` is warm-up, stable, linear decay."""
    warmup_steps: Natural = 20
    """The number of steps in which the learning rate rises linearly to its peak."""
    decay_fraction: Fraction = 0.2
    """The share of `train.steps` in which `wsd` decays."""
    min_lr_ratio: Fraction = 0.1
    """The last step's learning rate, as a share of the peak."""
    _target_: str | None = None
    """[Your own optimizer](api.md#an-optimizer), as `my_module.MyClass`. It sets `optim.name=custom`."""
    arguments: dict[str, Any] = FrozenDict()  # noqa: RUF009
    """What that class is built with. Keys that stand beside `_target_` are moved here."""

    def __post_init__(self) -> None:
        require(self.name != "custom" or self._target_, "optim.name=custom needs optim._target_, your class. Set it.")

    def learning_rate(self, step: int, steps: int) -> float:
        """For `step`, counted from 1, of a run of `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        decay_start: float = self.warmup_steps
        if self.schedule == "wsd":
            decay_start = max(decay_start, steps * (1 - self.decay_fraction))
        if step <= decay_start:
            return self.lr
        progress = (step - decay_start) / (steps - decay_start)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.schedule == "cosine" else 1 - progress
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)
