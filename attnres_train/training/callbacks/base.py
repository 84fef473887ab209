"""The interface of the trainer's own callbacks. A user's callback has the narrower one in `user_callback.py`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from attnres_train.training.step import Step

# The passes and the update lie within the step.
Part = Literal["step", "passes", "update"]


class TrainerCallback:
    """All ranks call each hook together, in the order of the trainer's list."""

    def on_start(self) -> None:
        """Runs before the first step of each start of the run."""

    def around(self, part: Part, step: Step) -> AbstractContextManager[object]:
        """Returns a context for that part of the step."""
        return nullcontext()

    def flags(self) -> dict[str, bool]:
        """Returns what this rank has to tell the others. `step.result.flags` then has those that any has raised."""
        return {}

    def after_step(self, step: Step) -> None:
        """Runs after each step, skipped ones too."""

    def on_error(self, error: Exception, latest: Step | None) -> None:
        """Runs when all ranks raise `error`. `latest` is the last step that this callback's period has finished."""

    def on_end(self) -> None:
        """Runs after the last step of a start that has finished or been stopped."""


def is_multiple(step: int, every: int) -> bool:
    """An interval of 0 means never."""
    return every > 0 and step % every == 0
