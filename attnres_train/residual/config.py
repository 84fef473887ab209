from dataclasses import dataclass
from typing import Literal

from attnres_train.config.typed import Count


@dataclass(frozen=True)
class ResidualConfig:
    """One schema for all schemes, so that an experiment's block size survives `residual=prenorm`."""

    name: Literal["block", "full", "prenorm"] = "block"
    block_size: Count = 4  # in sublayers
    kernels: Literal["auto", "triton", "torch"] = "auto"
