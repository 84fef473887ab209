"""What flows through depth, within a stage and between stages."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class DepthState:
    """The tensors that `Carried` describes: finished blocks by number, and those still changing."""

    blocks: dict[int, Tensor] = field(default_factory=dict)
    live: tuple[Tensor, ...] = ()
