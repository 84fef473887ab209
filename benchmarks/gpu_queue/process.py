"""A running job: its process, its output and its figures."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.gpu_queue import worker
from benchmarks.gpu_queue.job import Context, Figures, Job


class JobProcess:
    """Its temporary files go into a folder that `end` removes, since a job that is killed cannot."""

    def __init__(self, job: Job, context: Context) -> None:
        self.job = job
        self.had_company = False
        self._started = time.monotonic()
        self._directory = tempfile.TemporaryDirectory(prefix="gpu-queue-", ignore_cleanup_errors=True)
        self._scratch = Path(self._directory.name)
        (self._scratch / worker.ORDER).write_bytes(pickle.dumps((job, context)))
        environment = os.environ | {"TMPDIR": str(self._scratch), "PYTHONUNBUFFERED": "1"}
        with (self._scratch / "output").open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", worker.__name__, self._scratch],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def end(self) -> tuple[Figures, str]:
        """Kills what is left of it. Returns its figures so far, and all that it printed."""
        if self.exit_code is None:
            # Not by process group: torchrun gives each rank its own.
            root = psutil.Process(self._process.pid)
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()
        with self._directory:
            saved = self._scratch / worker.FIGURES
            figures = json.loads(saved.read_text()) if saved.exists() else {}
            return figures, (self._scratch / "output").read_text(errors="replace")
