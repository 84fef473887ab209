"""Marks where a rank waits for others: for the profiler, the watchdog and the split of a step's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch.profiler import record_function


class WaitTimer:
    """Sums the waits within its last `timing`. On a GPU the stream waits, so events take the clock's place."""

    current: ClassVar["WaitTimer | None"] = None

    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self._spans: list[tuple[Any, Any]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        self._spans.clear()
        WaitTimer.current = self
        try:
            yield
        finally:
            WaitTimer.current = None

    @contextmanager
    def span(self) -> Iterator[None]:
        if self._is_gpu and torch.cuda.is_current_stream_capturing():  # a graph's events cannot be timed
            yield
            return
        began = self._now()
        yield
        self._spans.append((began, self._now()))

    def seconds(self) -> float:
        if self._is_gpu and self._spans:
            torch.cuda.synchronize()
        return sum(began.elapsed_time(ended) / 1e3 if self._is_gpu else ended - began for began, ended in self._spans)

    def _now(self) -> Any:
        if not self._is_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


_waits: list[str] = []  # that have begun and not ended


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    _waits.append(what)
    try:
        with record_function(f"wait for {what}"), WaitTimer.current.span() if WaitTimer.current else nullcontext():
            yield
    finally:
        _waits.pop()


def is_in_a_wait() -> bool:
    return bool(_waits)
