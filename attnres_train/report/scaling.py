"""The fit L = A C^-a of each scheme, and the compute that one scheme saves against another. C is in PFLOP/s-days."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from attnres_train.report.experiments import Experiment, Spread, grouped

PFLOPS_DAY = 1e15 * 86400
FEWEST_SIZES = 3  # a line through two points always fits, so nothing would show that it is wrong
_LARGEST_LOG_MULTIPLIER = math.log(1e3)  # beyond this the baseline's fit is too flat to invert


@dataclass(frozen=True)
class Point:
    """One model size of a scheme."""

    experiment: Experiment
    compute: float
    loss: Spread


@dataclass(frozen=True)
class Fit:
    """One scheme's scaling law."""

    scheme: str
    coefficient: float  # A
    exponent: float  # a
    points: list[Point]  # by rising compute

    def loss_at(self, compute: float) -> float:
        return math.exp(math.log(self.coefficient) - self.exponent * math.log(compute))

    @property
    def span(self) -> tuple[float, float]:
        return self.points[0].compute, self.points[-1].compute

    @property
    def largest_miss(self) -> float:
        return max(abs(point.loss.mean - self.loss_at(point.compute)) for point in self.points)


@dataclass(frozen=True)
class Multiplier:
    """The baseline needs `multiplier` x `compute` to reach the loss that the scheme has at `compute`."""

    scheme: str
    baseline: str
    compute: float
    multiplier: float
    extrapolated: bool  # the baseline was not measured on both sides of that


@dataclass(frozen=True)
class Scaling:
    """All schemes' scaling laws, compared."""

    fits: list[Fit]
    multipliers: list[Multiplier]
    notes: list[str]


def fit_scaling(experiments: Sequence[Experiment], metric: str) -> Scaling:
    if len({experiment.size for experiment in experiments}) == 1:
        return Scaling([], [], [f"Too few sizes for a fit: it needs {FEWEST_SIZES}, and all runs have one model."])
    candidates = [point for experiment in experiments if (point := _point(experiment, metric))]
    points = _one_point_a_size(candidates)
    fits, notes = [], []
    usable = {point.experiment for point in candidates}
    if lacking := [experiment.title for experiment in experiments if experiment not in usable]:
        notes.append(f"No finished run with flops and a finite loss, so not in the fit: {'; '.join(lacking)}.")
    if unused := [point.experiment.title for point in candidates if point not in points]:
        notes.append(
            "A scheme has one point a size: at the token count that most schemes share, the lowest loss. "
            f"Not in the fit: {'; '.join(unused)}."
        )
    for scheme in grouped(experiments, lambda experiment: experiment.scheme):
        scheme_points = sorted(
            (point for point in points if point.experiment.scheme == scheme), key=lambda point: point.compute
        )
        if len(scheme_points) < FEWEST_SIZES:
            notes.append(f"Too few sizes to fit {scheme}: it needs {FEWEST_SIZES}, and has {len(scheme_points)}.")
        elif scheme_points[-1].compute < 1.5 * scheme_points[0].compute:
            notes.append(f"No fit for {scheme}: its models all used about the same compute.")
        else:
            fits.append(_fit(scheme, scheme_points))

    baseline = min(fits, key=lambda fit: not fit.points[0].experiment.is_prenorm, default=None)
    multipliers: list[Multiplier] = []
    for fit in fits:
        if baseline and fit is not baseline:
            low, high = fit.span
            found = [_multiplier(fit, baseline, compute) for compute in (low, math.sqrt(low * high), high)]
            multipliers += filter(None, found)
            if not all(found):
                notes.append(f"No multiplier for {fit.scheme} where a fit barely falls with compute, or rises.")
    return Scaling(fits, multipliers, notes)


def _point(experiment: Experiment, metric: str) -> Point | None:
    flops = experiment.final("flops")
    loss = experiment.final(metric)
    if not flops or not loss or min(flops.mean, loss.mean) <= 0:
        return None
    return Point(experiment, flops.mean / PFLOPS_DAY, loss)


def _one_point_a_size(candidates: Sequence[Point]) -> list[Point]:
    """Keeps trials of the learning rate, or a longer baseline, from bending one scheme's line."""

    def tokens(point: Point) -> float:
        return spread.mean if (spread := point.experiment.final("tokens")) else 0

    budgets = grouped(candidates, lambda point: (point.experiment.size, tokens(point)))

    def preference(point: Point) -> tuple[float, ...]:
        schemes = {other.experiment.scheme for other in budgets[point.experiment.size, tokens(point)]}
        return len(schemes), tokens(point), -point.loss.mean

    rivals = grouped(candidates, lambda point: (point.experiment.scheme, point.experiment.size))
    return [max(points, key=preference) for points in rivals.values()]


def _fit(scheme: str, points: list[Point]) -> Fit:
    """Least squares on the logarithms. Each size counts once, however many seeds it has."""
    slope, intercept = np.polyfit(np.log([p.compute for p in points]), np.log([p.loss.mean for p in points]), 1)
    return Fit(scheme, math.exp(intercept), -float(slope), points)


def _multiplier(fit: Fit, baseline: Fit, compute: float) -> Multiplier | None:
    gain = math.log(baseline.loss_at(compute) / fit.loss_at(compute))
    if fit.exponent <= 0 or abs(gain) >= baseline.exponent * _LARGEST_LOG_MULTIPLIER:
        return None
    multiplier = math.exp(gain / baseline.exponent)
    low, high = baseline.span
    return Multiplier(fit.scheme, baseline.scheme, compute, multiplier, not low <= multiplier * compute <= high)
