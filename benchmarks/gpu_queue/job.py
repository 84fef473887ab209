"""What the queue knows of a job, and what a job knows of the queue."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

Figures = dict[str, Any]  # with `passed` false, or an `error`, the job has failed


@dataclass(frozen=True)
class Job:
    """A function that runs in a process of its own. It returns its figures, or yields them as pairs."""

    name: str
    about: str
    target: str  # MODULE:FUNCTION. It takes a Context, and then the arguments
    arguments: tuple[str | int, ...] = ()
    seconds: int = 200  # its timeout
    share: float = 1.0  # of an 80 GB card or of 16 cores, whichever is more. What is timed takes all
    needs: tuple[str, ...] = ()  # modules, without which it is skipped
    needs_gpu: bool = False  # even in a rehearsal
    warms: tuple[str, ...] = ()  # patterns of the jobs whose kernels it compiles. Such a job has no result


@dataclass(frozen=True)
class Context:
    """Where a job runs."""

    device: str  # "cpu" in a rehearsal
    text: Path  # holds the token files `train` and `validation`
    folder: Path  # the job's own, which it finds again after it was cut off
    seconds: float  # its timeout

    @property
    def is_rehearsal(self) -> bool:
        return self.device == "cpu"
