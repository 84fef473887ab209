"""Which figures a report has, with their file names and captions."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from attnres_train.monitor.depth_plots import Depth, compare_depths
from attnres_train.monitor.drawing import as_png
from attnres_train.report.comparison import Comparison
from attnres_train.report.experiments import Experiment, grouped, size_labels
from attnres_train.report.loss_plots import Style, final_losses, gap_curves, loss_curves, scaling_fits, styles_of
from attnres_train.report.run_plots import over_time, sweep_plot

_SEEDS = "the mean over finished seeds, with one standard deviation to each side"
_CAPTIONS = {
    "final_loss": f"Final loss: a dot for each run, and {_SEEDS}.",
    "validation_loss": f"Validation loss: {_SEEDS}. The first fall is cut off.",
    "training_loss": f"Training loss between logged steps: {_SEEDS}. The first fall is cut off.",
    "against_prenorm": "The mean loss less that of the PreNorm in the table above, with its 95% interval.",
    "sweep": f"Final loss against the swept key: {_SEEDS}. A star marks each arm's best.",
    "loss_by_source": f"Training and validation loss by source: {_SEEDS}.",
    "gradient_norm": f"The gradient norm before clipping: {_SEEDS}.",
    "expert_load": f"The busiest and the idlest expert of any layer, against an even share: {_SEEDS}.",
    "task_scores": f"Task scores from training and from `attnres eval`: {_SEEDS}.",
    "scaling": f"The fits, on logarithmic axes. A point is {_SEEDS}.",
    "profiles": "Magnitudes and entropy by depth. For reads, the upper row ends with the output's read.",
    "depth_weights": "Depth weights on a root scale. A row has the embedding, the blocks, then any partial sum.",
    "mixing": "The mixing matrix: the weight of each earlier output in each read. Each map has its own scale.",
}


@dataclass(frozen=True)
class Picture:
    """One drawn figure."""

    file_name: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Pictures:
    """A report's figures, by section."""

    final: list[Picture]
    curves: list[Picture]
    sweeps: list[list[Picture]]  # for each of the comparison's
    over_time: list[Picture]
    scaling: list[Picture]
    depth: dict[str, list[Picture]]  # by the label of a model size

    def __iter__(self) -> Iterator[Picture]:
        for pictures in (self.final, *self.sweeps, self.curves, self.over_time, self.scaling, *self.depth.values()):
            yield from pictures


def draw(comparison: Comparison) -> Pictures:
    styles = styles_of(comparison.experiments)
    sizes = grouped(comparison.experiments, lambda experiment: experiment.size)
    labels = size_labels(comparison.experiments)
    depth = {}
    for number, (size, experiments) in enumerate(sizes.items(), start=1):
        figures = compare_depths(
            [found for experiment in experiments if (found := _last_depth(experiment, styles[experiment]))]
        )
        suffix = f"_size{number}" if len(sizes) > 1 else ""
        depth[labels[size]] = [
            picture for name, figure in figures.items() for picture in _picture(name, figure, suffix)
        ]
    return Pictures(
        final=_picture("final_loss", final_losses(comparison, styles)),
        curves=_picture("validation_loss", loss_curves(styles, "val_loss"))
        + _picture("training_loss", loss_curves(styles, "loss"))
        + _picture("against_prenorm", gap_curves(comparison, styles)),
        sweeps=[
            _picture("sweep", sweep_plot(sweep, comparison.metric), f"_{number}")
            for number, sweep in enumerate(comparison.sweeps, 1)
        ],
        over_time=_picture("loss_by_source", over_time(styles, ["data/loss/", "val_loss/"]))
        + _picture("gradient_norm", over_time(styles, ["grad_norm"], "log"))
        + _picture("expert_load", over_time(styles, ["expert_load_"]))
        + _picture("task_scores", over_time(styles, ["eval/"])),
        scaling=_picture("scaling", scaling_fits(comparison, styles)),
        depth={label: pictures for label, pictures in depth.items() if pictures},
    )


def _picture(name: str, figure: Figure | None, suffix: str = "") -> list[Picture]:
    return [Picture(f"{name}{suffix}.png", _CAPTIONS[name], as_png(figure))] if figure else []


def _last_depth(experiment: Experiment, style: Style) -> Depth | None:
    """The mean over the runs that reached the experiment's last diagnosed step."""
    diagnosed = [run for run in experiment.runs if run.diagnostics]
    if not diagnosed:
        return None
    latest = max(diagnosed, key=lambda run: run.diagnosed_step)
    runs = [run for run in diagnosed if run.diagnosed_step == latest.diagnosed_step]
    means = {}
    for key, array in latest.diagnostics.items():
        alike = [run.diagnostics[key] for run in runs if np.shape(run.diagnostics.get(key, ())) == array.shape]
        means[key] = np.ma.masked_invalid(alike).mean(axis=0).filled(np.nan)
    seeds = f", {len(runs)} runs" if len(runs) > 1 else ""
    unfinished = "" if any(run.finished for run in runs) else ", not finished"
    return Depth(f"{experiment.title}\nstep {latest.diagnosed_step}{seeds}{unfinished}", style.colour, means)
