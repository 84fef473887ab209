"""One step of training, as the trainer fills it in and its callbacks see it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from attnres_train.data.loader import LoadedBatch
from attnres_train.training.engine import StepResult


@dataclass
class Step:
    """`loaded` and `result` are there once the passes have run, and `metrics` once the update has."""

    number: int
    is_planned_end: bool
    ends_period: bool  # the next step needs another engine
    loaded: LoadedBatch = field(init=False)
    result: StepResult = field(init=False)
    stop_reason: str | None = None  # a request to stop now, when time may be short
    was_skipped: bool = False
    metrics: dict[str, float] = field(default_factory=dict)  # a callback may add to them
    has_news: bool = False  # a callback has found something, so the step gets a row in the log
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by part

    @property
    def is_last(self) -> bool:
        return self.is_planned_end or self.stop_reason is not None

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started
