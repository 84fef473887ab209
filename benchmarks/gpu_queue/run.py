"""Runs one piece of the queue, and saves and prints each result as it comes."""

import os
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.gpu_queue.findings import findings
from benchmarks.gpu_queue.job import Context, Job
from benchmarks.gpu_queue.kernel_cache import KernelCache
from benchmarks.gpu_queue.piece import Ending, Piece
from benchmarks.gpu_queue.results import Result, Results
from benchmarks.gpu_queue.schedule import pending
from benchmarks.gpu_queue.tables import headline

_KEPT_OUTPUT = 3000  # characters
_SHOWN_LINES = 8  # of a job that has failed
_REHEARSAL_PATIENCE = 4  # times a job's timeout: a few cores do one after another what many do at once


@dataclass(frozen=True)
class Run:
    """The queue on one machine. `copies` are the files that the results go to."""

    results: Results
    source: str
    machine: dict[str, Any]
    work: Path
    kernels: KernelCache
    copies: Sequence[Path]
    log: Path

    def piece(self, jobs: Sequence[Job], deadline: float, again: bool) -> bool:
        """Whether no job has failed or timed out in it."""
        endings: list[Ending] = []

        def report(ending: Ending) -> None:
            endings.append(ending)
            self._report(ending)

        self._save()
        runnable = []
        for job in pending(jobs, self.results, self.source, self.kernels.warmed(), again):
            if not (lack := self._lack(job)):
                runnable.append(job)
            elif not job.warms:
                report(Ending(job, "skipped", output=f"It needs {lack}."))
        if self.results.is_rehearsal:
            runnable = [replace(job, seconds=_REHEARSAL_PATIENCE * job.seconds) for job in runnable]
        print(f"Source {self.source}: {len(runnable)} job(s) to run", flush=True)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        most = max(1, len(os.sched_getaffinity(0)) // 2)
        Piece(deadline, most, self._context_of, report).run(runnable)

        for compared, finding in findings(lambda job: self.results.of(job, self.source)):
            print(f"{compared}: {finding}".replace("`", ""))
        left = [job for job in pending(jobs, self.results, self.source) if not (job.warms or self._lack(job))]
        print(f"{len(left)} job(s) are left, from {left[0].name} on. Run it again." if left else "No job is left.")
        return not any(each.status in ("failed", "timed out") for each in endings if not each.job.warms)

    def _lack(self, job: Job) -> str:
        missing = [module for module in job.needs if not find_spec(module)]
        return "a GPU" if job.needs_gpu and self.results.is_rehearsal else ", ".join(missing)

    def _context_of(self, job: Job) -> Context:
        self._folder_of(job).mkdir(parents=True, exist_ok=True)
        device = "cpu" if self.results.is_rehearsal else "cuda:0"
        return Context(device, self.work / "text", self._folder_of(job), job.seconds)

    def _folder_of(self, job: Job) -> Path:
        return self.work / "jobs" / self.source / job.name.replace("/", "_")

    def _report(self, ending: Ending) -> None:
        job = ending.job
        earlier = self.results.of(job.name, self.source)
        tries = (earlier.tries if earlier else 0) + ending.had_all_its_time
        date = datetime.now(UTC).isoformat(timespec="milliseconds")
        # A figure that passed speaks for itself, but a check has only what it printed.
        figures = dict(ending.figures or {})
        figures.pop("passed", None)
        output = "" if figures and ending.status == "passed" else ending.output[-_KEPT_OUTPUT:]
        result = Result(
            job.name, self.source, ending.status, date, self.machine, ending.seconds, tries, figures, output
        )
        if not job.warms:
            self.results.add([result])
            self._save()
        elif ending.status != "cut off" or ending.had_all_its_time:
            self.kernels.note_warmed(job.name)
        if result.has_verdict:
            shutil.rmtree(self._folder_of(job), ignore_errors=True)

        took = "" if ending.seconds is None else f" after {ending.seconds:.0f} s"
        detail = {"passed": "" if job.warms else headline(result), "skipped": output}.get(ending.status, "")
        line = f"{job.name}: {ending.status}{took}. {figures.get('error', detail)}".rstrip()
        shown = output.splitlines()[-_SHOWN_LINES:] if ending.status == "failed" else []
        print(line, *(f"  {each[:200]}" for each in shown), sep="\n", flush=True)
        with self.log.open("a") as log:
            print(f"== {line}\n{ending.output}", file=log)

    def _save(self) -> None:
        for path in self.copies:
            self.results.write(path)
