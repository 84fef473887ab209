"""Runs each trial in new processes, so that none of its faults can end the search.

The ranks that the launcher started only supervise, and never touch a GPU. The first of them leads the search.
"""

import math
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, RunError
from attnres_parallel.runtime.watchdog import Watchdog
from attnres_train.config.secrets import concealed
from attnres_train.training.stopping import StopRequests
from attnres_train.tuning.worker import Failure, Result, Task, work

POLL_SECONDS = 0.25
GRACE_SECONDS = 15.0  # for the workers' own watchdog, which can say where a rank is stuck


class InterruptError(RunError):
    """A rank has had a signal."""


class Supervisor:
    """One rank's. The first rank calls `run` within `leading`, and the others call `follow`."""

    def __init__(self, control: Control, watchdog: Watchdog, stops: StopRequests, patience: float) -> None:
        self._control = control
        self._watchdog = watchdog
        self._stops = stops
        self._patience = patience
        self._tasks = 0
        # A worker is killed with its compiler's semaphores open. Python's tracker frees them, and need not say so.
        os.environ["PYTHONWARNINGS"] = f"{os.environ.get('PYTHONWARNINGS', '')},ignore:resource_tracker".lstrip(",")
        # Workers are forked from a server that has done the slow imports. Ours would start CUDA, which no fork can use.
        self._context = multiprocessing.get_context("forkserver")
        ours = [] if torch.cuda.device_count() else ["attnres_train.tuning.trial"]
        self._context.set_forkserver_preload(["torch", *ours])

    @contextmanager
    def leading(self) -> Iterator[None]:
        """The other ranks return from `follow` when the body ends, or raise its error."""
        try:
            yield
        except (InputError, RunError) as error:
            self._control.from_rank(0, error)
            raise
        self._control.from_rank(0, None)

    def follow(self) -> None:
        while order := self._control.from_rank(0, None):
            if isinstance(order, Exception):
                raise order
            self._supervise(order, math.inf)

    def run(self, task: Task, deadline: float = math.inf) -> Result | Failure:
        """The first rank's result, or the failure that caused any others. `deadline` is on the monotonic clock."""
        is_interrupted, outcomes = self._supervise(self._control.from_rank(0, task), deadline)
        if is_interrupted:
            raise InterruptError("The search was interrupted. Its trials are kept, and the same command goes on.")
        failures = [(rank, outcome) for rank, outcome in enumerate(outcomes) if isinstance(outcome, Failure)]
        if not failures:
            assert outcomes[0]
            return outcomes[0]
        rank, failure = min(failures, key=lambda pair: pair[1].may_be_an_echo)
        if len(outcomes) > 1 and failure.status in ("crashed", "out of memory"):
            return failure._replace(cause=f"rank {rank}: {failure.cause}")
        return failure

    def _supervise(self, task: Task, deadline: float) -> tuple[bool, list[Result | Failure | None]]:
        """Whether any rank has had a signal, and on the first rank the outcome of each."""
        with self._worker(task) as (process, pipe, log):
            outcome: Result | Failure | None = None
            patience = task.patience
            last_heard = time.monotonic()
            while True:
                if outcome is None:
                    wait([pipe, process.sentinel], POLL_SECONDS)
                has_news = False
                while outcome is None and pipe.poll():
                    has_news = True
                    message = _receive(pipe, process, log)
                    if isinstance(message, Result | Failure):
                        outcome = message
                    else:
                        patience = message
                now = time.monotonic()
                if outcome is None and now > deadline:
                    outcome = Failure("out of time", "--minutes ended during this trial")
                elif outcome is None and not has_news and now > last_heard + patience + GRACE_SECONDS:
                    outcome = Failure("hung", f"no rank has moved for {now - last_heard:.0f} s")
                is_interrupted, has_failed, is_running, has_moved = self._any(
                    self._stops.is_signalled, isinstance(outcome, Failure), outcome is None, has_news
                )
                if is_interrupted or has_failed or not is_running:
                    break
                last_heard = now if has_moved else last_heard
            if has_failed and outcome is None and pipe.poll(POLL_SECONDS):  # its peers may have noticed first
                last = _receive(pipe, process, log)
                outcome = last if isinstance(last, Failure) and not last.may_be_an_echo else None
        # A launcher's signal also ends the workers' server, and that must not pass for a crash.
        (is_interrupted,) = self._any(self._stops.is_signalled)
        return is_interrupted, self._control.gather_on_first_rank(outcome)

    def _any(self, *flags: bool) -> list[bool]:
        self._watchdog.expect_progress_within(self._patience)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self._control.group)
        return [count > 0 for count in counts.tolist()]

    @contextmanager
    def _worker(self, task: Task) -> Iterator[tuple[BaseProcess, Connection, Path]]:
        self._tasks += 1
        # Workers meet in the job's store as the ranks of a restart do, under a number that no other start has.
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        environment = {
            **os.environ,
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": str((restarts + 1) * 10**6 + self._tasks),
        }
        pipe, workers_end = self._context.Pipe(duplex=False)
        with pipe, tempfile.NamedTemporaryFile(prefix="attnres-trial-") as log:
            process = self._context.Process(target=work, args=(task, environment, Path(log.name), workers_end))
            with workers_end:
                process.start()
            try:
                yield process, pipe, Path(log.name)
            finally:
                assert process.pid
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()  # it may not have its own group yet
                process.join()


def _receive(pipe: Connection, process: BaseProcess, log: Path) -> float | Result | Failure:
    try:
        return pipe.recv()
    except EOFError:
        process.join(GRACE_SECONDS)
    output = concealed(log.read_text(errors="replace"))[-4000:]
    code = process.exitcode or 0
    if code == -signal.SIGKILL:
        return Failure("out of memory", "its process was killed, as Linux does when the host is out of memory", output)
    ending = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return Failure("crashed", f"its process {ending}", output)
