"""Which parameters replicas exchange together. Pure data, which `attnres plan` shares."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# A rank's first bucket of weights and its last one of gradients overlap nothing, but each bucket costs a latency.
BUCKETS = 32
FEWEST_ELEMENTS = 2**19


def fill_buckets(members: Iterable[T], size: Callable[[T], float], rank_elements: float) -> Iterator[list[T]]:
    """Runs of neighbours. Nothing here depends on the number of replicas."""
    full = max(FEWEST_ELEMENTS, rank_elements / BUCKETS)
    bucket: list[T] = []
    for member in members:
        if bucket and sum(map(size, bucket)) + size(member) > full:
            yield bucket
            bucket = []
        bucket.append(member)
    if bucket:
        yield bucket
