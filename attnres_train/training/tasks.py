"""When `eval.tasks` are scored."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from attnres_train.checkpoint.progress import Progress
from attnres_train.monitor.monitor import Monitor
from attnres_train.monitor.run_folder import task_scores
from attnres_train.training.callbacks import Periodic, Save, Step, is_multiple
from attnres_train.training.leg import Leg


class Scorer(Protocol):
    """Runs `eval.tasks`. All ranks call it together. It needs inference, which lies above this package."""

    def check(self, leg: Leg) -> None:
        """Raises InputError for tasks that cannot be run in this leg or a later one."""

    def score(self, leg: Leg, progress: Progress) -> dict[str, Any]:
        """Of that step's checkpoint: a row for `evals.jsonl` on the first rank. Empty elsewhere, and on failure."""


@dataclass(frozen=True)
class ScoreTasks(Periodic):
    """Saves first, so that running out of memory for a second model loses no step."""

    may_be_slow: ClassVar = True
    scorer: Scorer
    save: Save
    monitor: Monitor | None  # on the first rank

    def is_due(self, step: Step) -> bool:
        return self._is_planned(step.progress.step) and (step.is_planned_end or not step.stop_reason)

    def run(self, step: Step) -> None:
        self.save.run(step)
        self.save.leg.saver.wait()
        step.metrics |= self._score(step.progress)

    def catch_up(self, progress: Progress) -> None:
        """On the step that the run has resumed from, if a stop or a crash came before its scores."""
        if self._is_planned(progress.step):
            is_owed = self.monitor and self.monitor.lacks_scores_of(progress.step)
            if self.save.leg.engine.groups.control.from_rank(0, is_owed):
                self._score(progress)

    def _is_planned(self, number: int) -> bool:
        leg = self.save.leg
        is_time = number == leg.recipe.config.train.last_step or is_multiple(number, leg.config.eval.tasks_every)
        return bool(leg.config.eval.tasks) and number > 0 and is_time

    def _score(self, progress: Progress) -> dict[str, float]:
        row = self.scorer.score(self.save.leg, progress)
        if row and self.monitor:
            self.monitor.report_scores(row)
        return task_scores(row)
