"""Draws sweeps, and what explains a run over time: losses by source, gradient norm, expert load and task scores."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullLocator

from attnres_train.monitor.drawing import add_legend, colour, literal, wrapped
from attnres_train.report.comparison import LOSSES
from attnres_train.report.experiments import Experiment
from attnres_train.report.loss_plots import Style, curves_of, draw_curve, mark_stages
from attnres_train.report.sweeps import Sweep

_COLUMNS = 3
_MOST_PANELS = 24


def sweep_plot(sweep: Sweep, metric: str) -> Figure:
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, arm in enumerate(sweep.arms):
        shade = colour(index)
        points = [
            (trial.value, trial.loss.mean, trial.loss.std or 0) for trial in arm.trials if trial.value is not None
        ]
        if points:
            swept, means, spreads = zip(*points, strict=True)
            axes.errorbar(swept, means, spreads, fmt="o-", color=shade, markersize=4, capsize=3)
        if arm.best.value is None:
            axes.axhline(arm.best.loss.mean, color=shade, linestyle=":")
        else:
            axes.plot(arm.best.value, arm.best.loss.mean, "*", color=shade, markersize=14)
    values = sorted({value for arm in sweep.arms for value in arm.values})
    axes.set_xscale("log" if 0 < 4 * values[0] <= values[-1] else "linear")
    axes.set_xticks(values, [f"{value:g}" for value in values])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel=literal(sweep.key), ylabel=f"final {LOSSES[metric]}, nats a token")
    axes.grid(alpha=0.25)
    add_legend(figure, [(arm.label, Line2D([], [], color=colour(index))) for index, arm in enumerate(sweep.arms)])
    return figure


def over_time(styles: dict[Experiment, Style], beginnings: Sequence[str], scale: str = "linear") -> Figure | None:
    """A panel for each metric whose name begins so."""
    logged = {name for experiment in styles for run in experiment.runs for name in run.metrics}
    curves = {
        name: drawn
        for name in sorted(name for name in logged if name.startswith(tuple(beginnings)))[:_MOST_PANELS]
        if (
            drawn := [
                (style, *curve)
                for experiment, style in styles.items()
                for curve in curves_of(experiment, "tokens", name)
            ]
        )
    }
    if not curves:
        return None
    columns = min(len(curves), _COLUMNS)
    rows = -(-len(curves) // columns)
    figure = Figure(figsize=(max(8, 4.3 * columns), 3.3 * rows), layout="constrained")
    for place, (name, drawn) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for style, curve, dashes in drawn:
            draw_curve(axes, curve, style.colour, dashes)
        mark_stages(axes, styles, "tokens")
        axes.set(title=literal(wrapped(name, 45)), xlabel="tokens", yscale=scale)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params(axis="x", nbins=5)
        axes.grid(alpha=0.25)
    shown = dict.fromkeys(style for drawn in curves.values() for style, _, _ in drawn)
    add_legend(figure, [(style.label, Line2D([], [], color=style.colour)) for style in shown])
    return figure
