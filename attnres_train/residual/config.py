"""The `residual` section of the configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from attnres_parallel.errors import require
from attnres_train.config.typed import Count, NonNegative, Positive


@dataclass(frozen=True)
class ResidualConfig:
    """One schema for all schemes, so that an experiment's block size survives `residual=prenorm`."""

    name: str = "block"
    """The [scheme](residuals.md), a file in `residual/schemes/`. Set by the group."""
    block_size: Count = 4
    """In sublayers, for `block`. Aim at about 8 blocks."""
    kernels: Literal["auto", "triton", "torch"] = "auto"
    """Of the [depth read](kernels.md)."""
    weighting: Literal["softmax", "sigmoid"] = "softmax"
    """This and the rest are [AttnRes's options](residuals.md#options-of-attnres)."""
    query: Literal["learned", "input", "none"] = "learned"
    """Where the logits over depth come from."""
    key_norm: bool = True
    """Normalise each source before it meets the query."""
    heads: Count = 1
    """Groups of channels with depth weights of their own."""
    window: Count | None = None
    """Read only the embedding and this many newest blocks."""
    logit_scale: Positive = 1.0
    """Multiplies the logits over depth."""
    query_lr_multiplier: NonNegative = 1.0
    """Multiplies the depth queries' learning rate."""

    def __post_init__(self) -> None:
        names = sorted(path.stem for path in Path(__file__).with_name("schemes").glob("[!_]*.py"))
        require(self.name in names, f"residual.name={self.name} must be one of: {', '.join(names)}.")
