"""When `eval.tasks` are scored."""

from typing import Any, Protocol

from attnres_train.checkpoint.progress import Progress
from attnres_train.monitor.monitor import Monitor
from attnres_train.monitor.run_folder import task_scores
from attnres_train.training.callbacks.base import TrainerCallback, is_multiple
from attnres_train.training.callbacks.save import Save
from attnres_train.training.period import Period
from attnres_train.training.step import Step


class Scorer(Protocol):
    """Runs `eval.tasks`. All ranks call it together. It needs inference, which lies above this package."""

    def check(self, period: Period) -> None:
        """Raises InputError for tasks that cannot be run in this period or a later one."""

    def score(self, period: Period, progress: Progress) -> dict[str, Any]:
        """Scores that step's checkpoint. Returns a row for `evals.jsonl`: on the first rank, and unless it fails."""


class ScoreTasks(TrainerCallback):
    """Saves first, so that running out of memory for a second model loses no step."""

    def __init__(self, period: Period, progress: Progress, monitor: Monitor | None, scorer: Scorer, save: Save) -> None:
        self._period = period
        self._progress = progress
        self._monitor = monitor
        self._scorer = scorer
        self._save = save

    def on_start(self) -> None:
        """Scores the step that the run has resumed from, if a stop or a crash came before its scores."""
        if self._is_planned(self._progress.step):
            is_owed = self._monitor and self._monitor.lacks_scores_of(self._progress.step)
            if self._period.engine.groups.control.from_rank(0, is_owed):
                self._score()

    def after_step(self, step: Step) -> None:
        if self._is_planned(step.number) and (step.is_planned_end or not step.stop_reason):
            self._save.save(step, waits=True)
            step.metrics |= self._score()

    def _is_planned(self, number: int) -> bool:
        keys = self._period.config.eval
        is_time = number == self._period.recipe.config.train.last_step or is_multiple(number, keys.tasks_every)
        return bool(keys.tasks) and number > 0 and is_time

    def _score(self) -> dict[str, float]:
        row = self._scorer.score(self._period, self._progress)
        if row and self._monitor:
            self._monitor.report_scores(row)
        return task_scores(row)
