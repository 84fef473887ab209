"""When steps are traced."""

from contextlib import AbstractContextManager, nullcontext

from attnres_train.monitor.profiler import traced
from attnres_train.schema.config import Config
from attnres_train.training.callbacks.base import Part, TrainerCallback
from attnres_train.training.step import Step


class Profile(TrainerCallback):
    """Traces the steps of `profile.steps` on the ranks of `profile.ranks`."""

    def __init__(self, config: Config, rank: int) -> None:
        self._config = config
        self._rank = rank

    def around(self, part: Part, step: Step) -> AbstractContextManager[object]:
        chosen = self._config.profile
        if part == "step" and step.number in chosen.steps and self._rank in chosen.ranks:
            return traced(self._config, step.number, self._rank)
        return nullcontext()
