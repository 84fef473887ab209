"""The `optim` section of the configuration."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from attnres_parallel.runtime.errors import require
from attnres_train.config.traits import MayChange
from attnres_train.config.typed import BelowOne, Count, Fraction, FrozenDict, Natural, NonNegative, Positive, Width
from attnres_train.model.parametrisation import Parametrisation

MUON_ITERATIONS = 5
MUON_BATCH_ELEMENTS = 2**26  # of the matrices that are orthogonalised at once; bounds the scratch memory
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


@dataclass(frozen=True)
class OptimConfig:
    """The optimizer, and the learning-rate schedule."""

    name: Annotated[Literal["muon", "adamw", "custom"], MayChange.IN_NEW_RUN] = "muon"
    """The optimizer, which `optim=NAME` sets. With `muon`, AdamW still trains all but the hidden matrices."""
    lr: NonNegative = 3e-3
    """The peak learning rate, for Muon and AdamW alike."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay. Gains, biases and depth queries have none."""
    momentum: BelowOne = 0.95
    """Muon's Nesterov momentum."""
    muon_per_head: bool = False
    """[Orthogonalise each head's rows](model.md#the-step) of the queries, keys and values by themselves."""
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
    embedding_lr_multiplier: NonNegative = 1.0
    """A factor on the learning rate of the embedding, and so of a tied head."""
    mup_width: Annotated[Width | None, MayChange.IN_NEW_RUN] = None
    """Turns on [muP for the width](recipes.md#rates-that-transfer): a matrix with this many inputs gets `optim.lr` and
    `model.init_std`, and others get scaled ones."""
    mup_layers: Annotated[Count | None, MayChange.IN_NEW_RUN] = None
    """Turns it on for the depth: each sublayer's last matrix is scaled by this over `model.layers`."""
    schedule: Literal["cosine", "linear", "wsd", "constant", "inverse_sqrt"] = "cosine"
    """The learning-rate [schedule](recipes.md#the-learning-rate) after the warm-up. `wsd` is warm-up, stable, decay."""
    warmup_steps: Natural = 20
    """The number of steps in which the learning rate rises linearly to its peak."""
    warmup_tokens: Natural | None = None
    """The same in tokens, in place of `warmup_steps`."""
    decay_fraction: Fraction = 0.2
    """The share of the schedule in which `wsd` decays."""
    decay_steps: Natural | None = None
    """The same in steps, in place of `decay_fraction`."""
    decay_tokens: Natural | None = None
    """The same in tokens, in place of both."""
    decay_shape: Literal["linear", "cosine", "sqrt"] = "linear"
    """How `wsd` decays. `sqrt` is one minus the square root of its progress."""
    min_lr_ratio: Fraction = 0.1
    """The last step's learning rate, as a share of the peak."""
    _target_: Annotated[str | None, MayChange.IN_NEW_RUN] = None
    """[Your own optimizer](api.md#an-optimizer), as `my_module.MyClass`. It sets `optim.name=custom`."""
    arguments: dict[str, Any] = FrozenDict()  # noqa: RUF009
    """What that class is built with. Keys that stand beside `_target_` are moved here."""

    def __post_init__(self) -> None:
        require(self.name != "custom" or self._target_, "optim.name=custom needs optim._target_, your class. Set it.")
        require(
            self.embedding_lr_multiplier == 1 or not self._target_,
            "optim.embedding_lr_multiplier does not reach an optimizer of your own. Set it to 1.",
        )
        for key in ("decay_steps", "decay_tokens"):
            require(
                getattr(self, key) is None or self.schedule == "wsd",
                f"optim.{key} is for optim.schedule=wsd, not {self.schedule}. Set that, or optim.{key}=null.",
            )

    @property
    def parametrisation(self) -> Parametrisation:
        return Parametrisation(self.mup_width, self.mup_layers, self.name == "muon", self.muon_per_head)

    def learning_rate(
        self, step: float, steps: float, warmup: float | None = None, decay: float | None = None
    ) -> float:
        """Returns the rate of `step`, counted from 1, in a schedule of `steps`.

        `warmup` and `decay` replace the keys' lengths.
        """
        warmup = self.warmup_steps if warmup is None else warmup
        if step <= warmup:
            return self.lr * step / warmup
        if self.schedule == "inverse_sqrt":
            return self.lr * max(self.min_lr_ratio, math.sqrt(min(1, max(1, warmup) / step)))
        decay_start = warmup
        if self.schedule == "wsd":
            decay_start = max(warmup, steps * (1 - self.decay_fraction) if decay is None else steps - decay)
        if step <= decay_start or self.schedule == "constant":
            return self.lr
        left = _SHAPES[self.decay_shape if self.schedule == "wsd" else self.schedule](
            (step - decay_start) / (steps - decay_start)
        )
        return self.lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left)
