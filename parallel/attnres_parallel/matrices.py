"""Applies a function to whole matrices, though ranks may each own only parts of them. Each is done once in the job.

Shapes: M matrices, R rows, C columns.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.collectives import exchange_rows

Function = Callable[[Tensor], Tensor]  # [M, R, C] -> [M, R, C]


class MatrixBatch(NamedTuple):
    """`apply` takes the values of `spans`, end to end, and returns the same parts of the function's result."""

    shape: tuple[int, ...]  # of a whole matrix
    spans: list[slice]  # of this rank's owned values
    apply: Callable[[Function, Tensor], Tensor]


class Part(NamedTuple):
    """A run of a flattened matrix: who owns it, and where it lies among that rank's values."""

    rank: int
    offset: int
    size: int


def merged(spans: Iterable[slice]) -> list[slice]:
    """Neighbours become one, so that one kernel serves all of a layer's experts."""
    runs: list[slice] = []
    for span in spans:
        if runs and runs[-1].stop == span.start:
            runs[-1] = slice(runs[-1].start, span.stop)
        else:
            runs.append(span)
    return runs


def on_split_matrices(
    shape: tuple[int, ...], axis: int | None, group: ProcessGroup, function: Function, values: Tensor
) -> Tensor:
    """Tensor-parallel ranks own equal shards, of `shape`, of the same matrices."""
    shards, ranks = values.view(-1, *shape), group.size()
    if axis is None or ranks == 1:
        return function(shards).flatten()
    dealt = [len(range(rank, len(shards), ranks)) for rank in range(ranks)]
    mine = [dealt[group.rank()]] * ranks
    whole = torch.cat(exchange_rows(shards, group, dealt, mine).split(mine), dim=1 + axis)
    return exchange_rows(torch.cat(function(whole).chunk(ranks, dim=1 + axis)), group, mine, dealt).flatten()


def cut_batches(
    shape: tuple[int, ...], matrices: Sequence[Sequence[Part]], elements: int, group: ProcessGroup
) -> Iterator[MatrixBatch]:
    """For matrices that are cut anywhere. All ranks name all parts, in order, and apply every batch together."""
    queues: list[list[Sequence[Part]]] = [[] for _ in range(group.size())]
    for parts in sorted(matrices, key=len):  # an uncut matrix stays where it is; the others even out the work
        min((queues[part.rank] for part in parts), key=len).append(parts)
    count = max(1, elements // math.prod(shape))
    for first in range(0, max(map(len, queues)), count):
        deal = _Deal(shape, [queue[first : first + count] for queue in queues], group)
        yield MatrixBatch(shape, deal.spans, deal.apply)


class _Deal:
    """One exchange each way, after which rank r has worked on the matrices `hands[r]`."""

    def __init__(self, shape: tuple[int, ...], hands: list[list[Sequence[Part]]], group: ProcessGroup) -> None:
        self._shape, self._group, me = shape, group, group.rank()
        self._is_local = all(len(parts) == 1 for hand in hands for parts in hand)
        given = [[part for parts in hand for part in parts if part.rank == me] for hand in hands]
        self.spans = merged(slice(part.offset, part.offset + part.size) for parts in given for part in parts)
        self._sent = [sum(part.size for part in parts) for parts in given]

        # The parts arrive by sender, and are wanted by matrix.
        wanted = [part for parts in hands[me] for part in parts]
        arriving = sorted(range(len(wanted)), key=lambda i: wanted[i].rank)
        self._received = [sum(part.size for part in wanted if part.rank == rank) for rank in range(group.size())]
        self._by_sender = _reordering([part.size for part in wanted], arriving)
        self._by_matrix = _reordering(
            [wanted[i].size for i in arriving], sorted(range(len(wanted)), key=arriving.__getitem__)
        )

    def apply(self, function: Function, values: Tensor) -> Tensor:
        if self._is_local:
            return function(values.view(-1, *self._shape)).flatten()
        whole = self._by_matrix(exchange_rows(values, self._group, self._sent, self._received))
        results = self._by_sender(function(whole.view(-1, *self._shape)).flatten())
        return exchange_rows(results, self._group, self._received, self._sent)


def _reordering(sizes: list[int], order: list[int]) -> Callable[[Tensor], Tensor]:
    """Puts runs of these sizes into that order."""
    starts = [0, *accumulate(sizes)]
    return partial(_take, merged(slice(starts[i], starts[i + 1]) for i in order))


def _take(spans: list[slice], values: Tensor) -> Tensor:
    return torch.cat([values[span] for span in spans]) if len(spans) > 1 else values
