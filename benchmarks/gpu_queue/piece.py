"""One piece of the queue: it runs jobs until its time is up, and reports each as it ends."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.gpu_queue.job import Context, Figures, Job
from benchmarks.gpu_queue.process import JobProcess
from benchmarks.gpu_queue.results import Status
from benchmarks.gpu_queue.schedule import alone, startable

_POLL_SECONDS = 0.1
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|ALLOC_FAILED")


@dataclass(frozen=True)
class Ending:
    """How a job ended."""

    job: Job
    status: Status
    seconds: float | None = None
    had_all_its_time: bool = False  # and did not end: another piece would give it no more
    figures: Figures | None = None
    output: str = ""


class Piece:
    """Runs jobs in their order, side by side where they fit. `most` is how many at once."""

    def __init__(
        self, deadline: float, most: int, context_of: Callable[[Job], Context], report: Callable[[Ending], None]
    ) -> None:
        self._deadline = deadline
        self._most = most
        self._context_of = context_of
        self._report = report
        self._waiting: list[Job] = []
        self._running: list[JobProcess] = []
        self._first: list[JobProcess] = []

    def run(self, jobs: Sequence[Job]) -> None:
        self._waiting = list(jobs)
        try:
            self._start(seconds_left=math.inf)  # however short the piece, or a long job would never get its turn
            self._first = list(self._running)
            while self._running:
                time.sleep(_POLL_SECONDS)
                for process in list(self._running):
                    self._check(process)
                self._start(self._deadline - time.monotonic())
        finally:  # after Ctrl-C
            for process in list(self._running):
                self._end(process, "cut off")

    def _start(self, seconds_left: float) -> None:
        for job in startable(self._waiting, [each.job for each in self._running], seconds_left, self._most):
            self._waiting.remove(job)
            self._running.append(JobProcess(job, self._context_of(job)))
        for process in self._running:
            process.had_company |= len(self._running) > 1

    def _check(self, process: JobProcess) -> None:
        if process.exit_code is not None:
            self._end(process, "failed" if process.exit_code else "passed")
        elif process.seconds > process.job.seconds:
            self._end(process, "timed out", had_all_its_time=True)
        elif time.monotonic() > self._deadline:
            self._end(process, "cut off", had_all_its_time=process in self._first)

    def _end(self, process: JobProcess, status: Status, had_all_its_time: bool = False) -> None:
        self._running.remove(process)
        seconds = round(process.seconds, 1)
        figures, output = process.end()
        if status == "failed" and process.had_company and _OUT_OF_MEMORY.search(output):
            status = "crowded out"
            if not process.job.warms:
                self._waiting.insert(0, alone(process.job))
        self._report(Ending(process.job, status, seconds, had_all_its_time, figures, output))
