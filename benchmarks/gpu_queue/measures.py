"""The jobs that check or time something. Each calls the code of `benchmarks.gpu_check` or `benchmarks.speed`."""

import json
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from attnres_train.files.disk import replace_text
from benchmarks import inference
from benchmarks.gpu_queue.job import Context, Figures
from benchmarks.speed import rows
from benchmarks.speed.arms import Arms, Measure, Result
from benchmarks.speed.residual_path import time_path
from benchmarks.speed.trainers import time_peer
from benchmarks.speed.whole_step import config_for, most_experts_that_fit, time_step, with_fast_paths

# A kernel is compiled for a layer's sizes, so a model with few layers, experts and words needs nearly the same ones.
_WARM_UP = "model.layers=2 model.vocab_size=1024 model.moe.experts=8 train.global_batch=4"
_TIME_TO_REPORT = 20  # seconds of a job's timeout


def check(context: Context, part: str) -> Figures:
    return {"passed": bool(import_module(f"benchmarks.gpu_check.{part}").check(_device(context)))}


def step(context: Context, model: str, overrides: str, *fast_paths: str) -> Figures:
    device = _device(context)
    keys = with_fast_paths(device, *fast_paths)
    if model == "48b":  # as many as fit under Block AttnRes, for its twin too
        keys += f" model.moe.experts={most_experts_that_fit(model, device, keys)}"
    config = config_for(model, f"{keys} {overrides}", device)
    return {"overrides": f"{keys} {overrides}".strip()} | time_step(device, config)


def peer_step(context: Context, name: str) -> Figures:
    arms = Arms(_device(context), context.seconds - _TIME_TO_REPORT)
    return rows.peer_that_fits(arms, name, config_for("436m-gqa", "optim=adamw", arms.device), share=1)


def residual_path(context: Context, arm: str, tokens: int = rows.MAIN_CASE.tokens) -> Figures:
    device = _device(context)
    return time_path(device, arm, rows.sized(rows.MAIN_CASE._replace(tokens=tokens), device))


def generation(context: Context, phase: str) -> Iterator[tuple[str, Any]]:
    for results in inference.measure(context.is_rehearsal, 0.8 * context.seconds, phase):
        yield from results.items()


def row(context: Context, name: str) -> Iterator[tuple[str, Any]]:
    """A whole row of `benchmarks.speed`."""
    arms = _ResumingArms(_device(context), context.seconds - _TIME_TO_REPORT, context.folder / "arms.json")
    yield from resolve_name(name)(arms)
    yield "passed", not arms.one_of_ours_failed


def warm_step(context: Context, model: str) -> Figures:
    device = _device(context)
    return time_step(device, config_for(model, _WARM_UP, device))


def warm_peer(context: Context, name: str) -> Figures:
    """Its compiled layers depend on the number of experts."""
    device = _device(context)
    experts = config_for("436m-gqa", "", device).model.moe.experts
    return time_peer(device, name, config_for("436m-gqa", f"{_WARM_UP} model.moe.experts={experts}", device))


def _device(context: Context) -> torch.device:
    return torch.device(context.device)


class _ResumingArms(Arms):
    """Keeps each arm's result, so that a row that was cut off does not measure it again on the same machine."""

    def __init__(self, device: torch.device, seconds: float, path: Path) -> None:
        super().__init__(device, seconds)
        self._path = path
        self._kept: dict[str, list[Result]] = json.loads(path.read_text()) if path.exists() else {}
        self._calls = 0

    def together(self, calls: Sequence[tuple[Measure, tuple[Any, ...]]], share: float) -> list[Result]:
        self._calls += 1
        key = f"{self._calls}: {[(measure.__name__, arguments) for measure, arguments in calls]}"
        results = self._kept.get(key) or super().together(calls, share)
        if not any("no result within" in result.get("error", "") for result in results):
            self._kept[key] = results
            replace_text(self._path, json.dumps(self._kept))
        return results
