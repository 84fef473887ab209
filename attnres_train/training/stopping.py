"""Requests to save and stop. Whichever rank gets one, all ranks act on it after the same step."""

import signal
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from types import FrameType

from attnres_train.schema.sections import RunConfig

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
# A later one wins: those that a person gives must not be taken for preemption, which launchers requeue.
_REASONS = ("time limit", *(number.name for number in _SIGNALS), "stop file")
_ECHO_SECONDS = 1.0  # a terminal and a launcher may both pass on one Ctrl-C


class StopRequests:
    """Collects signals, the time limit and the stop file. Make it early: signals then no longer end the process."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._signalled: dict[str, float] = {}
        is_main = threading.current_thread() is threading.main_thread()  # no other thread gets signals
        self._earlier = {number: signal.signal(number, self._note) for number in _SIGNALS if is_main}

    def restore_signals(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    @property
    def is_signalled(self) -> bool:
        return bool(self._signalled)

    def flags(self, run: RunConfig, rank: int) -> dict[str, bool]:
        """For each reason to stop, whether this rank has it."""
        reasons = list(self._signalled)
        if run.time_limit_minutes and time.monotonic() - self._started > 60 * run.time_limit_minutes:
            reasons.append("time limit")
        with suppress(OSError):  # a hiccup of the file system is no reason to end the run
            if rank == 0 and stop_file(run).exists():
                reasons.append("stop file")
        return {reason: reason in reasons for reason in _REASONS}

    def ignore_further_signals(self) -> None:
        """Python drops its handlers as it exits, and a late signal would then spoil the exit code."""
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def _note(self, number: int, _: FrameType | None) -> None:
        first = self._signalled.setdefault(signal.Signals(number).name, time.monotonic())
        if number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            raise KeyboardInterrupt


def stop_reason_among(raised: Collection[str]) -> str | None:
    """Given the flags that any rank has raised."""
    return next((reason for reason in reversed(_REASONS) if reason in raised), None)


def stop_file(run: RunConfig) -> Path:
    return Path(run.dir) / "STOP"
