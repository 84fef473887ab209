"""What a trial found, whether it counts, and whether it beats another."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from attnres_train.tuning.worker import Status

LEAST_GAIN = 0.02  # of a step. Two starts of one setting differ by this much, however even the steps of each are


class Tolerance(NamedTuple):
    """The relative differences from the plain path that rounding explains, also where it changes a token's experts."""

    loss: float
    grad_norm: float


TOLERANCES = {"float32": Tolerance(5e-5, 1e-3), "bfloat16": Tolerance(2e-3, 3e-2), "fp8": Tolerance(1e-2, 1e-1)}


@dataclass
class Trial:
    """One entry of `trials.json`."""

    stage: str
    change: str  # from the best setting until then, in a few words
    keys: dict[str, Any]  # all that the search may change
    status: Status = "ok"
    cause: str | None = None
    details: str = ""  # a crash's traceback or output
    won: bool = False
    step_seconds: float | None = None  # the median of `timed_steps`
    tokens_per_second: float | None = None
    compile_seconds: float | None = None  # what the first step took beyond an ordinary one
    update_seconds: float | None = None
    memory_bytes: int | None = None  # the fullest rank's peak
    wall_seconds: float = 0
    timed_steps: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The time of a step. A trial that does not count is never faster than another."""
        return self.step_seconds if self.status == "ok" and self.step_seconds else math.inf

    @property
    def standard_error(self) -> float:
        """The median's standard error, from the steps' median deviation, as for a normal distribution."""
        deviation = statistics.median(abs(seconds - self.seconds) for seconds in self.timed_steps)
        return 1.86 * deviation / math.sqrt(len(self.timed_steps))


def disagreement(trial: Trial, plain: Trial, tolerance: Tolerance) -> str | None:
    """The first number that differs from the plain path's. One that is not finite differs even from itself."""
    for step, numbers in enumerate(
        zip(trial.losses, plain.losses, trial.grad_norms, plain.grad_norms, strict=False), 1
    ):
        loss, plain_loss, norm, plain_norm = numbers
        compared = [
            ("loss", loss, plain_loss, tolerance.loss),
            ("gradient norm", norm, plain_norm, tolerance.grad_norm),
        ]
        for name, found, wanted, allowed in compared:
            if not math.isfinite(found):
                return f"the {name} of step {step} is {found}"
            if abs(found - wanted) > allowed * abs(wanted):
                return f"the {name} of step {step} is {found:.6g}, and the plain path's {wanted:.6g}"
    return None


def is_faster(trial: Trial, other: Trial, drift: float) -> bool:
    """Whether it wins by more than twice the standard error of the difference, the `drift`, and `LEAST_GAIN`."""
    if math.inf in (trial.seconds, other.seconds):
        return trial.seconds < other.seconds
    noise = max(max(LEAST_GAIN, drift) * other.seconds, 2 * math.hypot(trial.standard_error, other.standard_error))
    return trial.seconds < other.seconds - noise


def drift_among(trials: Iterable[Trial]) -> float:
    """The typical relative difference between two timings of one setting, or 0 while none has been timed twice."""
    by_setting = defaultdict(list)
    for trial in trials:
        if trial.status == "ok":
            by_setting[trial.stage, str(trial.keys)].append(trial.seconds)
    differences = [1 - min(pair) / max(pair) for times in by_setting.values() for pair in pairwise(times)]
    return statistics.median(differences or [0])
