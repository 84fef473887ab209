"""When checkpoints are written."""

import logging

from attnres_parallel.runtime.errors import InputError, RunError
from attnres_train.checkpoint.progress import Progress
from attnres_train.training.bad_steps import TooManyBadStepsError
from attnres_train.training.callbacks.base import TrainerCallback, is_multiple
from attnres_train.training.period import Period
from attnres_train.training.step import Step

log = logging.getLogger(__name__)

_FAILED_SAVE = "failed save"


class Save(TrainerCallback):
    """Saves every so many steps, at the end of a period or a start, and when a fault leaves the weights sound."""

    def __init__(self, period: Period, progress: Progress) -> None:
        self._period = period
        self._progress = progress
        self._is_owed = False
        self._saved_step = 0

    def flags(self) -> dict[str, bool]:
        return {_FAILED_SAVE: self._period.saver.has_failed}

    def after_step(self, step: Step) -> None:
        if _FAILED_SAVE in step.result.flags:
            self._saved_step = step.number  # another try would meet the same fault
            self._period.saver.check()
        keys = self._period.config.checkpoint
        self._is_owed |= is_multiple(step.number, keys.every) or is_multiple(step.number, keys.keep_every)
        # Weights that have just given a bad step must not push a good checkpoint out, so the save is put off.
        if step.is_last or step.ends_period or (self._is_owed and not step.was_skipped):
            with step.timing("save"):
                self.save(step, waits=step.is_last or step.ends_period or not keys.background)

    def on_error(self, error: Exception, latest: Step | None) -> None:
        self._period.use_long_timeout()
        try:
            if latest and not isinstance(error, TooManyBadStepsError):
                self.save(latest, waits=False)
            self._period.saver.wait()
        except (InputError, RunError) as failure:  # the first error is the one to raise
            log.warning(f"warning: the last checkpoint was not written. {failure}")

    def save(self, step: Step, waits: bool) -> None:
        """Does so once for each step."""
        self._period.use_long_timeout()
        if step.number != self._saved_step:
            self._is_owed = False
            self._saved_step = step.number
            keep = 0 if step.was_skipped else self._period.config.checkpoint.keep  # 0 keeps all
            self._period.saver.start(self._period.manifest(self._progress), keep, step.is_last)
        if waits:
            self._period.saver.wait()
