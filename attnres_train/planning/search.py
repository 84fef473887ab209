"""Finds the layouts that fit a cluster and have the shortest simulated step."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from attnres_parallel.runtime.errors import InputError
from attnres_train.model.architecture import Recompute
from attnres_train.model.cost import Cost
from attnres_train.planning.bounds import least_seconds_in_any_pipeline, least_step_seconds
from attnres_train.planning.memory import could_fit, fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.timing import SimulatedStep, simulate_step, step_seconds
from attnres_train.schema.config import Config
from attnres_train.schema.cost import part_costs

_SCHEDULES: list[dict[str, Any]] = [
    {"schedule": "1f1b", "vpp": 1},
    {"schedule": "interleaved", "vpp": 1},
    {"schedule": "interleaved", "vpp": 2},
    {"schedule": "interleaved", "vpp": 3},
    {"schedule": "interleaved", "vpp": 4},
    {"schedule": "zbv", "vpp": 2},
]
TIE = 0.02  # a layout is skipped unless it could be faster by this share, which is within the simulation's error
_LONG_PART = 4096  # a sequence is spread beyond a node only while each rank keeps this many positions
_MOST_TOKENS = 2**15  # of a microbatch on one rank, unless the configuration has more. Beyond it no product gains


def best_layouts(config: Config, cluster: Cluster, count: int) -> list[tuple[Setup, SimulatedStep]]:
    """Keeps the model and the global batch. Only layouts whose lower bounds could win are simulated."""
    best: list[tuple[float, Setup]] = []
    numbers = itertools.count()  # so that equal bounds never compare the rest
    # An entry is one layout, or the first of some that differ only in their pipeline, with the others.
    heap: list[tuple[float, int, Setup, Iterator[Setup] | None]] = [
        (least_seconds_in_any_pipeline(first), next(numbers), first, family)
        for family in _families(config, cluster)
        if (first := next(family, None))
    ]
    heapq.heapify(heap)
    while heap and heap[0][0] < (1 - TIE) * (limit := best[-1][0] if len(best) == count else math.inf):
        _, _, candidate, others = heapq.heappop(heap)
        if others:
            for member in (candidate, *others):
                heapq.heappush(heap, (least_step_seconds(member), next(numbers), member, None))
        elif (seconds := step_seconds(candidate)) < limit and (setup := _with_least_recomputation(candidate)):
            seconds = seconds if setup.config == candidate.config else step_seconds(setup)
            best = sorted([*best, (seconds, setup)], key=lambda pair: pair[0])[:count]
    return [(setup, simulate_step(setup)) for _, setup in best]


def overrides_of(config: Config) -> str:
    keys = [f"parallel.{key}={getattr(config.parallel, key)}" for key in ("tp", "cp", "ep", "pp", "vpp", "schedule")]
    return " ".join([*keys, *(f"train.{key}={getattr(config.train, key)}" for key in ("micro_batch", "recompute"))])


def _families(config: Config, cluster: Cluster) -> Iterator[Iterator[Setup]]:
    train = config.train
    costs = part_costs(config)
    divisors = _divisors(cluster.world)
    batches = {train.micro_batch, *(size for size in _divisors(train.global_batch) if size.bit_count() == 1)}
    for tp, cp, ep, size in itertools.product(
        divisors, divisors, _divisors(config.model.moe.experts or 1), sorted(batches)
    ):
        is_near = tp <= cluster.node_gpus and tp * cp <= max(cluster.node_gpus, train.seq_len // _LONG_PART)
        if is_near and (size <= train.micro_batch or size * train.seq_len <= _MOST_TOKENS * tp * cp):
            parallel = replace(config.parallel, tp=tp, cp=cp, ep=ep, cuts=None)
            own = replace(config, parallel=parallel, train=replace(train, micro_batch=size, recompute="none"))
            yield _pipelines(own, cluster, costs)


def _pipelines(config: Config, cluster: Cluster, costs: Sequence[Cost]) -> Iterator[Setup]:
    for pp in (size for size in _divisors(cluster.world) if size <= config.model.layers):
        for schedule in _SCHEDULES if pp > 1 else _SCHEDULES[:1]:
            with suppress(InputError):  # the sizes do not go together
                setup = Setup(replace(config, parallel=replace(config.parallel, pp=pp, **schedule)), cluster, costs)
                if could_fit(setup):
                    yield setup


def _with_least_recomputation(candidate: Setup) -> Setup | None:
    """None if it does not fit even with full recomputation."""
    config = candidate.config
    for recompute in get_args(Recompute):
        setup = Setup(
            replace(config, train=replace(config.train, recompute=recompute)),
            candidate.cluster,
            candidate.pipeline.costs,
        )
        if all(fits(memory, setup) for memory in peak_memory(setup)):
            return setup
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
