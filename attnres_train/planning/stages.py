"""A recipe's stages and batch sizes side by side, and what they cost together."""

from itertools import groupby
from typing import Any

import numpy as np

from attnres_train.monitor.console import format_bytes
from attnres_train.planning.budget import time_budget
from attnres_train.planning.memory import fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.summary import table
from attnres_train.planning.timing import simulate_step
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.schema.recipe import Recipe, StepRange


def summarise_stages(recipe: Recipe, cluster: Cluster) -> list[dict[str, Any]]:
    """A ramp is simulated at its smallest and largest batch, and its other steps lie on the line between."""
    names = ["first", *recipe.config.stages]
    rows = []
    for _, group in groupby(recipe.step_ranges, key=lambda step_range: id(step_range.config)):
        step_ranges = list(group)
        first, last = step_ranges[0], step_ranges[-1]
        setups = {step_range.batch: Setup(step_range.at_its_batch, cluster) for step_range in (first, last)}
        seconds = {batch: simulate_step(setup).seconds for batch, setup in setups.items()}
        memory = peak_memory(setups[last.batch])
        tokens = last.tokens_after(last.last) - first.tokens_before
        rows.append(
            {
                "name": names[first.stage] if first.stage < len(names) else "earlier",
                "steps": [first.first, last.last],
                "tokens": tokens,
                "flops": tokens * training_flops_per_token(first.config),
                "seq_len": first.config.train.seq_len,
                "global_batch": list(seconds),
                "lr": [first.learning_rate(first.first), last.learning_rate(last.last)],
                "peak_lr": first.config.optim.lr,
                "estimated_memory": round(max(rank.total for rank in memory)),
                "fits": all(fits(rank, setups[last.batch]) for rank in memory),
                "simulated_seconds": sum(_seconds(step_range, seconds) for step_range in step_ranges),
            }
        )
    return rows


def whole_budget(stages: list[dict[str, Any]], cluster: Cluster) -> dict[str, float]:
    seconds = sum(stage["simulated_seconds"] for stage in stages)
    return time_budget(seconds, sum(stage["flops"] for stage in stages), cluster)


def stages_as_text(stages: list[dict[str, Any]]) -> str:
    def span(values: list[float], form: str = "") -> str:
        return " to ".join(format(value, form) for value in values)

    rows = [
        [
            stage["name"],
            span(stage["steps"]),
            f"{stage['tokens']:.4g}",
            stage["seq_len"],
            span(stage["global_batch"]),
            span(stage["lr"], ".2g"),
            f"{stage['peak_lr']:.2g}",
            format_bytes(stage["estimated_memory"]),
            f"{stage['simulated_seconds'] / 86400:.3g}",
        ]
        for stage in stages
    ]
    header = ["stage", "steps", "tokens", "seq_len", "batch", "lr", "optim.lr", "memory", "days"]
    return "\n".join(["The recipe (memory is estimated, and days are simulated):", *table(header, rows)])


def _seconds(step_range: StepRange, by_batch: dict[int, float]) -> float:
    return step_range.steps * float(np.interp(step_range.batch, list(by_batch), list(by_batch.values())))
