"""Whether a scheme beats the baseline: each at its best setting, on the same model, data and tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from attnres_train.report.estimates import MOST_SEEDS, Difference, difference_of
from attnres_train.report.experiments import Experiment, best_of, grouped, labels_of, size_labels


@dataclass(frozen=True)
class Verdict:
    """One scheme against the baseline, at one size."""

    size: str  # empty if all runs have one model
    ours: Experiment
    baseline: Experiment
    found: Difference
    time_ratio: float | None  # the scheme's seconds of training over the baseline's
    sentence: str


def find_verdicts(experiments: Sequence[Experiment], metric: str, loss_name: str) -> list[Verdict]:
    """The baseline is PreNorm, or else the first scheme. Of the budgets that both have, the largest counts."""
    usable = [experiment for experiment in experiments if experiment.final(metric)]
    if not usable:
        return []
    baseline = min(usable, key=lambda experiment: not experiment.is_prenorm).scheme
    sizes = size_labels(experiments)
    verdicts = []
    for size, of_size in grouped(usable, lambda experiment: experiment.size).items():
        by_scheme = grouped(of_size, lambda experiment: experiment.scheme)
        baselines = grouped(by_scheme.pop(baseline, []), lambda experiment: experiment.budget)
        for rivals in by_scheme.values():
            by_budget = grouped(rivals, lambda experiment: experiment.budget)
            if shared := by_budget.keys() & baselines.keys():
                sides = by_budget[max(shared)], baselines[max(shared)]
                verdicts.append(_verdict(sizes[size], *sides, metric, loss_name))
    return verdicts


def _verdict(size: str, rivals: list[Experiment], baselines: list[Experiment], metric: str, loss_name: str) -> Verdict:
    ours, baseline = best_of(rivals, metric), best_of(baselines, metric)
    found = difference_of(ours.by_seed(metric), baseline.by_seed(metric))
    sentences = [_finding(found, _name(ours, rivals), _name(baseline, baselines), loss_name), *_advice(found)]
    if len(rivals) == len(baselines) == 1:  # otherwise the names give the settings
        sentences += _other_differences(ours, baseline)
    seconds, baseline_seconds = ours.final("seconds"), baseline.final("seconds")
    time_ratio = (
        seconds.mean / baseline_seconds.mean if seconds and baseline_seconds and baseline_seconds.mean else None
    )
    if time_ratio:
        sentences.append(f"For the same tokens, {ours.scheme} took {time_ratio:.2f} times as long.")
    for experiment in (ours, baseline):
        if failures := experiment.failures(metric):
            sentences.append(f"That leaves out {failures} diverged run(s) of {experiment.scheme}, which flatters it.")
    text = " ".join(sentences)
    return Verdict(size, ours, baseline, found, time_ratio, f"At {size}: {text}" if size else text)


def _name(best: Experiment, rivals: Sequence[Experiment]) -> str:
    if len(rivals) == 1:
        return best.scheme
    shared = set.intersection(*(set(rival.settings) for rival in rivals))
    labels = labels_of([tuple(item for item in rival.settings if item not in shared) for rival in rivals])
    return f"{best.scheme} (best of {len(rivals)}: {list(labels.values())[rivals.index(best)]})"


def _other_differences(ours: Experiment, baseline: Experiment) -> list[str]:
    theirs = dict(baseline.settings)
    differing = [
        f"{key} ({value} against {theirs[key]})"
        for key, value in ours.settings
        if theirs.get(key, value) != value and not key.startswith("residual.")
    ]
    return [f"They also differ in {', '.join(differing)}."] if differing else []


def _finding(found: Difference, ours: str, baseline: str, loss_name: str) -> str:
    seeds = f"{found.pairs} paired seeds" if found.pairs > 1 else "unpaired seeds"
    basis = (
        f"95% interval {found.interval[0]:+.4f} to {found.interval[1]:+.4f}, {seeds}" if found.interval else "one seed"
    )
    figures = f"the {loss_name} differs by {found.difference:+.4f} nats ({basis})"
    if not found.is_shown:
        return f"Between {ours} and {baseline}, no difference shown: {figures}."
    return f"The scheme {ours} is {'better' if found.difference < 0 else 'worse'} than {baseline}: {figures}."


def _advice(found: Difference) -> list[str]:
    if found.pairs < 2:
        return [] if found.is_shown else ["Run both with the same three seeds or more."]
    if found.is_shown:
        return []
    if seeds := found.seeds_to_settle:
        return [f"About {seeds} paired seeds in all would settle a difference of that size."]
    return [f"Not even {MOST_SEEDS:,} paired seeds would settle so small a difference."]
