"""The interface of a user's own callback."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from attnres_train.config import targets

if TYPE_CHECKING:
    from attnres_train.schema.config import Config


class TrainerView(Protocol):
    """What a callback may use of the trainer."""

    @property
    def step(self) -> int:
        """The number of steps taken, over all starts of the run. So it is 1 after the first."""

    @property
    def metrics(self) -> Mapping[str, float]:
        """The metrics of that step, with what earlier callbacks have logged. Timings differ between ranks."""

    @property
    def rank(self) -> int: ...

    @property
    def config(self) -> Config:
        """Every key, as an attribute: `config.optim.lr`."""

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds to this step's row in the run folder and in W&B. The first rank's values count."""

    def stop(self, reason: str = "") -> None:
        """Saves and stops after this step. One rank's call is enough."""


class Callback:
    """Every rank calls each hook. A step ends with validation, diagnostics, `callbacks`, logging, saving, tasks."""

    def on_start(self, trainer: TrainerView) -> None:
        """Runs before the first step of each start, once the weights and this callback's state are loaded."""

    def after_step(self, trainer: TrainerView) -> None:
        """Runs after each step, skipped ones too."""

    def on_end(self, trainer: TrainerView) -> None:
        """Runs after the last save of a start that has finished or been stopped."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what each checkpoint keeps for it, as values that JSON can hold. The first rank's counts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Runs on every rank, when the run resumes from a checkpoint that has a callback of this name."""


def callback_classes(config: Config) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Returns the class and the arguments of each callback, by its name."""
    found = {name: targets.split(section) for name, section in config.callbacks.items()}
    return {
        name: (targets.target_class(f"callbacks.{name}", target, Callback, arguments), arguments)
        for name, (target, arguments) in found.items()
    }
