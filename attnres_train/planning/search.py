"""Finds the layouts that fit a cluster and have the shortest simulated step."""

import heapq
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, get_args

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.model.architecture import Recompute
from attnres_train.model.cost import Cost
from attnres_train.planning.bounds import Bounds
from attnres_train.planning.memory import USABLE, Memory, could_fit, fits, memory_of_all_stages, peak_memory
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
_BUBBLE_SHARE = 0.5  # of the bubble of even stages, which a layout is taken to have at least
_MOST_PASSES = 300_000  # that one search looks at
_PLAYED_MICROBATCHES = 32  # about what the passes cost that a simulation plays in full, and does not remember

log = logging.getLogger(__name__)


class _Bound(NamedTuple):
    """The least that a candidate's step could take."""

    seconds: float
    setup: Setup | None = None  # once it is known to fit, and only its simulation is left


@dataclass
class _Effort:
    """What a search has cost so far. It is a count and not a time, so that the result is repeatable."""

    passes: int = 0

    def add(self, setup: Setup, microbatches: int) -> None:
        self.passes += microbatches * len(setup.pipeline.plan.stages) * (2 + setup.layout.splits_backward)


class _Family:
    """The layouts that differ only in their pipeline and their recomputation."""

    def __init__(self, config: Config, cluster: Cluster, costs: Sequence[Cost], batches: Sequence[int]) -> None:
        self._config = config
        self.cluster = cluster
        self._costs = costs
        depths = [pp for pp in divisors(cluster.world) if pp <= config.model.layers and self._allows(pp, batches)]
        self.pipelines: list[Keys] = [
            {"pp": pp, **schedule} for pp in depths for schedule in (_SCHEDULES if pp > 1 else _SCHEDULES[:1])
        ]
        example = cache(lambda recompute: self.setup(self.pipelines[0], recompute))
        self.bounds = cache(lambda recompute: Bounds(example(recompute)))
        self._memory = cache(lambda recompute: memory_of_all_stages(example(recompute)))

    def setup(self, pipeline: Keys, recompute: Recompute) -> Setup:
        config = self._config
        parallel, train = replace(config.parallel, **pipeline), replace(config.train, recompute=recompute)
        return Setup(replace(config, parallel=parallel, train=train), self.cluster, self._costs)

    def microbatches(self, pp: int) -> int:
        parallel, train = self._config.parallel, self._config.train
        return train.global_batch * pp * parallel.tp * parallel.cp // (self.cluster.world * train.micro_batch)

    def least_memory(self, pp: int, recompute: Recompute) -> float:
        """Returns less than the mean of the ranks' peaks. Even in 1F1B, they hold half a pipeline's microbatches."""
        memory: Memory = self._memory(recompute)
        in_flight = min(pp, self.microbatches(pp)) / 2
        optimizer = memory.optimizer / int(self.pipelines[0]["pp"])  # all ranks share it, whatever the layout
        return optimizer + (memory.weights + memory.gradients + in_flight * memory.activations) / pp

    def _allows(self, pp: int, batches: Sequence[int]) -> bool:
        config = self._config
        try:
            layout = replace(config, parallel=replace(config.parallel, pp=pp, **_SCHEDULES[0])).layout(
                self.cluster.world
            )
        except InputError:  # the sizes do not go together
            return False
        return all(batch % (config.train.micro_batch * layout.dp) == 0 for batch in batches)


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
    """Keeps the model and the global batch. Each layout also divides `batches`, those of a ramp.

    It always works on the candidate with the lowest bound, so most never get beyond their first and cheapest one.
    """
    effort = _Effort()
    numbers = itertools.count()  # so that equal bounds never compare the rest
    heap: list[tuple[float, int, Setup | None, Iterator[_Bound]]] = []

    def tighten(checks: Iterator[_Bound]) -> None:
        if bound := next(checks, None):
            heapq.heappush(heap, (bound.seconds, next(numbers), bound.setup, checks))

    for family in _families(config, cluster, batches):
        for pipeline in family.pipelines:
            tighten(_checks(family, pipeline, effort))
    best: list[tuple[float, Setup]] = []
    while heap and heap[0][0] < (1 - TIE) * (best[-1][0] if len(best) == count else math.inf):
        least, _, setup, checks = heapq.heappop(heap)
        if len(best) == count and effort.passes > _MOST_PASSES:
            gain = max(0, 1 - least / best[0][0])
            log.warning(f"The search stopped at its limit. A layout that it left out could save at most {gain:.0%}.")
            break
        if setup:
            effort.add(setup, setup.pipeline.microbatches + _PLAYED_MICROBATCHES)
            best = sorted([*best, (step_seconds(setup), setup)], key=lambda pair: pair[0])[:count]
        else:
            tighten(checks)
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


def _checks(family: _Family, keys: Keys, effort: _Effort) -> Iterator[_Bound]:
    """Yields ever tighter bounds for one layout. If some recomputation makes it fit, the last has the least such."""
    pp = keys["pp"]
    microbatches = family.microbatches(pp)
    chunks = 6 if keys["schedule"] == "zbv" else keys["vpp"]  # the V also fills its bubble with weight passes
    slots = microbatches + _BUBBLE_SHARE * (pp - 1) / chunks
    usable = USABLE * family.cluster.gpu_bytes
    if family.least_memory(pp, "full") > usable:
        return
    for recompute in get_args(Recompute):
        if family.least_memory(pp, recompute) > usable:
            continue
        bounds = family.bounds(recompute)
        yield _Bound(bounds.microbatch_seconds * slots / pp)
        try:
            setup = family.setup(keys, recompute)
        except InputError:  # the sizes do not go together
            return
        seconds = bounds.step_seconds(setup)
        effort.add(setup, 1)
        yield _Bound(seconds)
        effort.add(setup, 1)
        if not could_fit(setup):
            continue
        effort.add(setup, min(microbatches, 3 * pp))
        if all(fits(memory, setup) for memory in peak_memory(setup)):
            yield _Bound(seconds, setup)
            return


def _families(config: Config, cluster: Cluster, batches: Sequence[int] = ()) -> Iterator[_Family]:
    train = config.train
    costs = part_costs(config)
    ranks = divisors(cluster.world)
    has_graphs = "cuda_graphs" in (train.fast_paths or ())  # which rule out expert parallelism
    expert_ranks = divisors(1 if has_graphs else config.model.moe.experts or 1)
    sizes = {train.micro_batch, *(size for size in divisors(train.global_batch) if size.bit_count() == 1)}
    for tp, cp, ep, size in itertools.product(ranks, ranks, expert_ranks, sorted(sizes)):
        is_near = tp <= cluster.node_gpus and tp * cp <= max(cluster.node_gpus, train.seq_len // _LONG_PART)
        if (
            is_near
            and cluster.world % ep == 0
            and (size <= train.micro_batch or size * train.seq_len <= MOST_TOKENS * tp * cp)
        ):
            parallel = replace(config.parallel, tp=tp, cp=cp, ep=ep, cuts=None)
            yield _Family(
                replace(config, parallel=parallel, train=replace(train, micro_batch=size)), cluster, costs, batches
            )


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
