"""The queue's results, as one JSON file that can be merged with another."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.files.disk import replace_text, require_format

FORMAT_VERSION = 1

Verdict = Literal["passed", "partly passed", "failed"]
# `cut off` is by the end of a piece, and `crowded out` is out of memory beside other jobs.
Status = Verdict | Literal["timed out", "cut off", "crowded out", "skipped"]


@dataclass(frozen=True)
class Result:
    """How one job ended on one source."""

    job: str
    source: str
    status: Status
    date: str  # ISO 8601, in UTC
    machine: dict[str, Any]  # the card and the versions
    seconds: float | None = None
    tries: int = 0  # that took all the time that they could have, and did not end
    figures: dict[str, Any] = field(default_factory=dict)
    output: str = ""  # the end of what it printed

    @property
    def has_verdict(self) -> bool:
        return self.status in get_args(Verdict)


class Results:
    """Each job's newest result, and its newest verdict. Those of a rehearsal never mix with a GPU's."""

    def __init__(self, is_rehearsal: bool) -> None:
        self.is_rehearsal = is_rehearsal
        self._by_job: dict[str, list[Result]] = {}

    def add(self, results: Iterable[Result]) -> None:
        for result in results:
            own = sorted([*self._by_job.get(result.job, []), result], key=lambda each: each.date)
            verdict = next((each for each in reversed(own) if each.has_verdict), own[-1])
            self._by_job[result.job] = [verdict] if verdict.source == own[-1].source else [verdict, own[-1]]

    def of(self, job: str, source: str) -> Result | None:
        return next((result for result in self._by_job.get(job, []) if result.source == source), None)

    def best_known(self, job: str) -> Result | None:
        """The newest verdict on any source, or else the newest result."""
        own = self._by_job.get(job, [])
        return next((result for result in own if result.has_verdict), own[-1] if own else None)

    def read(self, path: Path) -> None:
        try:
            stored = json.loads(path.read_bytes())
            require_format(path, stored["format_version"], FORMAT_VERSION)
            is_rehearsal = stored["rehearsal"]
            results = [Result(**each) for each in stored["results"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} holds no results of the queue ({type(error).__name__}: {error}).") from None
        require(
            is_rehearsal == self.is_rehearsal,
            f"{path} is from {'a rehearsal' if is_rehearsal else 'a GPU'}. Results of the two kinds never mix.",
        )
        self.add(results)

    def write(self, path: Path) -> None:
        results = [asdict(result) for job in sorted(self._by_job) for result in self._by_job[job]]
        stored = {"format_version": FORMAT_VERSION, "rehearsal": self.is_rehearsal, "results": results}
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, json.dumps(stored, indent=1) + "\n")
