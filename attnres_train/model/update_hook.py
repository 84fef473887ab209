"""How a kind of sublayer takes part in a step beyond its passes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder

# Multiplies the rows of the named master weights, on whichever ranks own them.
ScaleRows = Callable[[dict[str, Tensor]], None]


class UpdateHook(ABC):
    """Sums the reports of one rank's sublayers of a kind over a step, and adjusts them after the update.

    It serves all of them at once, so that its launches and collectives do not grow with the layers. `begin_step`,
    `collect` and `after_update` may be captured in CUDA graphs, so they work in place and never read a value back.
    """

    def __init__(self, sublayers: Sequence[Any], build: Builder) -> None:
        self.sublayers = sublayers
        self.groups = build.groups

    @abstractmethod
    def begin_step(self) -> None:
        """Clears its sums."""

    @abstractmethod
    def collect(self, reports: Mapping[int, Any], aux: AuxOutputs) -> None:
        """Takes the reports of one stage's forward pass, by their places in `sublayers`. It may add losses."""

    @abstractmethod
    def reduce(self) -> dict[str, Tensor]:
        """Joins its sums with those of the stage's other ranks, and returns metrics.

        The step logs the largest of any stage, or the smallest if the name ends in `_min`.
        """

    @abstractmethod
    def after_update(self, scale_rows: ScaleRows) -> None:
        """Runs after the optimizer, in the steps that are applied."""

    def by_sublayer(self) -> dict[str, dict[str, float]]:
        """Returns the last step's figures by quantity and sublayer. All ranks of the stage call it together."""
        return {}
