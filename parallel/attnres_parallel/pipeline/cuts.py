"""Where to cut the model into stages."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

SLACK = 0.05  # how much slower the slowest stage may be, for the sake of cuts that send less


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


def with_head_charged_to_first_stage(costs: Sequence[float], stages: int) -> list[float]:
    """For a rank that holds both ends: its first stage shrinks by what the head costs beyond an even stage."""
    even = sum(costs) / stages
    charge = max(0, min(costs[-1] - even, even - costs[0] - costs[1]))  # the first stage keeps a sublayer
    return [costs[0] + charge, *costs[1:-1], min(costs[-1], even)]


def _slowest_stage(units: Sequence[float], stages: int) -> float:
    """The least cost that some partition keeps every stage under, by bisection."""
    low, high = max(units), sum(units)
    while high - low > 1e-6 * high:
        middle, needed, filled = (low + high) / 2, 1, 0.0
        for cost in units:
            needed, filled = (needed + 1, cost) if filled + cost > middle else (needed, filled + cost)
        low, high = (low, middle) if needed <= stages else (middle, high)
    return high
