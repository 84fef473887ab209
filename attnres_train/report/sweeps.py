"""What a sweep was for: the best value of each swept key in each arm, and how far that can be trusted."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from attnres_train.report.experiments import Experiment, Settings, Spread, best_of, grouped, labels_of


@dataclass(frozen=True)
class Trial:
    """One value of the swept key."""

    value: float | None  # None in an arm that lacks the key, as PreNorm lacks the options of AttnRes
    experiment: Experiment
    loss: Spread


@dataclass(frozen=True)
class Arm:
    """Experiments that differ only in the swept key."""

    label: str
    trials: list[Trial]  # by rising value
    values: list[float]  # also those that diverged
    metric: str

    @property
    def best(self) -> Trial:
        best = best_of([trial.experiment for trial in self.trials], self.metric)
        return next(trial for trial in self.trials if trial.experiment is best)

    @property
    def flags(self) -> list[str]:
        flags = ["one seed"] * (self.best.loss.count == 1)
        if len(self.values) > 1 and self.best.value in (min(self.values), max(self.values)):
            flags.append("at the edge of the grid")
        if len({run.validation_samples for trial in self.trials for run in trial.experiment.runs}) > 1:
            flags.append("other validation samples")
        return flags + ["not swept"] * (len(self.values) < 2)


@dataclass(frozen=True)
class Sweep:
    """The arms of one numeric key."""

    key: str
    arms: list[Arm]


def find_sweeps(experiments: Sequence[Experiment], metric: str) -> list[Sweep]:
    """A key is swept if two experiments differ in nothing else."""
    keys = dict.fromkeys(
        key for experiment in experiments for key, text in experiment.settings if _number(text) is not None
    )
    sweeps = (Sweep(key, _arms(experiments, key, metric)) for key in keys)
    return [sweep for sweep in sweeps if any(len(arm.values) > 1 for arm in sweep.arms)]


def _arms(experiments: Sequence[Experiment], key: str, metric: str) -> list[Arm]:
    def others(experiment: Experiment) -> Settings:
        return tuple(item for item in experiment.settings if item[0] != key)

    groups = grouped(
        (
            experiment
            for experiment in experiments
            if experiment.finished or any(run.diverged for run in experiment.runs)
        ),
        others,
    )
    labels = labels_of(list(groups))
    arms = []
    for settings, members in groups.items():
        values = {member: _number(dict(member.settings).get(key, "")) for member in members}
        trials = [
            Trial(value, experiment, loss) for experiment, value in values.items() if (loss := experiment.final(metric))
        ]
        if trials:
            trials.sort(key=lambda trial: -math.inf if trial.value is None else trial.value)
            arms.append(
                Arm(labels[settings], trials, [value for value in values.values() if value is not None], metric)
            )
    return arms


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text) if math.isfinite(float(text)) else None
    return None
