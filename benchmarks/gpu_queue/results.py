"""The queue's results, as one JSON file that can be merged with another."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import replace_text, require_format
from benchmarks.gpu_queue.jobs import RATIOS

ROOT = Path(__file__).parents[2]
COMMITTED = ROOT / "benchmarks" / "results" / "gpu.json"
FORMAT_VERSION = 1
_SHOWN = ("val_loss", "tokens_per_second", "mfu", "step_ms", "busy_ms", "idle", "peak_gib", "tuned", "error")

Result = dict[str, Any]  # the job, source, status, date, machine, seconds, figures and output


def source_hash() -> str:
    """Names the code and configs that jobs run, without git. Docs and results leave it alone."""
    folders = ("attnres_train", "parallel", "configs", "benchmarks", "tests")
    digest = hashlib.sha256()
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*")):
        if path.suffix in (".py", ".yaml") and not path.is_relative_to(COMMITTED.parent):
            digest.update(f"{path.relative_to(ROOT)}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


def headline(result: Result) -> str:
    figures = result["figures"]
    shown = [f"{name} {figures[name]}" for name in _SHOWN if figures.get(name) is not None]
    return ", ".join([result["status"], *shown])


class Results:
    """Each job's newest verdict, and its newest try that did not end. A rehearsal's never mix with a GPU's."""

    def __init__(self, is_rehearsal: bool) -> None:
        self.is_rehearsal = is_rehearsal
        self.source = source_hash()
        self._all: list[Result] = []

    def add(self, *results: Result) -> None:
        by_date = sorted([*self._all, *results], key=lambda result: result["date"])
        newest = {(result["job"], result["status"] in ("timed out", "cut off")): result for result in by_date}
        self._all = sorted(newest.values(), key=lambda result: (result["job"], result["date"]))

    def of(self, job: str) -> Result:
        """For today's source. Empty if there is none."""
        return next((each for each in reversed(self._all) if (each["job"], each["source"]) == (job, self.source)), {})

    def figures_of(self, job: str) -> dict[str, Any]:
        return self.of(job)["figures"] if self.of(job).get("status") == "passed" else {}

    def ratios(self) -> Iterator[str]:
        for above, below, name, target in RATIOS:
            first, second = self.figures_of(above), self.figures_of(below)
            if first.get(name) and second.get(name):
                line = f"{above} / {below}, {name}: {first[name] / second[name]:.3f}; the target is {target}"
                if self.of(above)["machine"] != self.of(below)["machine"]:
                    line += ". Measured on two machines"
                yield line + (". It lacked Transformer Engine" if second.get("transformer_engine") is False else "")

    def read(self, path: Path) -> None:
        try:
            stored = json.loads(path.read_bytes())
            require_format(path, stored["format_version"], FORMAT_VERSION)
            require(stored["rehearsal"] == self.is_rehearsal, f"{path}: a rehearsal's results never mix with a GPU's.")
            self.add(*stored["results"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} holds no results of the queue ({type(error).__name__}: {error}).") from None

    def write(self, path: Path) -> None:
        stored = {"format_version": FORMAT_VERSION, "rehearsal": self.is_rehearsal, "results": self._all}
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, json.dumps(stored, indent=1) + "\n")
