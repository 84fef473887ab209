"""Finds the layouts that fit a cluster and have the shortest simulated step."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, get_args

from attnres_parallel.errors import InputError
from attnres_train.config.schema import Config
from attnres_train.model.config import Recompute
from attnres_train.model.cost import part_costs
from attnres_train.planning.memory import fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.timing import SimulatedStep, least_step_seconds, simulate_step, step_seconds

_SCHEDULES: list[dict[str, Any]] = [
    {"schedule": "1f1b", "vpp": 1},
    {"schedule": "interleaved", "vpp": 1},
    {"schedule": "interleaved", "vpp": 2},
    {"schedule": "interleaved", "vpp": 4},
    {"schedule": "zbv", "vpp": 2},
]


def best_layouts(config: Config, cluster: Cluster, count: int) -> list[tuple[Setup, SimulatedStep]]:
    """Keeps the model and the batch sizes. Only layouts whose lower bound could win are simulated."""
    best: list[tuple[float, Setup]] = []
    bounded = [(least_step_seconds(setup), setup) for setup in _candidates(config, cluster)]
    for bound, candidate in sorted(bounded, key=lambda pair: pair[0]):
        limit = best[-1][0] if len(best) == count else math.inf
        if bound >= limit:
            break
        if (setup := _with_least_recomputation(candidate)) and least_step_seconds(setup) < limit:
            best = sorted([*best, (step_seconds(setup), setup)], key=lambda pair: pair[0])[:count]
    return [(setup, simulate_step(setup)) for _, setup in best]


def overrides_of(config: Config) -> str:
    keys = [f"parallel.{key}={getattr(config.parallel, key)}" for key in ("tp", "cp", "ep", "pp", "vpp", "schedule")]
    return " ".join([*keys, f"train.recompute={config.train.recompute}"])


def _candidates(config: Config, cluster: Cluster) -> Iterator[Setup]:
    train, costs = replace(config.train, recompute="none"), part_costs(config)
    within_a_node = [size for size in _divisors(cluster.world) if size <= cluster.node_gpus]
    depths = [size for size in _divisors(cluster.world) if size <= config.model.layers]
    for tp, cp, ep, pp in product(within_a_node, within_a_node, _divisors(config.model.moe.experts or 1), depths):
        for schedule in _SCHEDULES if pp > 1 else _SCHEDULES[:1]:
            parallel = replace(config.parallel, tp=tp, cp=cp, ep=ep, pp=pp, cuts=None, **schedule)
            with suppress(InputError):  # the sizes do not go together
                yield Setup(replace(config, parallel=parallel, train=train), cluster, costs)


def _with_least_recomputation(candidate: Setup) -> Setup | None:
    """None if it does not fit even with full recomputation."""
    config = candidate.config
    for recompute in get_args(Recompute):
        setup = Setup(replace(config, train=replace(config.train, recompute=recompute)), candidate.cluster)
        if all(fits(memory, setup) for memory in peak_memory(setup)):
            return setup
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
