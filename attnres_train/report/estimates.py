"""Differences between seeded runs, with their uncertainty."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from scipy.special import stdtrit

MOST_SEEDS = 1000
_POWER = 0.8

BySeed = Mapping[str, float]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    """One mean less another. Without a second seed there is no standard error or interval."""

    difference: float
    standard_error: float | None
    interval: Interval | None  # 95%
    pairs: int  # the seeds that both sides have. With fewer than two, the sides count as independent

    @property
    def is_shown(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]

    @property
    def seeds_to_settle(self) -> int | None:
        """The pairs that would show a difference of this size four times in five. None beyond `MOST_SEEDS`."""
        if self.standard_error is None or self.pairs < 2:
            return None
        deviation = self.standard_error * math.sqrt(self.pairs)
        for pairs in range(self.pairs + 1, MOST_SEEDS + 1):
            errors = critical_t(pairs - 1) + stdtrit(pairs - 1, _POWER)
            if errors * deviation < abs(self.difference) * math.sqrt(pairs):
                return pairs
        return None


def critical_t(degrees_of_freedom: float) -> float:
    """Returns the half-width of a 95% interval, in standard errors."""
    return float(stdtrit(degrees_of_freedom, 0.975))


def difference_of(ours: BySeed, theirs: BySeed) -> Difference:
    """Runs of one seed share their first weights and their data's order, so most of their noise cancels."""
    paired = [value - theirs[seed] for seed, value in ours.items() if seed in theirs]
    if len(paired) > 1:
        error = statistics.stdev(paired) / math.sqrt(len(paired))
        return _with_interval(statistics.fmean(paired), error, len(paired) - 1, len(paired))
    difference = statistics.fmean(ours.values()) - statistics.fmean(theirs.values())
    if min(len(ours), len(theirs)) < 2:
        return Difference(paired[0] if paired else difference, None, None, len(paired))
    # This is Welch's interval.
    variances = [statistics.variance(side.values()) / len(side) for side in (ours, theirs)]
    weights = variances[0] ** 2 / (len(ours) - 1) + variances[1] ** 2 / (len(theirs) - 1)
    degrees_of_freedom = sum(variances) ** 2 / weights if weights else 1
    return _with_interval(difference, math.sqrt(sum(variances)), degrees_of_freedom, len(paired))


def _with_interval(difference: float, error: float, degrees_of_freedom: float, pairs: int) -> Difference:
    margin = critical_t(degrees_of_freedom) * error
    return Difference(difference, error, (difference - margin, difference + margin), pairs)
