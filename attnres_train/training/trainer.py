"""The training loop."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch.profiler import record_function

from attnres_parallel.runtime.errors import InputError, RunError
from attnres_train.data.batch import blank_batch
from attnres_train.data.loader import Drawn
from attnres_train.monitor.lock import claimed
from attnres_train.monitor.monitor import Monitor
from attnres_train.monitor.profiler import traced_if_chosen
from attnres_train.monitor.run_folder import record_failure
from attnres_train.schema.config import Config
from attnres_train.training.bad_steps import accept_step
from attnres_train.training.callbacks import Diagnose, Report, Save, Step, Validate
from attnres_train.training.diagnostics import gradient_norms
from attnres_train.training.engine import StepResult
from attnres_train.training.job import Job
from attnres_train.training.metrics import StepMetrics
from attnres_train.training.sources import loader_for
from attnres_train.training.start import next_leg, resume_or_start
from attnres_train.training.stopping import StopRequests, stop_file, stop_reason_among
from attnres_train.training.tasks import Scorer, ScoreTasks
from attnres_train.training.user_callbacks import CallbackError, UserCallbacks
from attnres_train.training.warm_up import warm_up

log = logging.getLogger(__name__)

_FAILED_READ = "failed read"
_FAILED_SAVE = "failed save"


class Outcome(NamedTuple):
    """How a start of a run has ended."""

    step: int
    stop_reason: str | None  # the request that ended it early, if one did
    metrics: dict[str, float]  # of its last step; empty if it had none left to take


class _Gradients(NamedTuple):
    """The first half of a step."""

    drawn: Drawn
    result: StepResult
    started: float


def start_and_train(job: Job, config: Config, stops: StopRequests, scorer: Scorer) -> Outcome:
    folder = Path(config.run.dir)
    job.watchdog.expect_progress_within(config.run.slow_timeout_seconds)
    with claimed(folder, job.control):
        job.watchdog.on_failure = partial(record_failure, folder)
        trainer = Trainer(job, config, stops, scorer)
        reason = trainer.run()
    job.watchdog.on_failure = lambda _: None
    return Outcome(trainer.step, reason, dict(trainer.metrics))


class Trainer:
    """Takes one run from its start, or its newest checkpoint, through its stages to its end."""

    def __init__(self, job: Job, config: Config, stops: StopRequests, scorer: Scorer) -> None:
        self.job = job
        self.stops = stops
        self._scorer = scorer
        self._leg, self.progress = resume_or_start(job, config)
        self.recipe = self._leg.recipe
        self.config = self._leg.config  # of the current stage
        scorer.check(self._leg)
        self._users = UserCallbacks(config, self.progress.callbacks, self._leg.engine.groups.device_control)
        self.latest: Step | None = None
        self._stop_request: str | None = None

    # What callbacks use; `TrainerView` explains it.

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def metrics(self) -> Mapping[str, float]:
        return MappingProxyType(self.latest.metrics if self.latest else {})

    @property
    def rank(self) -> int:
        return self.job.control.rank

    def log(self, metrics: Mapping[str, float]) -> None:
        if self.latest is None:
            raise ValueError("trainer.log needs a step. Call it in after_step")
        if taken := metrics.keys() & self.latest.metrics.keys():
            raise ValueError(f"this step has a metric {min(taken)} already. Give yours another name")
        self.latest.metrics |= {str(name): float(value) for name, value in metrics.items()}
        self.latest.has_news = True

    def stop(self, reason: str = "") -> None:
        self._stop_request = f"callback: {reason}" if reason else "callback"

    def run(self) -> str | None:
        with self.job.control.together():
            monitor = Monitor(self.recipe, self.progress) if self.job.control.rank == 0 else None
        try:
            self._users.on_start(self)
            ScoreTasks(self._scorer, Save(self._leg), monitor).catch_up(self.progress)
            stop_reason = self._run_legs(monitor)
            self._users.on_end(self)
        except (InputError, RunError) as error:  # raised by all ranks together; the watchdog sees to the others
            if monitor:
                monitor.fail(self.progress.step, str(error))
            raise
        with self.job.control.together():
            if monitor:
                with suppress(OSError):
                    stop_file(self.config.run).unlink()  # so that the same command again goes on
                monitor.end(self.progress.step, stop_reason)
        return stop_reason

    def _run_legs(self, monitor: Monitor | None) -> str | None:
        while self.step < self.recipe.config.train.last_step:
            if self.recipe.at(self.step + 1).config is not self.config:
                self._begin_next_leg()
            try:
                last = self._run_leg(monitor)
            except (InputError, RunError):
                self.be_patient()
                with suppress(RunError):
                    self._leg.saver.wait()
                raise
            if last.stop_reason:
                return last.stop_reason
        return None

    def _begin_next_leg(self) -> None:
        before, following = (self.recipe.at(step).stage for step in (self.step, self.step + 1))
        names = list(self.recipe.config.stages)
        is_stage = before < following <= len(names)
        log.info(f"Step {self.step + 1} begins {f'stages.{names[following - 1]}' if is_stage else 'with other keys'}")
        self.be_patient()
        del self._leg  # two would not fit
        self._leg = next_leg(self.job, self.recipe, self.step)
        self.config = self._leg.config

    def _run_leg(self, monitor: Monitor | None) -> Step:
        """Returns its last step."""
        leg, config, control = self._leg, self.config, self.job.control
        save = Save(leg)
        report = Report(monitor, leg, self.step + 1)
        measuring = [Validate(leg.engine, leg.corpus), Diagnose(leg.engine, monitor)]
        score = ScoreTasks(self._scorer, save, monitor)
        metrics = StepMetrics(leg.engine)
        batches = self._batches()
        while True:
            with traced_if_chosen(config, self.step + 1, control.rank):
                with self._saving_on((InputError, RunError), save):  # the data is at fault
                    gradients = self._compute_gradients(batches, report)
                step = self.latest = self._take_step(gradients, metrics, report)
            for callback in measuring:
                callback.after_step(self)
            if config.callbacks:
                with self._saving_on(CallbackError, save):
                    self._run_users_callbacks(step)
            report.after_step(self)
            with report.interval.timing("save"):
                save.after_step(self)
            score.after_step(self)
            if step.is_last or step.ends_leg:
                return step
            self.job.watchdog.expect_progress_within(config.run.timeout_seconds)
            if _FAILED_SAVE in gradients.result.flags:
                leg.saver.check()

    def _batches(self) -> Iterator[Drawn]:
        for stretch in self.recipe.from_step(self.step + 1):
            loader = loader_for(stretch, self._leg.corpus, self.recipe)
            batches = loader.batches(self._leg.engine.rows(stretch.batch), self.step + 1, self.progress.data)
            with closing(batches):
                yield from islice(batches, stretch.last - self.step)

    @contextmanager
    def _saving_on(self, fault: type[Exception] | tuple[type[Exception], ...], save: Save) -> Iterator[None]:
        """For a fault that all ranks raise, and that leaves the steps so far worth keeping."""
        try:
            yield
        except fault:
            if self.latest and self.recipe.at(self.step).config is self.config:  # or the leg before has saved it
                self.be_patient()
                save.run(self.latest)
            raise

    def _run_users_callbacks(self, step: Step) -> None:
        control = self._leg.engine.groups.device_control
        self.be_patient()
        self._users.after_step(self)
        step.has_news = bool(control.largest(int(step.has_news)))
        if (asking := control.largest(control.rank if self._stop_request else -1)) >= 0:
            step.stop_reason = control.from_rank(asking, self._stop_request)

    def _is_logged(self, number: int, report: Report) -> bool:
        return number == self.recipe.config.train.last_step or report.is_planned(number)

    def _compute_gradients(self, batches: Iterator[Drawn], report: Report) -> _Gradients:
        """What the ranks must agree on travels with the step's own sums, so a step has no collective on the host.

        A rank that cannot read its batch therefore takes the step on a blank one, and then all ranks raise its error.
        """
        engine, control, interval = self._leg.engine, self.job.control, report.interval
        number = self.step + 1
        started = time.perf_counter()
        drawn, failure = None, None
        try:
            with interval.timing("data"):
                drawn = next(batches)
        except (InputError, RunError) as error:
            failure = error
        rows = len(engine.rows(self.recipe.at(number).batch))
        batch = drawn.batch if drawn else blank_batch(rows, self.config.train.seq_len, self.config.model.vocab_size)

        def flags() -> dict[str, bool]:
            faults = {_FAILED_READ: failure is not None, _FAILED_SAVE: self._leg.saver.has_failed}
            return faults | self.stops.flags(self.config.run, control.rank)

        if number == report.first_step:
            warm_up(engine, batch)
        device = engine.groups.device if self._is_logged(number, report) else None
        with record_function("gradients"), interval.timing_passes(device):
            result = engine.compute_gradients(batch, flags)
        if _FAILED_READ in result.flags:
            control.raise_any(failure)
        assert drawn
        return _Gradients(drawn, result, started)

    def _take_step(self, gradients: _Gradients, metrics: StepMetrics, report: Report) -> Step:
        config, progress, engine = self.config, self.progress, self._leg.engine
        drawn, result, started = gradients
        interval = report.interval
        number = progress.step + 1
        stretch = self.recipe.at(number)
        is_planned_end = number == self.recipe.config.train.last_step
        is_measured = self._is_logged(number, report) and config.log.by_layer
        stop_reason = stop_reason_among(result.flags)
        every = config.diagnostics.every
        is_diagnosed = every and (is_planned_end or (number % every == 0 and not stop_reason))
        norms = gradient_norms(engine) if is_diagnosed else None
        # Another mixture or rate has another loss, which is no spike.
        if drawn.position.shares != progress.data.shares or self.recipe.may_jump_at(number):
            progress.recent_losses = []
        with interval.timing("update"), report.probe.around_update() if is_measured else nullcontext():
            if accept_step(result.loss, result.grad_norm, progress, config.train, drawn.mixture):
                with record_function("update"):
                    engine.update(stretch.learning_rate(number), result.grad_norm, progress.updates)
                progress.updates += 1
                interval.add_losses(drawn, engine, self._leg.corpus)
            if engine.groups.device.type == "cuda":
                torch.cuda.synchronize()  # or the update would run on the callbacks' time

        seconds = time.perf_counter() - started
        interval.steps += 1
        interval.seconds["step"] += seconds
        progress.step = number
        progress.data = drawn.position
        progress.tokens += stretch.step_tokens
        progress.seconds += seconds
        flops = metrics.flops_of(drawn.batch)
        progress.flops += flops
        row = metrics.of(progress, result, stretch, flops, seconds)
        ends_leg = self.recipe.at(number + 1).config is not config
        return Step(progress, drawn.batch, row, norms, is_planned_end, stop_reason, is_measured, ends_leg)

    def be_patient(self) -> None:
        self.job.watchdog.expect_progress_within(self.config.run.slow_timeout_seconds)
