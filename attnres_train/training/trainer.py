"""The training loop."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch.profiler import record_function

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.saver import Saver
from attnres_train.data.batch import Batch
from attnres_train.data.corpus import Corpus
from attnres_train.data.loader import Loader, rows_of
from attnres_train.data.position import DataPosition
from attnres_train.monitor.lock import claimed
from attnres_train.monitor.monitor import Monitor
from attnres_train.monitor.profiler import traced_if_chosen
from attnres_train.monitor.run_folder import record_failure
from attnres_train.schema.config import Config
from attnres_train.training.bad_steps import accept_step
from attnres_train.training.callbacks import Diagnose, Report, Save, Step, Validate
from attnres_train.training.diagnostics import gradient_norms
from attnres_train.training.engine import Engine
from attnres_train.training.init_from import with_like_sum
from attnres_train.training.job import Job
from attnres_train.training.metrics import StepMetrics
from attnres_train.training.start import resume_or_start
from attnres_train.training.stopping import StopRequests, stop_file
from attnres_train.training.user_callbacks import CallbackError, UserCallbacks

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """How a start of a run has ended."""

    step: int
    stop_reason: str | None  # the request that ended it early, if one did
    metrics: dict[str, float]  # of its last step; empty if it had none left to take


def open_corpus(config: Config) -> Corpus:
    return Corpus(config.data, config.train.seq_len, config.model.vocab_size)


def start_and_train(job: Job, config: Config, corpus: Corpus, stops: StopRequests) -> Outcome:
    folder = Path(config.run.dir)
    job.watchdog.expect_progress_within(config.run.slow_timeout_seconds)
    _require_same_data(job, corpus)
    with claimed(folder, job.control):
        job.watchdog.on_failure = partial(record_failure, folder)
        with job.control.together():
            settled = with_like_sum(config) if job.control.rank == 0 else config
        config = job.control.from_rank(0, settled)
        trainer = Trainer(job, config, corpus, stops)
        reason = trainer.run()
    job.watchdog.on_failure = lambda _: None
    return Outcome(trainer.step, reason, dict(trainer.metrics))


class Trainer:
    """Takes one run from its start, or its newest checkpoint, to its end."""

    def __init__(self, job: Job, config: Config, corpus: Corpus, stops: StopRequests) -> None:
        self.job = job
        self.config = config
        self.corpus = corpus
        self.stops = stops
        layout, groups = job.begin(config)
        self._loader = Loader(corpus.sources, config.data, config.train.global_batch, config.run.seed)
        self._loader.announce(config.train.steps)
        self.engine = Engine(config, layout, groups)
        self.progress = resume_or_start(self.engine, corpus)
        self._rows = rows_of(groups.data_rank, layout.dp, config.train.global_batch)
        self._metrics = StepMetrics(self.engine)
        checkpoints = Checkpoints(Path(config.run.dir), job.background_control)
        self._saver = Saver(checkpoints, self.engine.shards(with_copies=False), job.control)
        self._users = UserCallbacks(config, self.progress.callbacks, job.control)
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
            monitor = Monitor(self.config, self.progress) if self.job.control.rank == 0 else None
        try:
            stop_reason = self._loop(monitor)
            self._users.on_end(self)
        except (InputError, RunError) as error:  # raised by all ranks together; the watchdog sees to the others
            self.be_patient()
            with suppress(RunError):
                self._saver.wait()
            if monitor:
                monitor.fail(self.progress.step, str(error))
            raise
        with self.job.control.together():
            if monitor:
                with suppress(OSError):
                    stop_file(self.config.run).unlink()  # so that the same command again goes on
                monitor.end(self.progress.step, stop_reason)
        return stop_reason

    def _loop(self, monitor: Monitor | None) -> str | None:
        config, progress, control = self.config, self.progress, self.job.control
        save = Save(self._saver, config, self.corpus.description())
        measuring = [Validate(self.engine, self.corpus, self._rows), Diagnose(self.engine, monitor)]
        recording = [Report(monitor, self.engine.groups, config.log.every, progress.step + 1), save]
        batches = self._loader.batches(self._rows, progress.step + 1, progress.data)
        self._users.on_start(self)
        while progress.step < config.train.last_step:
            started = time.perf_counter()
            with self._saving_on(InputError, save), control.together():  # the data is at fault
                batch, position = next(batches)
            with traced_if_chosen(config, progress.step + 1, control.rank):
                step = self.latest = self._take_step(batch, position, started)
            for callback in measuring:
                callback.after_step(self)
            if config.callbacks:
                with self._saving_on(CallbackError, save):
                    self._run_users_callbacks(step)
            for callback in recording:
                callback.after_step(self)
            if step.is_last:
                return step.stop_reason
            self.job.watchdog.expect_progress_within(config.run.timeout_seconds)
            self._saver.check()
        return None

    @contextmanager
    def _saving_on(self, fault: type[Exception], save: Save) -> Iterator[None]:
        """For a fault that all ranks raise, and that leaves the steps so far worth keeping."""
        try:
            yield
        except fault:
            if self.latest:
                self.be_patient()
                save.run(self.latest)
            raise

    def _run_users_callbacks(self, step: Step) -> None:
        control = self.job.control
        self.be_patient()
        self._users.after_step(self)
        step.has_news = bool(control.largest(int(step.has_news)))
        if (asking := control.largest(control.rank if self._stop_request else -1)) >= 0:
            step.stop_reason = control.from_rank(asking, self._stop_request)

    def _take_step(self, batch: Batch, position: DataPosition, started: float) -> Step:
        config, progress, engine = self.config, self.progress, self.engine
        number = progress.step + 1
        lr = config.optim.learning_rate(progress.step + 1, config.train.steps)
        with record_function("gradients"):
            result = engine.compute_gradients(batch)

        stop_reason = self.stops.agree(config.run, self.job.control)
        is_planned_end = number == config.train.last_step
        every = config.diagnostics.every
        is_diagnosed = every and (is_planned_end or (number % every == 0 and not stop_reason))
        norms = gradient_norms(engine) if is_diagnosed else None

        if position.shares != progress.data.shares:  # another mixture has another loss, which is no spike
            progress.recent_losses = []
        if accept_step(result.loss, result.grad_norm, progress, config.train):
            with record_function("update"):
                engine.update(lr, result.grad_norm, progress.updates)
            progress.updates += 1
        if engine.groups.device.type == "cuda":
            torch.cuda.synchronize()  # or the update would run on the callbacks' time

        seconds = time.perf_counter() - started
        progress.step = number
        progress.data = position
        progress.tokens += config.train.global_batch * config.train.seq_len
        progress.seconds += seconds
        flops = self._metrics.flops_of(batch)
        progress.flops += flops
        metrics = self._metrics.of(progress, result, lr, flops, seconds)
        return Step(progress, batch, metrics, norms, is_planned_end, stop_reason)

    def be_patient(self) -> None:
        self.job.watchdog.expect_progress_within(self.config.run.slow_timeout_seconds)


def _require_same_data(job: Job, corpus: Corpus) -> None:
    """With a stale copy on one node, one stage would score another's tokens against the wrong labels."""
    first = job.control.from_rank(0, corpus.fingerprints)
    with job.control.together():
        for entry, fingerprint in corpus.fingerprints.items():
            require(
                fingerprint == first[entry],
                f"{entry}.bin holds other tokens on rank {job.control.rank} than on rank 0. Copy it there again.",
            )
