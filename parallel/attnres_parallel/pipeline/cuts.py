"""Where to cut the model into stages."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, product

from attnres_parallel.pipeline.orders import Pass, training_order, with_late_weight_passes
from attnres_parallel.pipeline.plan import Carried, make_plan
from attnres_parallel.pipeline.program import end_times
from attnres_parallel.runtime.layout import Schedule, placement

SLACK = 0.05  # how much slower the slowest stage may be, for the sake of cuts that send less
_WORTH_UNEVEN_STAGES = 0.01  # of the step; they may cut through blocks, and hold more in memory


@lru_cache  # a search of layouts asks the same question many times
def balanced_cuts(costs: tuple[float, ...], stages: int, live: tuple[int, ...]) -> tuple[int, ...]:
    """`costs` are the embedding's, each sublayer's and the head's. `live[cut]` tensors cross a cut uncached.

    Among the partitions whose slowest stage is within SLACK of the best possible, this takes the one
    with the fewest live tensors, and then the most even. The head may get a stage to itself.
    """
    units = [costs[0] + costs[1], *costs[2:]]
    ahead = [0.0, *accumulate(units)]
    limit = (1 + SLACK) * _slowest_stage(units, stages)
    crossing = [*live, 0]

    # For each end position, the best (live tensors, sum of squared costs, stage ends) so far.
    best: dict[int, tuple[int, float, list[int]]] = {0: (0, 0.0, [])}
    for _ in range(stages):
        longer: dict[int, tuple[int, float, list[int]]] = {}
        for start, (tensors, squares, ends) in best.items():
            for stop in range(start + 1, len(ahead)):
                if (cost := ahead[stop] - ahead[start]) > limit:
                    break
                option = (tensors + crossing[stop], squares + cost**2, [*ends, stop])
                longer[stop] = min(longer.get(stop, option), option)
        best = longer
    return tuple(best[len(units)][2][:-1])


@lru_cache(maxsize=1024)
def default_cuts(
    costs: tuple[float, ...],
    live: tuple[int, ...],
    schedule: Schedule,
    ranks: int,
    chunks: int,
    microbatches: int,
    defers_wgrads: bool = False,
) -> tuple[int, ...]:
    """Cuts that even out the ranks' work, unless even stages are about as fast.

    They can be, or faster, since a schedule runs its stages in step. The schedule's own timing decides.
    """
    places = tuple(placement(schedule, ranks, chunks))
    by_stage = balanced_cuts(costs, len(places), live)
    if chunks == 1 or (by_rank := _even_ranks(costs, by_stage, places)) == by_stage:
        return by_stage
    orders = [training_order(schedule, rank, ranks, chunks, microbatches) for rank in range(ranks)]

    passes = {Pass.FORWARD: 1.0, Pass.BACKWARD: 1.0 if schedule == "zbv" else 2.0, Pass.WEIGHTS: 1.0}
    if defers_wgrads and schedule == "zbv":  # the weight gradients then run under collectives, and fill no idle time
        orders = list(map(with_late_weight_passes, orders))
        passes = {Pass.FORWARD: 1.45, Pass.BACKWARD: 1.5, Pass.WEIGHTS: 0.05}

    def length(cuts: tuple[int, ...]) -> float:
        plan = make_plan(places, cuts, len(costs) - 2, lambda _: Carried())
        stages = _stage_costs(costs, cuts)
        ends = end_times(plan, orders, lambda compute: stages[compute.stage] * passes[compute.kind])
        return max(ends.values())

    return by_rank if length(by_rank) < (1 - _WORTH_UNEVEN_STAGES) * length(by_stage) else by_stage


@lru_cache
def _even_ranks(costs: tuple[float, ...], cuts: tuple[int, ...], places: tuple[int, ...]) -> tuple[int, ...]:
    """Moves one sublayer at a time from the busiest rank to another, for as long as that evens them out."""

    def loads(cuts: tuple[int, ...]) -> list[float]:
        by_rank = [0.0] * (max(places) + 1)
        for rank, cost in zip(places, _stage_costs(costs, cuts), strict=True):
            by_rank[rank] += cost
        return by_rank

    while True:
        present = loads(cuts)
        givers = [stage for stage, rank in enumerate(places) if rank == present.index(max(present))]
        options = [
            tuple(cut + (taker <= hop < giver) - (giver <= hop < taker) for hop, cut in enumerate(cuts))
            for giver, taker in product(givers, range(len(places)))
        ]
        valid = [option for option in options if all(a < b for a, b in pairwise([0, *option, len(costs) - 1]))]
        best = min(
            [cuts, *valid],
            key=lambda candidate: (sorted(loads(candidate), reverse=True), max(_stage_costs(costs, candidate))),
        )
        if best == cuts:
            return cuts
        cuts = best


def _stage_costs(costs: Sequence[float], cuts: Sequence[int]) -> list[float]:
    return [sum(costs[start:stop]) for start, stop in pairwise([0, *(cut + 1 for cut in cuts), len(costs)])]


def _slowest_stage(units: Sequence[float], stages: int) -> float:
    """The least cost that some partition keeps every stage under, by bisection."""
    low = max(units)
    high = sum(units)
    while high - low > 1e-6 * high:
        middle = (low + high) / 2
        needed = 1
        filled = 0.0
        for cost in units:
            needed, filled = (needed + 1, cost) if filled + cost > middle else (needed, filled + cost)
        low, high = (low, middle) if needed <= stages else (middle, high)
    return high
