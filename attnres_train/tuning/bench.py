"""Takes trials within the search's time, checks their numbers, and keeps them for a search that starts again."""

import logging
import math
import statistics
import time
from dataclasses import replace
from datetime import timedelta

from attnres_parallel.runtime.errors import InputError
from attnres_train.monitor.console import format_bytes
from attnres_train.planning.measured import Measured
from attnres_train.planning.memory import USABLE
from attnres_train.planning.stage_keys import PlannedPeriod, periods_of
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe
from attnres_train.tuning.folder import SearchFolder
from attnres_train.tuning.setting import Setting
from attnres_train.tuning.supervisor import Supervisor
from attnres_train.tuning.verdicts import TOLERANCES, Trial, disagreement
from attnres_train.tuning.worker import Failure, Task

log = logging.getLogger(__name__)

# A trial hangs if it is silent for this many times what others needed, and at least for these seconds.
_SLOWER = 10
_LEAST_STEP_PATIENCE, _LEAST_START_PATIENCE, _LEAST_COMPILER_PATIENCE = 10.0, 30.0, 120.0


class Clock:
    """The search's time."""

    def __init__(self, minutes: float, started: float) -> None:
        self._started = started
        self.deadline = started + 60 * minutes

    def __str__(self) -> str:
        used, whole = (timedelta(seconds=round(end - self._started)) for end in (time.monotonic(), self.deadline))
        return f"[{used} of {whole}]"


class OutOfTimeError(Exception):
    """The next trial would not end within the search's time."""


class Bench:
    """Runs a setting's steps in one stage of the recipe."""

    def __init__(
        self, config: Config, measured: Measured, supervisor: Supervisor, folder: SearchFolder, clock: Clock
    ) -> None:
        self.config = config
        self.plain: dict[str, Trial] = {}  # by stage, the trial that the others must agree with
        self.taken: list[Trial] = []  # by this start of the search, in order, whether run or reused
        self._measured = measured
        self._supervisor = supervisor
        self._folder = folder
        self._clock = clock
        folder.trials[:] = [trial for trial in folder.trials if trial.status != "out of time"]
        self._earlier = list(folder.trials)

    def period_under(self, setting: Setting, period: PlannedPeriod) -> PlannedPeriod:
        (found,) = (
            candidate
            for candidate in periods_of(Recipe(setting.applied_to(self.config)))
            if candidate.number == period.number
        )
        return found

    def take(
        self, setting: Setting, period: PlannedPeriod, change: str, to_beat: float = math.inf, is_needed: bool = False
    ) -> Trial:
        """A trial that `is_needed` runs whatever the time."""
        trial = Trial(period.name, change, setting.keys_in(period.number))
        earlier = next(
            (stored for stored in self._earlier if (stored.stage, stored.keys) == (trial.stage, trial.keys)), None
        )
        if earlier:
            self._earlier = [stored for stored in self._earlier if stored is not earlier]
            trial = earlier
        else:
            self._run(trial, setting, period, to_beat, math.inf if is_needed else self._clock.deadline)
            self._folder.trials.append(trial)
            self._folder.save()
        self.taken.append(trial)
        place = f" in {period.place}" if self.config.stages else ""
        origin = " (from the earlier start)" if earlier else ""
        log.info(f"{self._clock} {len(self.taken)}. {change}{place}: {_describe(trial)}{origin}")
        if trial.status == "out of time":
            raise OutOfTimeError
        return trial

    def _run(self, trial: Trial, setting: Setting, period: PlannedPeriod, to_beat: float, deadline: float) -> None:
        good = [taken for taken in self.taken if taken.stage == period.name and taken.timed_steps]
        started = time.monotonic()
        if good and started + min(taken.wall_seconds for taken in good) > deadline:
            raise OutOfTimeError
        try:
            config = setting.applied_to(self.config)
            Recipe(config).check_layout(self._measured.world)
        except InputError as error:
            trial.status, trial.cause = "refused", str(error)
            return
        start_patience, step_patience = self._patience(setting, good)
        period_config = self.period_under(setting, period).config
        job_config = replace(period_config, run=replace(period_config.run, check_links=False))
        arguments = (replace(config, run=job_config.run), period.number, step_patience, to_beat)
        outcome = self._supervisor.run(
            Task("attnres_train.tuning.trial:take_steps", job_config, arguments, start_patience), deadline
        )
        trial.wall_seconds = time.monotonic() - started
        if isinstance(outcome, Failure):
            trial.status, trial.cause, trial.details = outcome.status, outcome.cause, outcome.details
            return
        vars(trial).update(outcome.value)
        trial.step_seconds = statistics.median(trial.timed_steps)
        trial.tokens_per_second = period.step_ranges[-1].step_tokens / trial.step_seconds
        self._judge(trial)

    def _patience(self, setting: Setting, good: list[Trial]) -> tuple[float, float]:
        """Returns the seconds that a trial's start may take, and each step.

        Until a stage has had a step, those of training hold.
        """
        run = self.config.run
        if not good:
            return run.slow_timeout_seconds, run.timeout_seconds
        compiles = setting.shared["train.compile"] or self._measured.device == "cuda"
        step = _SLOWER * max(max(trial.timed_steps) for trial in good)
        start = step + 3 * max(
            taken.wall_seconds - sum(taken.timed_steps) - (taken.compile_seconds or 0) for taken in good
        )
        least_start = _LEAST_COMPILER_PATIENCE if compiles else _LEAST_START_PATIENCE
        return min(run.slow_timeout_seconds, max(least_start, start)), min(
            run.timeout_seconds, max(_LEAST_STEP_PATIENCE, step)
        )

    def _judge(self, trial: Trial) -> None:
        measured = self._measured
        tolerance = TOLERANCES["fp8" if trial.keys["model.fp8"] else measured.dtype]
        if cause := disagreement(trial, self.plain.get(trial.stage, trial), tolerance):
            trial.status, trial.cause = "other numbers", cause
        elif trial.stage in self.plain and (trial.memory_bytes or 0) > USABLE * measured.memory_bytes:
            trial.status = "out of memory"
            trial.cause = (
                f"it takes {format_bytes(trial.memory_bytes or 0)}, over {USABLE:.0%} of a rank's "
                f"{format_bytes(measured.memory_bytes)}, which leaves no room for uneven routing"
            )


def _describe(trial: Trial) -> str:
    if trial.status != "ok":
        return f"{trial.status}: {trial.cause}"
    return f"{trial.seconds:.3g} s a step, {trial.tokens_per_second:,.0f} tokens/s"
