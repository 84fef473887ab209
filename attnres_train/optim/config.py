"""The `optim` section of the configuration."""

import math
from dataclasses import dataclass
from typing import Literal

from attnres_train.config.typed import BelowOne, Fraction, Natural, NonNegative, Positive

MUON_ITERATIONS = 5
MUON_BATCH_ELEMENTS = 2**26  # of the matrices that are orthogonalised at once; bounds the scratch memory


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["muon", "adamw"] = "muon"
    """Set by the group."""
    lr: NonNegative = 3e-3
    """The peak, for Muon and AdamW alike."""
    weight_decay: NonNegative = 0.1
    """Decoupled; not for gains and depth queries."""
    momentum: BelowOne = 0.95
    """Muon's."""
    beta1: BelowOne = 0.9
    """AdamW's."""
    beta2: BelowOne = 0.95
    """AdamW's."""
    eps: Positive = 1e-8
    """AdamW's."""
    clip_norm: NonNegative = 1.0
    """Of the whole gradient; 0 is off."""
    qk_clip: Positive | None = None
    """The attention logit above which [QK-clip](model.md#qk-clip) acts; 100 is usual."""
    schedule: Literal["cosine", "wsd"] = "cosine"
    """`wsd` is warm-up, stable, linear decay."""
    warmup_steps: Natural = 20
    """Linear."""
    decay_fraction: Fraction = 0.2
    """The share of `train.steps` in which `wsd` decays."""
    min_lr_ratio: Fraction = 0.1
    """The last step's rate, against the peak."""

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
