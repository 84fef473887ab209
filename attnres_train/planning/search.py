"""Finds the layouts that fit a cluster and have the shortest simulated step."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.model.architecture import Recompute
from attnres_train.model.cost import Cost
from attnres_train.planning.bounds import least_seconds_in_any_pipeline, least_step_seconds
from attnres_train.planning.memory import could_fit, fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.stage_keys import (
    LAYOUT_KEYS,
    Keys,
    PlannedPeriod,
    periods_of,
    values_of,
    with_flat_keys,
    with_stage_keys,
)
from attnres_train.planning.timing import step_seconds
from attnres_train.schema.config import Config
from attnres_train.schema.cost import part_costs
from attnres_train.schema.recipe import Recipe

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
MOST_TOKENS = 2**15  # of a microbatch on one rank, unless the configuration has more. Beyond it no product gains


def best_recipes(config: Config, cluster: Cluster, count: int) -> list[Config]:
    """The first stage's fastest layouts, each with a layout that fits for every later stage.

    A stage keeps the layout of the one before, unless that does not fit or another is faster by more than `TIE`.
    """
    parts = periods_of(Recipe(config))
    found: dict[object, list[Setup]] = {}
    ranked: list[list[Setup]] = []
    for part in parts:
        period_config = part.config
        shape = (
            period_config.model,
            period_config.optim.name,
            period_config.train.seq_len,
            part.batches,
            period_config.parallel.overlap,
            period_config.parallel.block_cache,
        )
        if shape not in found:
            found[shape] = best_layouts(period_config, cluster, 1 if ranked else count, part.batches)
        where = f" in {part.place}" if len(parts) > 1 else ""
        require(
            found[shape],
            f"No layout on --world {cluster.world} fits --gpu-gib {cluster.gpu_bytes / 2**30:g} and divides "
            f"train.global_batch={period_config.train.global_batch}{where}. Change one of these.",
        )
        ranked.append(found[shape])
    recipes = []
    for setup in ranked[0]:
        by_stage = {parts[0].number: values_of(setup.config, LAYOUT_KEYS)}
        for (before, part), (fastest, *_) in zip(itertools.pairwise(parts), ranked[1:], strict=True):
            kept = by_stage[before.number]
            by_stage[part.number] = kept if _is_as_good(part, kept, fastest) else values_of(fastest.config, LAYOUT_KEYS)
        recipes.append(with_stage_keys(config, by_stage))
    return recipes


def best_layouts(config: Config, cluster: Cluster, count: int, batches: Sequence[int] = ()) -> list[Setup]:
    """Keeps the model and the global batch. Only layouts whose lower bounds could win are simulated.

    Each also divides `batches`, those of a ramp.
    """
    best: list[tuple[float, Setup]] = []
    numbers = itertools.count()  # so that equal bounds never compare the rest
    # An entry is one layout, or the first of some that differ only in their pipeline, with the others.
    heap: list[tuple[float, int, Setup, Iterator[Setup] | None]] = [
        (least_seconds_in_any_pipeline(first), next(numbers), first, family)
        for family in _families(config, cluster, batches)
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
    return [setup for _, setup in best]


def _is_as_good(part: PlannedPeriod, keys: Keys, fastest: Setup) -> bool:
    try:
        setup = Setup(with_flat_keys(part.config, keys), fastest.cluster)
    except InputError:  # the sizes do not go together
        return False
    return (
        _divides(setup, part.batches)
        and all(fits(memory, setup) for memory in peak_memory(setup))
        and (1 - TIE) * step_seconds(setup) <= step_seconds(fastest)
    )


def _divides(setup: Setup, batches: Sequence[int]) -> bool:
    return all(batch % (setup.config.train.micro_batch * setup.layout.dp) == 0 for batch in batches)


def _families(config: Config, cluster: Cluster, batches: Sequence[int] = ()) -> Iterator[Iterator[Setup]]:
    train = config.train
    costs = part_costs(config)
    ranks = divisors(cluster.world)
    has_graphs = "cuda_graphs" in (train.fast_paths or ())  # which rule out expert parallelism
    expert_ranks = divisors(1 if has_graphs else config.model.moe.experts or 1)
    sizes = {train.micro_batch, *(size for size in divisors(train.global_batch) if size.bit_count() == 1)}
    for tp, cp, ep, size in itertools.product(ranks, ranks, expert_ranks, sorted(sizes)):
        is_near = tp <= cluster.node_gpus and tp * cp <= max(cluster.node_gpus, train.seq_len // _LONG_PART)
        if is_near and (size <= train.micro_batch or size * train.seq_len <= MOST_TOKENS * tp * cp):
            parallel = replace(config.parallel, tp=tp, cp=cp, ep=ep, cuts=None)
            candidate = replace(config, parallel=parallel, train=replace(train, micro_batch=size, recompute="none"))
            yield (setup for setup in _pipelines(candidate, cluster, costs) if _divides(setup, batches))


def _pipelines(config: Config, cluster: Cluster, costs: Sequence[Cost]) -> Iterator[Setup]:
    for pp in (size for size in divisors(cluster.world) if size <= config.model.layers):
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


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
