"""The weight gradients that are still to be computed, and which of them run while an exchange is under way.

A weight's gradient is a third of its arithmetic, and nothing waits for it until the step ends. So backward passes put
these off, and every exchange takes its share of them as cover: in that pass, and in the next microbatch's forward pass.
The choice rests on nominal sizes alone, never on a clock or the routing, so all ranks of a stage make it alike.
It is pure data, which `attnres plan` shares.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

Job = TypeVar("Job")


class Cover(NamedTuple):
    """How one pass uses the backlog. Work is in FLOPs."""

    exchanges: tuple[float, ...] = ()  # their sizes, in order
    work: float = 0  # to be spread over them
    most_held: float = math.inf  # beyond this, the oldest jobs run at once


class WgradBacklog(Generic[Job]):
    """Deferred wgrad jobs. Each method gives those to run now, oldest first, so every sum keeps its order."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Hashable, float, Job]] = deque()
        self._held = 0.0
        self.begin(Cover(), None)

    def __len__(self) -> int:
        return len(self._jobs)

    def begin(self, cover: Cover, key: Hashable | None) -> None:
        """A pass. With a `key`, its own jobs wait until `finish(key)` at the latest."""
        self._key = key
        self._most_held = cover.most_held
        self._exchanges = deque(cover.exchanges)
        self._work = min(cover.work, self._held) if key is None else cover.work

    def add(self, job: Job, work: float) -> Iterator[Job]:
        self._jobs.append((self._key, work, job))
        self._held += work
        while self._jobs and (self._key is None or self._held > self._most_held):
            yield self._pop()

    def cover(self) -> Iterator[Job]:
        """For the pass's next exchange. A job runs if at least half of it is due, and the first one in any case."""
        if not self._exchanges:
            return
        size = self._exchanges.popleft()
        due = self._work * size / (size + sum(self._exchanges))
        done = 0.0
        while self._jobs and (not done or done + self._jobs[0][1] / 2 < due):
            done += self._jobs[0][1]
            yield self._pop()

    def finish(self, key: Hashable) -> Iterator[Job]:
        waiting = [place for place, (own, _, _) in enumerate(self._jobs) if own == key]
        for _ in range(max(waiting, default=-1) + 1):
            yield self._pop()

    def _pop(self) -> Job:
        _, work, job = self._jobs.popleft()
        self._held -= work
        self._work -= work
        return job
