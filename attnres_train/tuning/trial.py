"""A trial's steps, as its workers take them: from the seed's weights, on the first batches of the run's own data."""

import statistics
import time
import zlib
from contextlib import closing
from typing import Any

import torch

from attnres_parallel.roles import Role
from attnres_train.checkpoint.progress import Progress
from attnres_train.monitor.hardware import peak_memory_bytes
from attnres_train.planning.stage_keys import periods_of
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe
from attnres_train.training.engine import Engine, StepResult
from attnres_train.training.job import Job
from attnres_train.training.sources import loader_for, open_corpus
from attnres_train.training.warm_up import warm_up
from attnres_train.tuning.worker import Pulse

COMPARED_STEPS = 4  # CUDA graphs first replay in the second, and the third shows that one's update
_RATE = 0.1  # of the run's peak. At the peak, a model without its warm-up would magnify rounding
_FEWEST_TIMED, _MOST_TIMED = 3, 30
_TIMED_SECONDS = 1.5
_HOPELESS = 1.5  # a trial whose steps all take this many times as long as the best setting's ends early


def take_steps(
    job: Job, pulse: Pulse, config: Config, stage: int, step_patience: float, to_beat: float
) -> dict[str, Any]:
    """Returns the fields of a `Trial` that it measures."""
    recipe = Recipe(config)
    (period,) = (period for period in periods_of(recipe) if period.number == stage)
    step_range = period.step_ranges[-1]
    with job.control.error_guard():
        corpus = open_corpus(step_range.config, recipe)
    with pulse.compiling():
        engine = Engine(period.config, *job.begin(period.config))
        engine.initialise()
    _move_queries_off_zero(engine)
    results: list[StepResult] = []
    seconds: list[float] = []
    update_seconds: list[float] = []
    batches = loader_for(step_range, corpus).batches(engine.rows(step_range.batch), step_range.first, Progress().data)

    def step() -> None:
        batch = next(batches).batch
        job.control.largest(0)  # so that all start together
        started = time.perf_counter()
        if not results:
            warm_up(engine, batch)
        result = engine.compute_gradients(batch)
        updating = time.perf_counter()
        engine.update(_RATE * step_range.config.optim.lr, result.grad_norm, len(results))
        torch.get_device_module(job.device).synchronize()
        results.append(result)
        update_seconds.append(time.perf_counter() - updating)
        seconds.append(time.perf_counter() - started)

    untimed = 2 if "cuda_graphs" in period.config.fast_paths_on(job.device.type) else 1
    with closing(batches):
        with pulse.compiling():
            for _ in range(untimed):
                step()
        while not job.control.from_rank(0, _is_enough(seconds[untimed:], to_beat)):
            pulse.expect(step_patience)
            step()
    # The slowest rank's update holds up the next step, which the meeting between steps would hide.
    by_rank = job.control.gather_on_first_rank((seconds, update_seconds, peak_memory_bytes(job.device)))
    if not by_rank:
        return {}
    steps, updates = (
        [max(times) for times in zip(*(rank_figures[kind] for rank_figures in by_rank), strict=True)] for kind in (0, 1)
    )
    return {
        "losses": [result.loss for result in results[:COMPARED_STEPS]],
        "grad_norms": [result.grad_norm for result in results[:COMPARED_STEPS]],
        "timed_steps": steps[untimed:],
        "update_seconds": statistics.median(updates[untimed:]),
        "compile_seconds": max(0.0, sum(steps[:untimed]) - untimed * statistics.median(steps[untimed:])),
        "memory_bytes": max(rank_figures[2] for rank_figures in by_rank),
    }


def _is_enough(timed: list[float], to_beat: float) -> bool:
    if len(timed) >= 2 and min(timed) > _HOPELESS * to_beat:
        return True
    return len(timed) >= _MOST_TIMED or (len(timed) >= _FEWEST_TIMED and sum(timed) >= _TIMED_SECONDS)


def _move_queries_off_zero(engine: Engine) -> None:
    """At zero they weigh all sources alike, which would hide most faults of a depth kernel."""
    for owned in engine.optimizer_shards:
        for shard in owned.shards(owned.master):
            if owned.role is Role.QUERY and len(shard.full_shape) == 1:
                generator = torch.Generator().manual_seed(zlib.crc32(shard.name.encode()))
                noise = torch.randn(shard.full_shape, generator=generator) / shard.full_shape[0] ** 0.5
                shard.values.add_(noise[shard.box].to(shard.values.device))
    engine.runner.all_gather_params()
