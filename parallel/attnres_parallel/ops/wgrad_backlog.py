"""The weight gradients that are still to be computed, and which of them run while a collective is under way.

A weight's gradient is a third of its arithmetic, and nothing waits for it until the step ends. So backward passes put
these off, and every collective overlaps with a share of them: in that pass, or the next microbatch's forward pass.
The choice rests on nominal sizes alone, never on a clock or the routing, so all ranks of a stage make it alike.
It is pure data, which `attnres plan` shares.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

Task = TypeVar("Task")


class OverlapBudget(NamedTuple):
    """How one pass uses the backlog. Work is in FLOPs."""

    collectives: tuple[float, ...] = ()  # their sizes, in order
    work: float = 0  # to be spread over them
    most_held: float = math.inf  # beyond this, the oldest jobs run at once


class WgradBacklog(Generic[Task]):
    """Deferred wgrad jobs. Each method gives those to run now, oldest first, so every sum keeps its order."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Hashable, float, Task]] = deque()
        self._held = 0.0
        self.begin(OverlapBudget(), None)

    def __len__(self) -> int:
        return len(self._jobs)

    def begin(self, budget: OverlapBudget, key: Hashable | None) -> None:
        """A pass. With a `key`, its own jobs wait until `finish(key)` at the latest."""
        self._key = key
        self._most_held = budget.most_held
        self._collectives = deque(budget.collectives)
        self._work = min(budget.work, self._held) if key is None else budget.work

    def add(self, job: Task, work: float) -> Iterator[Task]:
        self._jobs.append((self._key, work, job))
        self._held += work
        while self._jobs and (self._key is None or self._held > self._most_held):
            yield self._pop()

    def overlap(self) -> Iterator[Task]:
        """Gives the jobs for the pass's next collective.

        A job runs if at least half of it is due, and the first one in any case.
        """
        if not self._collectives:
            return
        size = self._collectives.popleft()
        due = self._work * size / (size + sum(self._collectives))
        done = 0.0
        while self._jobs and (not done or done + self._jobs[0][1] / 2 < due):
            done += self._jobs[0][1]
            yield self._pop()

    def finish(self, key: Hashable) -> Iterator[Task]:
        waiting = [place for place, (job_key, _, _) in enumerate(self._jobs) if job_key == key]
        for _ in range(max(waiting, default=-1) + 1):
            yield self._pop()

    def _pop(self) -> Task:
        _, work, job = self._jobs.popleft()
        self._held -= work
        self._work -= work
        return job
