"""Which jobs are left, and which of them start now."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from benchmarks.gpu_queue.job import Job
from benchmarks.gpu_queue.results import Result, Results

MOST_TRIES = 2  # the second finds the kernels that the first compiled
_USUAL_TIME = 1 / 3  # of a job's timeout; with less left of a piece it would only be cut off


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def pending(
    jobs: Sequence[Job], results: Results, source: str, warmed: Collection[str] = (), again: bool = False
) -> list[Job]:
    """In their order, but one that has run out of time goes behind the rest. `again` ignores the results."""
    known = {job.name: None if again else results.of(job.name, source) for job in jobs}
    left = [job for job in jobs if not job.warms and not _is_settled(known[job.name])]
    warm_ups = [job for job in jobs if job.name not in warmed and any(matches(each.name, job.warms) for each in left)]
    chosen = []
    for job in jobs:
        if job in left or job in warm_ups:
            result = known[job.name]
            chosen.append(alone(job) if result and result.status == "crowded out" else job)
    return sorted(chosen, key=lambda job: earlier.tries if (earlier := known[job.name]) else 0)


def alone(job: Job) -> Job:
    return replace(job, share=1.0)


def startable(waiting: Sequence[Job], running: Sequence[Job], seconds_left: float, most: int) -> list[Job]:
    """Jobs run side by side while their shares fit. None overtakes one that waits for the whole machine."""
    chosen: list[Job] = []
    for job in waiting:
        if seconds_left < _USUAL_TIME * job.seconds:
            continue
        together = [*running, *chosen, job]
        if len(together) <= most and round(sum(each.share for each in together), 6) <= 1:
            chosen.append(job)
        if job.share >= 1:
            break
    return chosen


def _is_settled(result: Result | None) -> bool:
    if result is None:
        return False
    return result.has_verdict or (result.status == "timed out" and result.tries >= MOST_TRIES)
