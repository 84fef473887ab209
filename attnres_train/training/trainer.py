"""The training loop: for each batch it takes a step, and then calls each callback in turn."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import record_function

from attnres_parallel.runtime.errors import InputError, RunError
from attnres_train.data.batch import blank_batch
from attnres_train.data.loader import LoadedBatch
from attnres_train.monitor.lock import claimed
from attnres_train.monitor.monitor import Monitor
from attnres_train.monitor.run_folder import record_failure
from attnres_train.schema.config import Config
from attnres_train.training.bad_steps import accept_step
from attnres_train.training.callbacks.base import Part, TrainerCallback
from attnres_train.training.callbacks.diagnose import Diagnose
from attnres_train.training.callbacks.profile import Profile
from attnres_train.training.callbacks.report import Report
from attnres_train.training.callbacks.save import Save
from attnres_train.training.callbacks.tasks import Scorer, ScoreTasks
from attnres_train.training.callbacks.user import UserCallbacks
from attnres_train.training.callbacks.validate import Validate
from attnres_train.training.job import Job
from attnres_train.training.metrics import StepMetrics
from attnres_train.training.resume.start import next_period, resume_or_start
from attnres_train.training.sources import loader_for
from attnres_train.training.step import Step
from attnres_train.training.stopping import StopRequests, stop_file, stop_reason_among
from attnres_train.training.warm_up import warm_up

log = logging.getLogger(__name__)

_FAILED_READ = "failed read"


class Outcome(NamedTuple):
    """How a start of a run has ended."""

    step: int
    stop_reason: str | None  # the request that ended it early, if one did
    metrics: dict[str, float]  # of its last step; empty if it had none left to take


def start_and_train(job: Job, config: Config, stops: StopRequests, scorer: Scorer) -> Outcome:
    folder = Path(config.run.dir)
    job.watchdog.expect_progress_within(config.run.slow_timeout_seconds)
    with claimed(folder, job.control):
        job.watchdog.on_failure = partial(record_failure, folder)
        outcome = Trainer(job, config, stops, scorer).run()
    job.watchdog.on_failure = lambda _: None
    return outcome


class Trainer:
    """Takes one run from its start, or its newest checkpoint, through its periods to its end."""

    def __init__(self, job: Job, config: Config, stops: StopRequests, scorer: Scorer) -> None:
        self._job = job
        self._stops = stops
        self._scorer = scorer
        self._period, self._progress = resume_or_start(job, config)
        self._recipe = self._period.recipe
        scorer.check(self._period)
        self._users = UserCallbacks(
            self._recipe, self._progress, self._period.engine.groups.device_control, job.watchdog
        )
        with job.control.error_guard():
            self._monitor = Monitor(self._recipe, self._progress) if job.control.rank == 0 else None
        self._callbacks: list[TrainerCallback] = []  # of the present period

    def run(self) -> Outcome:
        try:
            outcome = self._run_periods()
        except (InputError, RunError) as error:  # raised by all ranks together; the watchdog sees to the others
            if self._monitor:
                self._monitor.fail(self._progress.step, str(error))
            raise
        with self._job.control.error_guard():
            if self._monitor:
                with suppress(OSError):
                    stop_file(self._period.config.run).unlink()  # so that the same command again goes on
                self._monitor.end(outcome.step, outcome.stop_reason)
        return outcome

    def _make_callbacks(self) -> list[TrainerCallback]:
        period, progress, monitor = self._period, self._progress, self._monitor
        save = Save(period, progress)
        return [
            Profile(period.config, self._job.control.rank),
            Validate(period),
            Diagnose(period, monitor),
            self._users,
            Report(period, progress, monitor),
            save,
            ScoreTasks(period, progress, monitor, self._scorer, save),
        ]

    def _call(self, hook: str, *arguments: object) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)

    def _run_periods(self) -> Outcome:
        outcome = Outcome(self._progress.step, None, {})
        self._callbacks = self._make_callbacks()
        self._call("on_start")
        while outcome.step < self._recipe.config.train.last_step and not outcome.stop_reason:
            if self._recipe.at(outcome.step + 1).config is not self._period.config:
                self._begin_next_period()
            last = self._run_period()
            outcome = Outcome(last.number, last.stop_reason, last.metrics)
        self._call("on_end")
        return outcome

    def _begin_next_period(self) -> None:
        done = self._progress.step
        before, following = (self._recipe.at(step).stage for step in (done, done + 1))
        names = list(self._recipe.config.stages)
        is_stage = before < following <= len(names)
        log.info(f"Step {done + 1} begins {f'stages.{names[following - 1]}' if is_stage else 'with other keys'}")
        self._period.use_long_timeout()
        del self._period, self._callbacks  # two engines would not fit
        self._period = next_period(self._job, self._recipe, done)
        self._callbacks = self._make_callbacks()

    def _run_period(self) -> Step:
        """Returns its last step."""
        metrics = StepMetrics(self._period.engine)
        batches = self._batches()
        latest = None
        try:
            while True:
                number = self._progress.step + 1
                ends_period = self._recipe.at(number + 1).config is not self._period.config
                step = Step(number, number == self._recipe.config.train.last_step, ends_period)
                with self._part("step", step):
                    self._compute_gradients(step, batches, is_first=latest is None)
                    self._update(step)
                self._count(step, metrics)
                latest = step
                self._call("after_step", step)
                if step.is_last or step.ends_period:
                    return step
                self._job.watchdog.expect_progress_within(self._period.config.run.timeout_seconds)
        except (InputError, RunError) as error:
            self._call("on_error", error, latest)
            raise

    def _batches(self) -> Iterator[LoadedBatch]:
        progress = self._progress
        for step_range in self._recipe.from_step(progress.step + 1):
            loader = loader_for(step_range, self._period.corpus, self._recipe)
            batches = loader.batches(self._period.engine.rows(step_range.batch), progress.step + 1, progress.data)
            with closing(batches):
                yield from islice(batches, step_range.last - progress.step)

    @contextmanager
    def _part(self, part: Part, step: Step) -> Iterator[None]:
        with ExitStack() as contexts:
            for callback in self._callbacks:
                contexts.enter_context(callback.around(part, step))
            with step.timing(part):
                yield

    def _compute_gradients(self, step: Step, batches: Iterator[LoadedBatch], is_first: bool) -> None:
        """What the ranks must agree on travels with the step's own sums, so a step has no collective on the host.

        A rank that cannot read its batch therefore takes the step on a blank one, and then all ranks raise its error.
        """
        engine, config, control = self._period.engine, self._period.config, self._job.control
        failure = None
        try:
            with step.timing("data"):
                step.loaded = next(batches)
            batch = step.loaded.batch
        except (InputError, RunError) as error:
            failure = error
            rows = engine.rows(self._recipe.at(step.number).batch)
            batch = blank_batch(len(rows), config.train.seq_len, config.model.vocab_size)

        def flags() -> dict[str, bool]:
            raised = {name: flag for callback in self._callbacks for name, flag in callback.flags().items()}
            return raised | self._stops.flags(config.run, control.rank) | {_FAILED_READ: failure is not None}

        if is_first:
            warm_up(engine, batch)
        with self._part("passes", step), record_function("gradients"):
            step.result = engine.compute_gradients(batch, flags)
        if _FAILED_READ in step.result.flags:
            control.raise_any(failure)
        step.stop_reason = stop_reason_among(step.result.flags)

    def _update(self, step: Step) -> None:
        engine, progress, result = self._period.engine, self._progress, step.result
        # Another mixture or rate has another loss, which is no spike.
        if step.loaded.position.shares != progress.data.shares or self._recipe.may_jump_at(step.number):
            progress.recent_losses = []
        with self._part("update", step):
            if accept_step(result.loss, result.grad_norm, progress, self._period.config.train, step.loaded.mixture):
                lr = self._recipe.at(step.number).learning_rate(step.number)
                with record_function("update"):
                    engine.update(lr, result.grad_norm, progress.updates)
                progress.updates += 1
            else:
                step.was_skipped = True
            torch.get_device_module(engine.groups.device).synchronize()  # or it would run on the callbacks' time

    def _count(self, step: Step, metrics: StepMetrics) -> None:
        progress, step_range = self._progress, self._recipe.at(step.number)
        flops = metrics.flops_of(step.loaded.batch)
        progress.step = step.number
        progress.data = step.loaded.position
        progress.tokens += step_range.step_tokens
        progress.seconds += step.seconds["step"]
        progress.flops += flops
        step.metrics = metrics.of(progress, step.result, step_range, flops, step.seconds["step"])
