"""One piece of the queue: it runs jobs in turn until its time is up, and saves each result as it comes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_queue.jobs import Job
from benchmarks.gpu_queue.results import ROOT, Results, headline

WARM_UP_SECONDS = 180  # what they have not compiled by then, their jobs compile
_KEPT_OUTPUT = 3000  # characters


@dataclass(frozen=True)
class Piece:
    """`work` stays on the machine from piece to piece. The results go to each of `copies`."""

    results: Results
    machine: dict[str, Any]
    work: Path
    copies: Sequence[Path]
    log: Path
    deadline: float

    def run(self, jobs: Sequence[Job]) -> bool:
        """Whether no job has failed or timed out."""
        statuses: list[str] = []
        warm_by = min(time.monotonic() + WARM_UP_SECONDS, self.deadline)
        with ExitStack() as stack:
            warm_ups = [
                stack.enter_context(self._started(job.warm_up, self.work / "warm-ups" / job.name, is_timed=False))
                for job in jobs
                if job.warm_up and not self._lack(job)
            ]
            for job in jobs:
                if job.is_timed:
                    for process in warm_ups:
                        _wait(process, warm_by)
                    stack.close()
                if lack := self._lack(job):
                    print(f"{job.name}: skipped, since it needs {lack}", flush=True)
                elif not statuses or time.monotonic() + job.seconds <= self.deadline:
                    statuses.append(self._run(job))
                elif job.has_kda:  # the shorter jobs behind it count on its kernels
                    break
        return not {"failed", "timed out"} & set(statuses)

    def _lack(self, job: Job) -> str | None:
        if ("{tuned}" in job.words or "{fast_paths}" in job.words) and not self.results.figures_of("tune"):
            return "the result of tune"
        if self.results.is_rehearsal and not job.rehearses:
            return "a GPU"
        return job.needs if job.needs and not find_spec(job.needs) else None

    def _run(self, job: Job) -> str:
        folder = self.work / "jobs" / self.results.source / job.name
        started = time.monotonic()
        # In a rehearsal, a few cores do in turn what many do at once.
        limit = started + job.limit * (4 if self.results.is_rehearsal else 1)
        with self._started(job.words, folder, job.is_timed) as process:
            code = _wait(process, min(limit, self.deadline))
        if code is None:
            status = "timed out" if limit < self.deadline else "cut off"
        else:
            status = "failed" if code else "passed"

        saved, output = folder / "figures.json", (folder / "output").read_text(errors="replace")
        figures = json.loads(saved.read_text(), parse_constant=lambda _: None) if saved.exists() else {}
        result = {
            "job": job.name,
            "source": self.results.source,
            "status": status,
            "date": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "machine": self.machine,
            "seconds": round(time.monotonic() - started),
            "figures": figures,
            "output": "" if figures and status == "passed" else output[-_KEPT_OUTPUT:],
        }
        self.results.add(result)
        for path in self.copies:
            self.results.write(path)
            for name in job.keeps:
                if (folder / name).exists():
                    (path.parent / job.name).mkdir(exist_ok=True)
                    shutil.copy(folder / name, path.parent / job.name)
        if code is not None:  # a job that did not end finds its folder again
            shutil.rmtree(folder)
        line = f"{job.name}, after {result['seconds']} s: {headline(result)}"
        print(line, *output.splitlines()[-8:] if status == "failed" else [], sep="\n  ", flush=True)
        with self.log.open("a") as log:
            print(f"== {line}\n{output}", file=log)
        return status

    @contextmanager
    def _started(self, words: str, folder: Path, is_timed: bool) -> Iterator[subprocess.Popen[bytes]]:
        """At the end, what is left of the command is killed, and its temporary files are removed."""
        if self.results.is_rehearsal:
            names = {"device": "cpu", "tests": "not gpu", "workers": "0", "rehearse": "--rehearse"}
        else:
            names = {"device": "cuda:0", "tests": "gpu", "workers": "auto", "rehearse": ""}
        names |= {"text": str(self.work / "text"), "folder": str(folder), **self.results.figures_of("tune")}
        command = [sys.executable, "-m", *filter(None, (word.format(**names) for word in words.split()))]
        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            (folder / "output").open("w") as output,
        ):
            environment = os.environ | {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1", "KINETO_LOG_LEVEL": "6"}
            if not is_timed:
                environment["FLA_CACHE_RESULTS"] = "0"  # or it would keep the tiles that won on a crowded card
            process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
            try:
                yield process
            finally:
                if process.poll() is None:  # not by process group: torchrun gives each rank its own
                    root = psutil.Process(process.pid)
                    for member in [root, *root.children(recursive=True)]:
                        with suppress(psutil.NoSuchProcess):
                            member.kill()
                    process.wait()


def _wait(process: subprocess.Popen[bytes], until: float) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(max(0, until - time.monotonic()))
    return process.poll()
