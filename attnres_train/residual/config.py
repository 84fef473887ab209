from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from attnres_parallel.errors import require
from attnres_train.config.typed import Count, NonNegative, Positive


@dataclass(frozen=True)
class ResidualConfig:
    """One schema for all schemes, so that an experiment's block size survives `residual=prenorm`."""

    name: str = "block"  # a file in schemes/
    block_size: Count = 4  # in sublayers
    kernels: Literal["auto", "triton", "torch"] = "auto"
    # AttnRes's options.
    weighting: Literal["softmax", "sigmoid"] = "softmax"
    query: Literal["learned", "input", "none"] = "learned"
    key_norm: bool = True
    heads: Count = 1
    window: Count | None = None
    logit_scale: Positive = 1.0
    query_lr_multiplier: NonNegative = 1.0

    def __post_init__(self) -> None:
        names = sorted(path.stem for path in Path(__file__).with_name("schemes").glob("[!_]*.py"))
        require(self.name in names, f"residual.name={self.name} must be one of: {', '.join(names)}.")
