"""The process in which one rank takes part in one trial. Its supervisor ends it, whatever state it is in."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from attnres_parallel.runtime.errors import InputError, is_out_of_memory
from attnres_train.config import targets
from attnres_train.config.secrets import concealed
from attnres_train.config.typed import as_plain
from attnres_train.schema.config import Config

if TYPE_CHECKING:
    from attnres_train.training.job import Job

Status = Literal["ok", "out of memory", "crashed", "hung", "other numbers", "refused", "out of time"]

_CACHE_POLL_SECONDS = 3.0


class Task(NamedTuple):
    """What all ranks' workers do together: `function(job, pulse, *arguments)`."""

    function: str  # as `module:name`, since importing it may start CUDA, which a supervisor must not
    config: Config  # of the job
    arguments: tuple[Any, ...]
    patience: float  # the seconds that it may take until its first sign of life


class Failure(NamedTuple):
    """Why a trial gave no result."""

    status: Status
    cause: str
    details: str = ""
    may_be_an_echo: bool = False  # a worker that dies makes the others' collectives raise


class Result(NamedTuple):
    """What a task's function returned."""

    value: Any


class Pulse:
    """Tells the job's watchdog and the supervisor how long the next sign of life may take."""

    def __init__(self, job: "Job", send: Callable[[object], None], seconds: float) -> None:
        self._watchdog = job.watchdog
        self._send = send
        self.expect(seconds)

    def expect(self, seconds: float) -> None:
        self._seconds = seconds
        self._watchdog.expect_progress_within(seconds)
        self._send(seconds)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Compilers can take many minutes. They are not stuck as long as they add to their caches."""
        is_done = threading.Event()

        def watch() -> None:
            seen = _newest_in_caches()
            while not is_done.wait(_CACHE_POLL_SECONDS):
                if (newest := _newest_in_caches()) != seen:
                    seen = newest
                    self._watchdog.report_progress()
                    self._send(self._seconds)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()


def work(task: Task, environment: dict[str, str], log: Path, pipe: Connection) -> None:
    """Sends `pipe` the seconds that each next message may take, and at last a `Result` or a `Failure`."""
    os.setsid()  # the supervisor ends this group, with its compilers. A terminal's Ctrl-C is for the supervisor alone
    os.environ.update(environment)
    with log.open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    with suppress(OSError):  # if the host runs out of memory, Linux should end this process and no other
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            pipe.send(message)

    def report(outcome: Result | Failure) -> None:
        send(outcome)
        time.sleep(10**6)  # had it ended, the other ranks would report that in place of the cause

    try:
        from attnres_train.training.job import join_job

        targets.allow(targets.modules_in(as_plain(task.config)))
        with join_job([task.config]) as job:
            job.watchdog.on_failure = lambda reason: send(Failure("hung", reason))
            try:
                outcome: Result | Failure = Result(
                    resolve_name(task.function)(job, Pulse(job, send, task.patience), *task.arguments)
                )
            except Exception as error:
                outcome = _failure_from(error)
            job.watchdog.expect_progress_within(10**6)
            report(outcome)
    except Exception as error:
        report(_failure_from(error))


def _failure_from(error: Exception) -> Failure:
    if isinstance(error, InputError):
        return Failure("refused", concealed(str(error)))
    summary = concealed(traceback.format_exception_only(error)[0]).strip().splitlines()[0]
    details = concealed("".join(traceback.format_exception(error)))
    status: Status = "out of memory" if is_out_of_memory(error) else "crashed"
    return Failure(status, summary, details, may_be_an_echo=status == "crashed")


def _end_with_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor
    supervisor.join()
    os.killpg(0, signal.SIGKILL)


def _newest_in_caches() -> float:
    newest = 0.0
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        with suppress(KeyError, OSError):  # a compiler makes its folder when it needs it, and renames its drafts
            newest = max([newest, *(entry.stat().st_mtime for entry in os.scandir(os.environ[name]))])
    return newest
