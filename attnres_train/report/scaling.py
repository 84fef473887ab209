"""The fit L = A C^-a of each scheme, and the compute that one scheme saves against another. C is in PFLOP/s-days."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from attnres_train.report.estimates import BySeed, Interval, critical_t
from attnres_train.report.experiments import Experiment, Spread, best_of, grouped

PFLOPS_DAY = 1e15 * 86400
FEWEST_SIZES = 3  # a line through two points always fits, so nothing would show that it is wrong
_LARGEST_LOG_MULTIPLIER = math.log(1e3)  # beyond this the baseline's fit is too flat to invert
_PREDICTED_AT = (10, 100)  # times the largest compute, unless another is asked for


@dataclass(frozen=True)
class Point:
    """One model size of a scheme."""

    experiment: Experiment
    compute: float
    loss: Spread
    by_seed: BySeed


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
    interval: Interval | None  # 95%, from the seeds. None unless every size has two


@dataclass(frozen=True)
class Prediction:
    """A scheme's loss at a larger compute, if its power law holds that far."""

    scheme: str
    compute: float
    loss: float
    interval: Interval  # 95%, from the seeds or from the sizes' scatter around the fit, whichever is wider


@dataclass(frozen=True)
class Scaling:
    """All schemes' scaling laws, compared."""

    fits: list[Fit]
    multipliers: list[Multiplier]
    predictions: list[Prediction]
    notes: list[str]


def fit_scaling(experiments: Sequence[Experiment], metric: str, flops: Sequence[float] = ()) -> Scaling:
    """`flops` are the training FLOPs for which to predict the loss."""
    if len({experiment.size for experiment in experiments}) == 1:
        return Scaling([], [], [], [f"Too few sizes for a fit: it needs {FEWEST_SIZES}, and all runs have one model."])
    candidates = [point for experiment in experiments if (point := _point(experiment, metric))]
    points = _one_point_a_size(candidates, metric)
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
            alone = [point.experiment.title for point in scheme_points if len(point.by_seed) == 1]
            if 0 < len(alone) < len(scheme_points):
                notes.append(f"These have one seed, so no error bar, and still count in full: {'; '.join(alone)}.")

    baseline = min(fits, key=lambda fit: not fit.points[0].experiment.is_prenorm, default=None)
    multipliers: list[Multiplier] = []
    for fit in fits:
        if baseline and fit is not baseline:
            low, high = fit.span
            found = [_multiplier(fit, baseline, compute) for compute in (low, math.sqrt(low * high), high)]
            multipliers += filter(None, found)
            if not all(found):
                notes.append(f"No multiplier for {fit.scheme} where a fit barely falls with compute, or rises.")
    largest = max((fit.span[1] for fit in fits), default=0)
    computes = [count / PFLOPS_DAY for count in flops] or [factor * largest for factor in _PREDICTED_AT]
    return Scaling(fits, multipliers, [_prediction(fit, compute) for compute in computes for fit in fits], notes)


def _point(experiment: Experiment, metric: str) -> Point | None:
    flops = experiment.final("flops")
    loss = experiment.final(metric)
    if not flops or not loss or min(flops.mean, loss.mean) <= 0:
        return None
    return Point(experiment, flops.mean / PFLOPS_DAY, loss, experiment.by_seed(metric))


def _one_point_a_size(candidates: Sequence[Point], metric: str) -> list[Point]:
    """Keeps trials of the learning rate, or a longer baseline, from bending one scheme's line."""

    def tokens(point: Point) -> float:
        return point.experiment.budget[0]

    budgets = grouped(candidates, lambda point: (point.experiment.size, tokens(point)))

    def preference(point: Point) -> tuple[float, ...]:
        schemes = {other.experiment.scheme for other in budgets[point.experiment.size, tokens(point)]}
        return len(schemes), tokens(point)

    rivals = grouped(candidates, lambda point: (point.experiment.scheme, point.experiment.size))
    chosen = []
    for points in rivals.values():
        preferred = max(map(preference, points))
        settings = {point.experiment: point for point in points if preference(point) == preferred}
        chosen.append(settings[best_of(list(settings), metric)])
    return chosen


def _fit(scheme: str, points: list[Point], without_seed: str | None = None) -> Fit:
    """Takes least squares on the logarithms. Each size counts once, however many seeds it has."""
    losses = [statistics.fmean(v for seed, v in point.by_seed.items() if seed != without_seed) for point in points]
    slope, intercept = np.polyfit(np.log([point.compute for point in points]), np.log(losses), 1)
    return Fit(scheme, math.exp(intercept), -float(slope), points)


def _margin_from_seeds(figure: Callable[..., float], *fits: Fit) -> float | None:
    """Returns half of a 95% interval by the jackknife. It leaves a seed out of all runs at once, which keeps pairs."""
    points = [point for fit in fits for point in fit.points]
    fewest = min(len(point.by_seed) for point in points)
    if fewest < 2:
        return None
    seeds = {seed for point in points for seed in point.by_seed}
    figures = [figure(*(_fit(fit.scheme, fit.points, seed) for fit in fits)) for seed in sorted(seeds)]
    return critical_t(fewest - 1) * math.sqrt((len(seeds) - 1) * np.var(figures))


def _multiplier(fit: Fit, baseline: Fit, compute: float) -> Multiplier | None:
    def log_multiplier(ours: Fit, theirs: Fit) -> float:
        gain = math.log(theirs.loss_at(compute) / ours.loss_at(compute))
        is_invertible = ours.exponent > 0 and abs(gain) < theirs.exponent * _LARGEST_LOG_MULTIPLIER
        return gain / theirs.exponent if is_invertible else math.nan

    multiplier = math.exp(log_multiplier(fit, baseline))
    if math.isnan(multiplier):
        return None
    margin = _margin_from_seeds(log_multiplier, fit, baseline)
    interval = _around(multiplier, margin) if margin is not None and not math.isnan(margin) else None
    low, high = baseline.span
    return Multiplier(
        fit.scheme, baseline.scheme, compute, multiplier, not low <= multiplier * compute <= high, interval
    )


def _prediction(fit: Fit, compute: float) -> Prediction:
    sizes = np.log([point.compute for point in fit.points])
    misses = [math.log(point.loss.mean / fit.loss_at(point.compute)) for point in fit.points]
    degrees_of_freedom = len(sizes) - 2
    leverage = (1 + (math.log(compute) - sizes.mean()) ** 2 / sizes.var()) / len(sizes)
    from_scatter = critical_t(degrees_of_freedom) * math.sqrt(np.dot(misses, misses) / degrees_of_freedom * leverage)
    from_seeds = _margin_from_seeds(lambda refit: math.log(refit.loss_at(compute)), fit)
    loss = fit.loss_at(compute)
    return Prediction(fit.scheme, compute, loss, _around(loss, max(from_scatter, from_seeds or 0)))


def _around(value: float, log_margin: float) -> Interval:
    factor = math.exp(min(log_margin, 100))
    return value / factor, value * factor
