"""What a residual scheme owes the model and the pipeline. Every tensor here is [tokens, hidden]."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_train.residual.config import ResidualConfig

if TYPE_CHECKING:
    from attnres_train.model.builder import Builder

# (a sublayer's number, its normalised input) -> its output
RunSublayer = Callable[[int, Tensor], Tensor]


class Scheme(nn.Module, ABC):
    """One stage's part of a scheme. It owns the state that flows through depth, and the pre-norms.

    *Reads* are numbered like the sublayers that they feed. The one after the last sublayer feeds the head.
    """

    vectors_per_read = 1  # parameters of the hidden width

    def __init__(self, config: ResidualConfig, reads: Sequence[int], build: Builder) -> None:
        super().__init__()
        self.config, self.sublayers, self.eps = config, build.model.sublayers, build.model.norm_eps
        self.norms = nn.ParameterDict(
            {str(read): build.gain(f"{build.model.read_name(read)}.norm", build.model.hidden) for read in reads}
        )

    @staticmethod
    @abstractmethod
    def carried(config: ResidualConfig, sublayers: int, depth: int) -> Carried:
        """Describes the state after `depth` of the model's `sublayers`, for the pipeline's plan."""

    def starts_segment(self, sublayer: int) -> bool:
        """Whether `advance` must begin anew here. Stages and recomputation may make it do so anywhere."""
        return False

    @abstractmethod
    def start(self, embedding: Tensor) -> DepthState: ...

    @abstractmethod
    def advance(self, state: DepthState, segment: range, run: RunSublayer) -> DepthState: ...

    @abstractmethod
    def finish(self, state: DepthState) -> Tensor:
        """The head's normalised input."""
