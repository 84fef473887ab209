"""The report's numbers, and what a reader must know to trust them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from attnres_train.report.comparable import comparable
from attnres_train.report.estimates import Difference, difference_of
from attnres_train.report.experiments import Experiment, group_runs, prenorm_twin
from attnres_train.report.runs import COSTS, TAIL_SHARE, Run
from attnres_train.report.scaling import Scaling, fit_scaling
from attnres_train.report.sweeps import Arm, Sweep, find_sweeps
from attnres_train.report.verdicts import Verdict, find_verdicts

FORMAT_VERSION = 1
LOSSES = {"val_loss": "validation loss", "loss": "training loss"}
TAIL = f"the mean over the last {TAIL_SHARE:.0%} of the steps"
_KEYS_THAT_DEFINE_THE_LOSS = ("data.", "eval.", "train.seq_len", "model.vocab_size")


@dataclass(frozen=True)
class Gap(Difference):
    """An experiment's final loss less that of its PreNorm twin, or else of the PreNorm in its verdict."""

    baseline: int


@dataclass(frozen=True)
class Comparison:
    """All that a report shows, apart from its pictures."""

    experiments: list[Experiment]
    metric: str  # the one kind of final loss that differences and fits use
    gaps: dict[Experiment, Gap]
    scaling: Scaling
    notes: list[str]
    sweeps: list[Sweep]
    verdicts: list[Verdict]


def compare(runs: Sequence[Run], flops: Sequence[float] = ()) -> Comparison:
    """`flops` are the training FLOPs for which to predict the loss."""
    runs, notes = comparable(runs)
    experiments = group_runs(runs)
    metric = (
        "val_loss"
        if all("val_loss" in run.metrics or run.has_other_validation for run in runs if run.finished)
        else "loss"
    )
    notes += [*_run_notes(runs, metric), *_experiment_notes(experiments)]
    verdicts = find_verdicts(experiments, metric, LOSSES[metric])
    # A scheme that is tuned to another rate has no twin.
    rivals = {verdict.ours: verdict.baseline for verdict in verdicts if verdict.baseline.is_prenorm}
    gaps = {
        experiment: gap
        for experiment in experiments
        if (gap := _gap(experiment, prenorm_twin(experiment, experiments) or rivals.get(experiment), metric))
    }
    judged = {verdict.ours.scheme for verdict in verdicts} | {verdict.baseline.scheme for verdict in verdicts}
    schemes = dict.fromkeys(experiment.scheme for experiment in experiments)
    if len(schemes) > 1 and (lacking := [scheme for scheme in schemes if scheme not in judged]):
        notes.append(
            f"No verdict on {'; '.join(lacking)}: that needs finished runs on the same model, data and tokens."
        )
    scaling = fit_scaling(experiments, metric, flops)
    return Comparison(experiments, metric, gaps, scaling, notes, find_sweeps(experiments, metric), verdicts)


def as_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "metric": comparison.metric,
        "verdicts": list(map(_verdict_json, comparison.verdicts)),
        "experiments": [
            _experiment_json(experiment, comparison.gaps.get(experiment)) for experiment in comparison.experiments
        ],
        "fits": [
            {
                "scheme": fit.scheme,
                "A": fit.coefficient,
                "a": fit.exponent,
                "points": [
                    {"experiment": point.experiment.number, "compute": point.compute, "loss": point.loss.mean}
                    for point in fit.points
                ],
            }
            for fit in comparison.scaling.fits
        ],
        "multipliers": [asdict(multiplier) for multiplier in comparison.scaling.multipliers],
        "predictions": list(map(asdict, comparison.scaling.predictions)),
        "sweeps": [{"key": sweep.key, "arms": list(map(_arm_json, sweep.arms))} for sweep in comparison.sweeps],
        "notes": comparison.notes + comparison.scaling.notes,
    }


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {
        "scheme": verdict.ours.scheme,
        "baseline": verdict.baseline.scheme,
        "size": verdict.size,
        "experiment": verdict.ours.number,
        "baseline_experiment": verdict.baseline.number,
        **asdict(verdict.found),
        "seeds_to_settle": None if verdict.found.is_shown else verdict.found.seeds_to_settle,
        "time_ratio": verdict.time_ratio,
        "sentence": verdict.sentence,
    }


def _arm_json(arm: Arm) -> dict[str, Any]:
    trials = [
        {"value": trial.value, "experiment": trial.experiment.number, "loss": asdict(trial.loss)}
        for trial in arm.trials
    ]
    return {"label": arm.label, "trials": trials, "best": trials[arm.trials.index(arm.best)], "flags": arm.flags}


def _experiment_json(experiment: Experiment, gap: Gap | None) -> dict[str, Any]:
    finals = {name: experiment.final(name) for name in (*LOSSES, *COSTS)}
    return {
        "number": experiment.number,
        "label": experiment.label,
        "scheme": experiment.scheme,
        "settings": dict(experiment.settings),
        "runs": [{"name": run.name, "state": run.state, "step": run.step} for run in experiment.runs],
        **{name: asdict(spread) if spread else None for name, spread in finals.items()},
        "against_prenorm": asdict(gap) if gap else None,
    }


def _gap(experiment: Experiment, twin: Experiment | None, metric: str) -> Gap | None:
    if not twin or not (ours := experiment.by_seed(metric)) or not (theirs := twin.by_seed(metric)):
        return None
    return Gap(**vars(difference_of(ours, theirs)), baseline=twin.number)


def _run_notes(runs: Sequence[Run], metric: str) -> Iterator[str]:
    def note(text: str, concerned: Iterable[Run]) -> list[str]:
        names = [run.name for run in concerned]
        return [f"{text}: {', '.join(names)}."] if names else []

    finished = [run for run in runs if run.finished]
    yield from note(
        f"Differences and fits use every run's training loss ({TAIL}), because these have no validation loss",
        (run for run in finished if "val_loss" not in run.metrics and not run.has_other_validation),
    )
    yield from note(
        "Not finished, so drawn dashed and left out of final losses and fits", (run for run in runs if not run.finished)
    )
    yield from note(
        f"The final {LOSSES[metric]} is not finite. The means leave these out, which flatters their experiments",
        (run for run in finished if math.isnan(run.final(metric) or 0)),
    )
    yield from note(
        f"The last logged {LOSSES[metric]} is from before the last step",
        (run for run in finished if max(run.metrics.get(metric, [run.step])) < run.step),
    )
    for name in COSTS:
        yield from note(
            f"No {name} in metrics.jsonl, so left out of that plot",
            (run for run in runs if run.metrics and name not in run.metrics and not run.has_unknown_past),
        )


def _experiment_notes(experiments: Sequence[Experiment]) -> Iterator[str]:
    keys = {
        key
        for experiment in experiments
        for key, _ in experiment.settings
        if key.startswith(_KEYS_THAT_DEFINE_THE_LOSS)
    }
    if keys:
        yield f"The runs differ in {', '.join(sorted(keys))}, so their losses may not measure the same thing."
    for experiment in experiments:
        seeds = [run.seed for run in experiment.finished]
        if len(set(seeds)) < len(seeds):
            yield f"Runs of {experiment.title} share a seed, so their spread understates that between seeds."
