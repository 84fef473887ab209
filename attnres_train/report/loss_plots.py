"""Draws loss curves, final losses and the scaling fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from attnres_train.monitor.drawing import Floats, add_legend, colour, literal, wrapped
from attnres_train.report.comparison import LOSSES, Comparison
from attnres_train.report.estimates import difference_of
from attnres_train.report.experiments import Experiment, grouped, size_labels
from attnres_train.report.runs import Run

_AXES = {"tokens": "tokens", "flops": "training FLOPs", "seconds": "training time, seconds"}
_MOST_MARKS = 12
_PALEST = 0.6  # the share of white in the smallest size's colour
_EARLY_SHARE = 0.15  # of a curve. Its first fall may leave the plot, or the gaps at the end would be too small to see.


@dataclass(frozen=True)
class Style:
    """How an experiment is drawn."""

    label: str
    colour: str


@dataclass(frozen=True)
class Curve:
    """A metric along an axis, over several seeds."""

    x: Floats
    mean: Floats
    margin: Floats  # of its band, to each side
    runs: int


def styles_of(experiments: Sequence[Experiment]) -> dict[Experiment, Style]:
    """On a ladder of sizes, a scheme keeps one colour, which is paler for the smaller sizes."""
    sizes = size_labels(experiments)
    rivals = grouped(experiments, lambda experiment: (experiment.scheme, experiment.size))
    hues: dict[str, int] = {}
    styles = {}
    for experiment in experiments:
        if len(sizes) > 1 and len(rivals[experiment.scheme, experiment.size]) == 1:
            hue, label = experiment.scheme, f"{experiment.scheme}, {sizes[experiment.size]}"
            white = _PALEST * (1 - list(sizes).index(experiment.size) / (len(sizes) - 1))
        else:
            hue, label, white = experiment.title, experiment.title, 0
        red, green, blue = (part + white * (1 - part) for part in to_rgb(colour(hues.setdefault(hue, len(hues)))))
        styles[experiment] = Style(label, to_hex((red, green, blue)))
    return styles


def loss_curves(styles: dict[Experiment, Style], metric: str) -> Figure | None:
    runs = [run for experiment in styles for run in experiment.runs]
    names = [name for name in _AXES if any(_curve([run], name, metric) for run in runs)]
    if not names:
        return None
    figure = Figure(figsize=(4 + 3 * len(names), 4.6), layout="constrained")
    grid = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    legend: dict[str, Artist] = {}
    curves = []
    for axes, name in zip(grid, names, strict=True):
        ends = []
        for experiment, style in styles.items():
            for curve, dashes in curves_of(experiment, name, metric):
                draw_curve(axes, curve, style.colour, dashes)
                legend[style.label] = Line2D([], [], color=style.colour)
                curves.append((curve, dashes == "-"))
                ends += [curve.x[-1]] if dashes == "-" else []
        if ends and 0 < 5 * min(ends) < max(ends):
            axes.set(xscale="log", xlim=(_EARLY_SHARE / 2 * min(ends), 1.2 * max(ends)))
        mark_stages(axes, styles, name)
        axes.set_xlabel(_AXES[name])
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:.3g}") if name == "flops" else EngFormatter(sep=""))
        axes.locator_params(axis="x", **({"nbins": 5} if axes.get_xscale() == "linear" else {"numticks": 6}))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.25)
    grid[0].set_ylabel(f"{LOSSES[metric]}, nats a token")
    _zoom_to_late_losses(grid[0], curves)
    if not all(finished for _, finished in curves):
        legend["not finished"] = Line2D([], [], color="grey", linestyle="--")
    add_legend(figure, list(legend.items()))
    return figure


def curves_of(experiment: Experiment, name: str, metric: str) -> list[tuple[Curve, str]]:
    """With their line styles: one for the finished seeds, and a dashed one for each other run."""
    bundles = [(experiment.finished, "-"), *(([run], "--") for run in experiment.runs if not run.finished)]
    return [(curve, dashes) for seeds, dashes in bundles if (curve := _curve(seeds, name, metric))]


def gap_curves(comparison: Comparison, styles: dict[Experiment, Style]) -> Figure | None:
    """Schemes differ by hundredths of a nat, which the curves themselves barely show."""
    metric = comparison.metric
    by_number = {experiment.number: experiment for experiment in comparison.experiments}
    gaps = {
        experiment: curve
        for experiment, final in comparison.gaps.items()
        if (curve := _gap(experiment, by_number[final.baseline], metric))
    }
    if not gaps:
        return None
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for experiment, gap in gaps.items():
        draw_curve(axes, gap, styles[experiment].colour, "-")
    mark_stages(axes, gaps, "tokens")
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set(xlabel="tokens", ylabel=f"{LOSSES[metric]} less PreNorm's, nats")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    shown = dict.fromkeys(styles[experiment] for experiment in gaps)
    add_legend(figure, [(style.label, Line2D([], [], color=style.colour)) for style in shown])
    return figure


def _gap(experiment: Experiment, twin: Experiment, metric: str) -> Curve | None:
    """Its band is the 95% interval. It has only the tokens that all runs logged, since the gap is so small."""
    sides = [{run.seed: _by_tokens(run, metric) for run in arm.finished} for arm in (experiment, twin)]
    sides = [{seed: losses for seed, losses in side.items() if losses} for side in sides]
    if not all(sides):
        return None
    tokens = sorted(set.intersection(*(set(losses) for side in sides for losses in side.values())))
    found = [difference_of(*({seed: side[seed][count] for seed in side} for side in sides)) for count in tokens]
    means = [gap.difference for gap in found]
    margins = [gap.interval[1] - gap.difference if gap.interval else 0 for gap in found]
    return Curve(np.array(tokens), np.array(means), np.array(margins), len(sides[0])) if tokens else None


def _by_tokens(run: Run, metric: str) -> dict[float, float]:
    tokens = run.metrics.get("tokens", {})
    losses = run.series(metric)
    return {tokens[step]: loss for step, loss in losses.items() if step in tokens and np.isfinite(loss)}


def mark_stages(axes: Axes, experiments: Iterable[Experiment], name: str) -> None:
    """Draws a line where a stage of a recipe or a fork begins, on an axis of the metric `name`."""
    marks: dict[tuple[str, float], float] = {}
    for run in (run for experiment in experiments for run in experiment.runs if name in run.metrics):
        steps, values = zip(*run.metrics[name].items(), strict=True)
        for stage, step in run.stages.items():
            marks.setdefault((stage, step), float(np.interp(step, steps, values)))
    for (stage, _), place in list(marks.items())[:_MOST_MARKS]:
        axes.axvline(place, color="grey", linestyle=":", linewidth=1)
        where = {"xycoords": axes.get_xaxis_transform(), "ha": "right", "va": "top", "rotation": 90}
        axes.annotate(literal(stage), (place, 0.98), color="grey", fontsize=8, **where)  # type: ignore[arg-type]


def _curve(runs: Sequence[Run], name: str, metric: str) -> Curve | None:
    """The mean over the runs that log both. Thinning may have left them different steps, so it interpolates."""
    runs = [run for run in runs if name in run.metrics and np.isfinite([*run.metrics.get(metric, {}).values()]).any()]
    if not runs:
        return None
    places, values = ([run.series(key) for run in runs] for key in (name, metric))
    first = max(map(min, places + values))
    last = min(map(max, places + values))
    steps = sorted({step for log in values for step in log if first <= step <= last})
    x, losses = (
        np.array([np.interp(steps, list(log), list(log.values())) for log in logs]) for logs in (places, values)
    )
    return Curve(x.mean(0), losses.mean(0), losses.std(0, ddof=min(1, len(runs) - 1)), len(runs)) if steps else None


def draw_curve(axes: Axes, curve: Curve, colour: str, dashes: str) -> None:
    marker = "." if len(curve.x) <= 8 else ""  # a single validation would otherwise be invisible
    axes.plot(curve.x, curve.mean, color=colour, linestyle=dashes, linewidth=1.2, marker=marker)
    low, high = curve.mean - curve.margin, curve.mean + curve.margin
    axes.fill_between(curve.x, low, high, color=colour, alpha=0.2, linewidth=0)


def _zoom_to_late_losses(axes: Axes, curves: Sequence[tuple[Curve, bool]]) -> None:
    """Every curve keeps a part in view: a finished one all that is late, an unfinished one its best."""
    any_finished = any(finished for _, finished in curves)
    shown = []
    for curve, finished in curves:
        late = curve.mean[np.isfinite(curve.mean) & (curve.x >= _EARLY_SHARE * curve.x[-1])]
        shown += list(late) if finished or not any_finished else sorted(late)[:1]
    if shown and (margin := 0.08 * (max(shown) - min(shown))):
        axes.set_ylim(min(shown) - margin, max(shown) + margin)


def final_losses(comparison: Comparison, styles: dict[Experiment, Style]) -> Figure | None:
    spreads = {
        experiment: spread for experiment in comparison.experiments if (spread := experiment.final(comparison.metric))
    }
    if not spreads:
        return None
    figure = Figure(figsize=(13, 1.1 + 0.32 * len(spreads)), layout="constrained")
    axes = figure.subplots()
    for row, (experiment, spread) in enumerate(spreads.items()):
        shade = styles[experiment].colour
        losses = np.array([run.final(comparison.metric) for run in experiment.finished], dtype=float)
        axes.errorbar(spread.mean, row, xerr=spread.std, color=shade, marker="|", markersize=14, capsize=3)
        axes.plot(losses, [row] * len(losses), "o", color=shade, alpha=0.45, markersize=5)
    axes.set_yticks(range(len(spreads)), [literal(wrapped(experiment.title, 70)) for experiment in spreads])
    axes.set(ylim=(len(spreads) - 0.5, -0.5), xlabel=f"final {LOSSES[comparison.metric]}, nats a token")
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.grid(alpha=0.25)
    return figure


def scaling_fits(comparison: Comparison, styles: dict[Experiment, Style]) -> Figure | None:
    if not comparison.scaling.fits:
        return None
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    legend = []
    for fit in comparison.scaling.fits:
        shade = styles[fit.points[-1].experiment].colour
        compute, losses = [point.compute for point in fit.points], [point.loss for point in fit.points]
        means = [loss.mean for loss in losses]
        stds = [loss.std or 0 for loss in losses]
        axes.errorbar(compute, means, stds, fmt="o", color=shade, markersize=4, capsize=3)
        (line,) = axes.plot(fit.span, [fit.loss_at(end) for end in fit.span], color=shade, linewidth=1.2)
        legend.append((f"{fit.scheme}: {fit.coefficient:.4g} C^{-fit.exponent:.4f}", line))
    axes.set(xscale="log", yscale="log", xlabel="C, PFLOP/s-days", ylabel=f"final {LOSSES[comparison.metric]}")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    for set_formatter in (
        axes.xaxis.set_major_formatter,
        axes.yaxis.set_major_formatter,
        axes.yaxis.set_minor_formatter,
    ):
        set_formatter(StrMethodFormatter("{x:.4g}"))
    axes.grid(alpha=0.25, which="both")
    add_legend(figure, legend)
    return figure
