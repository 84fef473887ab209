"""What sublayers give a step beside their output."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch import Tensor, nn


@dataclass
class AuxOutputs:
    """The losses and the reports of one stage's forward pass over one microbatch."""

    wants_logits: bool = False  # asks softmax attention to report its largest ones
    step_sequences: int = 1  # in the whole batch
    step_passes: int = 1  # how often the job runs each sublayer in a step: its microbatches, on each of its ranks
    losses: list[tuple[str, Tensor]] = field(default_factory=list)  # each is this pass's share of the step's term
    reports: dict[nn.Module, Any] = field(default_factory=dict)  # by sublayer, for its `UpdateHook`

    def add_loss(self, name: str, value: Tensor, scale: float | None = None) -> None:
        """Adds a term to the objective, which is logged under `name`.

        `value` is a scalar with its weight applied, such as a mean over the tokens that this call of `forward` has.
        The step averages it over microbatches and ranks, and adds up the sublayers that use the same name.
        With `scale`, the step adds `value * scale` from every call, in place of that average.
        """
        if not (isinstance(name, str) and name):
            raise ValueError(f"add_loss takes a name and then a value, but its name is {name!r}")
        if not (isinstance(value, Tensor) and value.numel() == 1):
            found = f"has the shape {list(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
            raise ValueError(f"add_loss needs a tensor of one number, but {name} {found}. Give a mean over the tokens")
        self.losses.append((name, value.reshape(()).float() * (1 / self.step_passes if scale is None else scale)))

    def fork(self) -> Self:
        """Returns empty outputs for a function that may be recomputed, whose second run must add nothing."""
        return replace(self, losses=[], reports={})

    def merge(self, other: Self) -> None:
        self.losses += other.losses
        self.reports |= other.reports
