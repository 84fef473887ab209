"""What a study prints at its start and at its end."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tabulate import tabulate

from attnres_train.config.typed import as_plain
from attnres_train.files.disk import replace_text
from attnres_train.query_rate import default_query_multiplier
from attnres_train.report.comparison import compare
from attnres_train.report.experiments import PEAK_QUERY_RATE
from attnres_train.report.output import write_report
from attnres_train.report.runs import Run, load_runs
from attnres_train.report.scaling import PFLOPS_DAY
from attnres_train.report.verdicts import Verdict
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.schema.recipe import Recipe
from attnres_train.study.agenda import BASELINE, MOST_SEEDS, TUNING_SEED, Agenda, LossOf, StudyRun, most_tuning_runs
from attnres_train.study.study import Study


def plan_as_text(study: Study) -> str:
    ladder, request, length = study.ladder, study.request, study.target.train.seq_len
    runs, tuning = (1 + len(study.schemes)) * request.seeds, most_tuning_runs(study.schemes)
    counts = [
        (f"at most {tuning}, for tuning", tuning, ladder.rungs[0]),
        *((runs, runs, rung) for rung in ladder.rungs),
    ]
    rows = [
        [
            rung.width,
            f"{rung.active_parameters:,}",
            f"{rung.steps:,}",
            f"{rung.steps * ladder.batch * length:,}",
            label,
            f"{count * rung.flops:.2e}",
        ]
        for label, count, rung in counts
    ]
    table = tabulate(
        rows, ["width", "active parameters", "steps", "tokens", "runs", "FLOPs"], "plain", disable_numparse=True
    )
    seed_cost = ladder.cost(1 + len(study.schemes), 0)
    spare_seeds = int((request.budget - study.cost) / seed_cost)
    return (
        f"A study of {', '.join(study.schemes)} against {BASELINE}, on {request.seeds} paired seeds. Every run has "
        f"{study.target.model.layers} layers and batches of {ladder.batch} x {length} tokens, and is judged on "
        f"{ladder.validation_tokens(length):,} held-out tokens.\n\n{table}\n\n"
        f"It costs at most {study.cost:.3g} FLOPs, which is {study.cost / _target_flops(study):.2g} times the large "
        f"run. The budget is {request.budget:.3g}"
        f"{f', which would pay for --seeds {request.seeds + spare_seeds}' if spare_seeds else ''}."
    )


def conclude(study: Study, agenda: Agenda) -> str:
    """Writes the reports, and saves and returns the verdicts and the keys for the large run."""
    tuning = [_on_its_grids(study, run) for run in load_runs([study.folder / "tuning"])]
    write_report(compare(tuning), study.folder / "report" / "tuning")
    comparison = compare(load_runs([study.folder / "ladder"]), [_target_flops(study)])
    page = write_report(comparison, study.folder / "report")
    lines = [verdict.sentence for verdict in comparison.verdicts]
    for found in {found.scheme: found for found in comparison.scaling.multipliers}.values():
        interval = " (95% interval {:.2f} to {:.2f})".format(*found.interval) if found.interval else ""
        lines.append(
            f"At {found.compute * PFLOPS_DAY:.2g} FLOPs, {found.baseline} needs {found.multiplier:.2f} times the "
            f"FLOPs of {found.scheme}{interval}."
        )
    lines += [f"Note: {note}" for note in [*agenda.notes, *rate_notes(agenda.best, study.loss_of)]]

    smallest, largest = study.ladder.rungs[0], study.ladder.rungs[-1]
    at_largest = [v for v in comparison.verdicts if v.ours.runs[0].config["model.hidden"] == largest.width]
    lines.append(f"\n{advice(at_largest)} Each line has one scheme's keys for the large run:")
    steps = Recipe(study.target).step_ranges[-1].last
    for best in agenda.best.values():
        lines.append(f"  {' '.join(advised_keys(study, best.lengthened(steps / smallest.steps)))}")
    lines.append(extrapolation_note(study, steps))
    text, path = "\n".join(lines), study.folder / "conclusion.txt"
    replace_text(path, text + "\n")
    return f"{text}\nWrote {path} and {page}"


def advice(verdicts: Sequence[Verdict]) -> str:
    """Says what follows from the verdicts of the largest size."""
    ahead = [verdict for verdict in verdicts if verdict.found.difference < 0]
    if winners := [verdict for verdict in ahead if verdict.found.is_shown]:
        winner = min(winners, key=lambda verdict: verdict.found.difference)
        return f"At the largest size, {winner.ours.scheme} wins at equal tokens."
    seeds = min(filter(None, (verdict.found.seeds_to_settle for verdict in ahead)), default=None)
    can_settle = seeds is not None and seeds <= MOST_SEEDS
    otherwise = f", or try --seeds {seeds}, which is a rough guess at what would settle it" if can_settle else ""
    return f"At the largest size, no scheme is shown to beat {BASELINE}. Stay with it{otherwise}."


def extrapolation_note(study: Study, steps: int) -> str:
    """Says how the runs that chose the rates differ from the large run, which has `steps`."""
    note = (
        f"The rates were tuned in {study.ladder.rungs[0].steps:,} steps on seed {TUNING_SEED}, and are extrapolated to "
        f"the large run's width and its {steps:,} steps."
    )
    if (batch := study.target.train.global_batch) != study.ladder.batch:
        note += f" They were tuned with batches of {study.ladder.batch:,}, and are not adjusted for its {batch:,}."
    return note


def rate_notes(best: Mapping[str, StudyRun], loss_of: LossOf) -> list[str]:
    """One seed may choose a scheme's rate by chance, and every verdict on that scheme then rests on it."""
    notes = []
    for scheme, run in best.items():
        rate = best[BASELINE].lr
        own, shared = loss_of(run), loss_of(run._replace(lr=rate))
        if run.lr != rate and own is not None and shared is not None and math.isfinite(shared):
            notes.append(
                f"{scheme} was tuned to optim.lr={run.lr:g}, which beat {BASELINE}'s rate of {rate:g} by "
                f"{shared - own:.3f} nats on one seed of the smallest size. If that is within the seeds' spread, the "
                "rate may be to blame for its verdicts."
            )
    return notes


def advised_keys(study: Study, best: StudyRun) -> list[str]:
    """The words that give the large run this arm's rates and scheme, without the options of another scheme."""
    config = study.config_of(best)
    keys = [f"residual.name={best.scheme}", f"optim.lr={best.lr:g}", f"optim.mup_width={config.optim.mup_width}"]
    given, studied = as_plain(study.target.residual), as_plain(config.residual)
    for name, value in studied.items():
        if best.scheme != BASELINE and name not in ("name", "_target_", "arguments") and value != given[name]:
            keys.append(f"residual.{name}={value if isinstance(value, str) else json.dumps(value)}")
    for name, stage in study.target.stages.items():
        if "lr" in stage.optim:  # it keeps its ratio to the first stage's
            keys.append(f"stages.{name}.optim.lr={float(stage.optim['lr']) * best.lr / study.target.optim.lr:g}")
    return keys


def _on_its_grids(study: Study, run: Run) -> Run:
    """The grids hold or vary the queries' own rate, and its factor on `optim.lr` would scatter them."""
    if not study.schemes.get(run.config["residual.name"]):
        return run
    config = dict(run.config)
    lr, factor = config["optim.lr"], config.pop("residual.query_lr_multiplier")
    rate = lr * (default_query_multiplier(lr) if factor is None else factor)
    return replace(run, config=config | {PEAK_QUERY_RATE: float(f"{rate:.4g}")})


def _target_flops(study: Study) -> float:
    ranges = Recipe(study.target).step_ranges
    return float(sum(part.steps * part.step_tokens * training_flops_per_token(part.config) for part in ranges))
