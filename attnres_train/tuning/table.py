"""What a search prints at its end."""

import math
from collections.abc import Sequence
from datetime import timedelta

from tabulate import tabulate

from attnres_train.monitor.console import format_bytes
from attnres_train.planning.stage_keys import PlannedPeriod, as_overrides
from attnres_train.tuning.search import Search, run_seconds
from attnres_train.tuning.setting import Setting
from attnres_train.tuning.verdicts import Trial


def trials_as_text(trials: Sequence[Trial], has_stages: bool) -> str:
    rows = []
    for number, trial in enumerate(trials, 1):
        figures = [""] * 4
        if trial.step_seconds:
            figures = [
                f"{trial.step_seconds:.3g} s",
                f"{trial.tokens_per_second:,.0f}",
                f"{trial.compile_seconds:.1f} s",
                format_bytes(trial.memory_bytes or 0),
            ]
        stage = [trial.stage] if has_stages else []
        rows.append([number, *stage, *figures, "kept" if trial.won else trial.status, trial.change])
    header = ["", *(["stage"] if has_stages else []), "step", "tokens/s", "compile", "memory", "result", "change"]
    return tabulate(rows, header, "plain", disable_numparse=True)


def outcome_as_text(search: Search, given: Setting, periods: Sequence[PlannedPeriod]) -> str:
    lines = []
    for period in periods:
        best, first = search.best_trials[period.number], search.given_trials[period.number]
        before = given.keys_in(period.number)
        change = as_overrides({key: value for key, value in best.keys.items() if value != before[key]})
        if not change:
            gain = "as given, since nothing was faster by more than the noise"
        elif first.status == "ok":
            gain = f"{first.seconds / best.seconds:.2f} x as fast as given, with {change}"
        else:
            gain = f"with {change}. As given, its trial ended with: {first.status}"
        place = f"In {period.place}" if len(periods) > 1 else "Best"
        lines.append(f"{place}: {best.tokens_per_second:,.0f} tokens/s, {gain}")
    seconds, given_seconds = (run_seconds(periods, trials) for trials in (search.best_trials, search.given_trials))
    has_changed = given_seconds < math.inf and search.best != given
    against = f", against {timedelta(seconds=round(given_seconds))} as given" if has_changed else ""
    return "\n".join([*lines, f"At that speed the run's steps take {timedelta(seconds=round(seconds))}{against}."])
