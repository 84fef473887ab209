"""Takes out of the runs' metrics what could be compared with the others' only by mistake."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from attnres_train.report.runs import COSTS, Run


def comparable(runs: Sequence[Run]) -> tuple[list[Run], list[str]]:
    """The runs, and notes on what they have lost."""
    notes: list[str] = []
    return _on_one_validation_set(_with_known_costs(runs, notes), notes), notes


def _with_known_costs(runs: Sequence[Run], notes: list[str]) -> list[Run]:
    if not (names := ", ".join(run.name for run in runs if run.has_unknown_past)):
        return list(runs)
    start = "These began from weights whose training is not known here, so"
    if len({run.config.get("checkpoint.init_from") for run in runs}) == 1:
        notes.append(f"{start} tokens, FLOPs and time count from there: {names}.")
        return list(runs)
    notes.append(f"{start} they have no place in the plots and fits: {names}.")
    return [_without(run, COSTS) if run.has_unknown_past else run for run in runs]


def _on_one_validation_set(runs: Sequence[Run], notes: list[str]) -> list[Run]:
    validated = [run for run in runs if "val_loss" in run.metrics]
    is_recorded = all("val_set" in run.metrics for run in validated)
    sets = {run: run.final("val_set") if is_recorded else _held_out_by(run) for run in validated}
    common = max(counts := Counter(sets.values()), key=counts.__getitem__, default=None)
    kept = []
    for run in runs:
        losses = run.metrics.get("val_loss", {})
        covered = run.metrics.get("val_set", {})
        same = {step: loss for step, loss in losses.items() if covered.get(step) in (None, run.final("val_set"))}
        if sets.get(run, common) != common:
            notes.append(
                f"{run.name} was validated on other data, so its validation loss of {run.final('val_loss'):.4f} is "
                "left out. `attnres eval --data` scores several runs on the same."
            )
            run = replace(_without(run, ["val_loss"]), has_other_validation=True)
        elif same != losses:
            notes.append(f"{run.name} was validated on other data before step {min(same)}, which is left out.")
            run = replace(run, metrics=run.metrics | {"val_loss": same})
        kept.append(run)
    if len({run.validation_samples for run in kept if "val_loss" in run.metrics}) > 1:
        notes.append(
            "These runs were validated on different samples, so a small difference between them may be noise. Give "
            "them one eval.tokens and train.seq_len, or score them with `attnres eval --data`."
        )
    return kept


def _held_out_by(run: Run) -> str:
    """For runs of release 0.1, which logged no `val_set`."""
    named = [value for key, value in run.config.items() if key.startswith(("data.val_sets.", "data.sources."))]
    return repr(
        named
        or run.config.get("data.val_paths")
        or [run.config.get(f"data.{key}") for key in ("paths", "val_fraction")]
    )


def _without(run: Run, names: Sequence[str]) -> Run:
    return replace(run, metrics={name: values for name, values in run.metrics.items() if name not in names})
