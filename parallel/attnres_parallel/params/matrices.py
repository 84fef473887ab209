"""Applies a function to whole matrices, though ranks may each own only parts of them. Each is done once in the job.

A matrix that one replica owns stays where it is. One that is cut goes to one of its owners and back, so a rank sends
no more than its own share. Shapes: M matrices, R rows, C columns.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.params.buckets import FEWEST_ELEMENTS
from attnres_parallel.params.sharding import LogicalTensor
from attnres_parallel.runtime.collectives import all_to_all
from attnres_parallel.runtime.transfer import Transfer, start_sparse_all_to_all

Function = Callable[[Tensor], Tensor]  # [M, R, C] -> [M, R, C]
_DEALS = 8


class Part(NamedTuple):
    """A run of a flattened matrix: who owns it, and where it lies among that rank's values."""

    rank: int
    offset: int
    size: int


class Matrix(NamedTuple):
    """A logical matrix, and which ranks own which parts of it."""

    logical: LogicalTensor
    shape: tuple[int, ...]  # of this tensor-parallel rank's shard
    parts: list[Part]  # of that shard, in order


class Run(NamedTuple):
    """Neighbouring owned values, from matrices of one shape."""

    span: slice  # of this rank's owned values
    shape: tuple[int, int, int]  # of the whole matrices that it is from: their heads, one head's rows, and the columns


class WholeMatrices:
    """A rank's matrices in batches, each of which gives it about `elements` to work on.

    All ranks name all parts, and call `map` together.
    """

    def __init__(self, matrices: Sequence[Matrix], elements: int, replicas: ProcessGroup, tensor: ProcessGroup) -> None:
        self._tensor = tensor
        work = [0] * replicas.size()
        alike: dict[object, list[Matrix]] = defaultdict(list)
        for matrix in (matrix for matrix in matrices if len(matrix.parts) == 1):
            work[matrix.parts[0].rank] += _work(matrix)
            if matrix.parts[0].rank == replicas.rank():
                alike[_kind(matrix)].append(matrix)
        hands: list[list[Matrix]] = [[] for _ in work]
        for matrix in sorted((matrix for matrix in matrices if len(matrix.parts) > 1), key=_kind, reverse=True):
            rank = min((part.rank for part in matrix.parts), key=work.__getitem__)
            work[rank] += _work(matrix)
            hands[rank].append(matrix)

        # Only the first deal's way out and the last one's way back overlap nothing, so there are several.
        largest_hand = max(sum(math.prod(matrix.shape) for matrix in hand) for hand in hands)
        dealt = min(elements // 2, max(FEWEST_ELEMENTS, largest_hand // _DEALS))
        rounds = zip_longest(*(_portions(hand, dealt, tensor.size()) for hand in hands), fillvalue=list[Matrix]())
        self._deals = [_Deal(portions, replicas) for portions in rounds]
        uncut = [portion for same_shape in alike.values() for portion in _portions(same_shape, elements, tensor.size())]
        self._uncut = [(portion, _runs(portion, replicas.rank())) for portion in uncut]

    def map(
        self, function: Function, read: Callable[[list[Run]], Tensor], by_head: bool = False
    ) -> Iterator[tuple[list[Run], Tensor]]:
        """For each batch, `read` gives the values of some runs, end to end. This yields those parts of the result.

        The deals come first, while no rank is ahead of another. Each travels while its neighbours are worked on.
        With `by_head`, `function` gets each head's rows as a matrix of their own.
        """
        on_shards = partial(_on_shards, self._tensor, function, by_head)
        arriving = deque(deal.start(read(deal.runs)) for deal in self._deals[:1])
        returning: deque[tuple[list[Run], Transfer]] = deque()
        for deal, following in zip_longest(self._deals, self._deals[1:]):
            if following:
                arriving.append(following.start(read(following.runs)))
            returning.append((deal.runs, deal.apply(on_shards, arriving.popleft())))
            if len(returning) > 1:
                runs, transfer = returning.popleft()
                yield runs, transfer.wait()
        for matrices, runs in self._uncut:
            yield runs, on_shards(matrices, read(runs))
        for runs, transfer in returning:
            yield runs, transfer.wait()


class _Deal:
    """One exchange each way, after which rank r has worked on the matrices `hands[r]`."""

    def __init__(self, hands: Sequence[list[Matrix]], group: ProcessGroup) -> None:
        self._group = group
        me = group.rank()
        self._hand = hands[me]
        self.runs = _runs([matrix for hand in hands for matrix in hand], me)
        self._sent = [sum(part.size for matrix in hand for part in matrix.parts if part.rank == me) for hand in hands]

        # The parts arrive by sender, and are wanted by matrix.
        wanted = [part for matrix in self._hand for part in matrix.parts]
        arriving = sorted(range(len(wanted)), key=lambda i: wanted[i].rank)
        self._received = [sum(part.size for part in wanted if part.rank == rank) for rank in range(group.size())]
        self._by_sender = _reordering([part.size for part in wanted], arriving)
        self._by_matrix = _reordering(
            [wanted[i].size for i in arriving], sorted(range(len(wanted)), key=arriving.__getitem__)
        )

    def start(self, values: Tensor) -> Transfer:
        return start_sparse_all_to_all(values, self._group, self._sent, self._received)

    def apply(self, on_shards: Callable[[list[Matrix], Tensor], Tensor], arriving: Transfer) -> Transfer:
        """Starts the results on their way back."""
        whole = self._by_matrix(arriving.wait())
        results = self._by_sender(on_shards(self._hand, whole))
        return start_sparse_all_to_all(results, self._group, self._received, self._sent)


def _on_shards(
    tensor: ProcessGroup, function: Function, by_head: bool, matrices: Sequence[Matrix], values: Tensor
) -> Tensor:
    """`values` are these matrices' shards, end to end. Neighbours of one kind take one call."""
    stacks = [list(stack) for _, stack in groupby(matrices, key=_kind)]
    sizes = [len(stack) * math.prod(stack[0].shape) for stack in stacks]
    results = []
    for (first, *_), stack_values in zip(stacks, values.split(sizes) if sizes else (), strict=True):
        if by_head and first.logical.heads > 1:  # tensor parallelism splits no head, so nothing need travel
            result = function(stack_values.view(-1, *_by_head(first)[1:]))
        else:
            result = _on_split_matrices(stack_values.view(-1, *first.shape), first.logical.split_axis, tensor, function)
        results.append(result.flatten())
    return torch.cat(results) if len(results) > 1 else next(iter(results), values)


def _on_split_matrices(shards: Tensor, axis: int | None, group: ProcessGroup, function: Function) -> Tensor:
    """Tensor-parallel ranks hold equal shards of the same matrices."""
    ranks = group.size()
    if axis is None or ranks == 1:
        return function(shards)
    dealt = [len(range(rank, len(shards), ranks)) for rank in range(ranks)]
    mine = [dealt[group.rank()]] * ranks
    whole = torch.cat(all_to_all(shards, group, dealt, mine).split(mine), dim=1 + axis)
    return all_to_all(torch.cat(function(whole).chunk(ranks, dim=1 + axis)), group, mine, dealt)


def _work(matrix: Matrix) -> int:
    return math.prod(matrix.logical.shape) * min(matrix.logical.shape)


def _kind(matrix: Matrix) -> tuple[object, ...]:
    """Matrices of one kind can be stacked. Kinds sort by their work."""
    return _work(matrix), matrix.logical.shape, matrix.shape, str(matrix.logical.split_axis), matrix.logical.heads


def _by_head(matrix: Matrix) -> tuple[int, int, int]:
    logical = matrix.logical
    return logical.heads, logical.shape[0] // logical.heads, math.prod(logical.shape[1:])


def _portions(matrices: Iterable[Matrix], elements: int, fewest: int) -> Iterator[list[Matrix]]:
    portion: list[Matrix] = []
    filled = 0
    for matrix in matrices:
        if len(portion) >= fewest and filled + math.prod(matrix.shape) > elements:
            yield portion
            portion = []
            filled = 0
        portion.append(matrix)
        filled += math.prod(matrix.shape)
    if portion:
        yield portion


def _runs(matrices: Iterable[Matrix], rank: int) -> list[Run]:
    return [
        Run(span, shape)
        for shape, alike in groupby(matrices, key=_by_head)
        for span in _merged(
            slice(part.offset, part.offset + part.size)
            for matrix in alike
            for part in matrix.parts
            if part.rank == rank
        )
    ]


def _merged(spans: Iterable[slice]) -> list[slice]:
    """Neighbours become one, so that one kernel serves all of a layer's experts."""
    runs: list[slice] = []
    for span in spans:
        if runs and runs[-1].stop == span.start:
            runs[-1] = slice(runs[-1].start, span.stop)
        else:
            runs.append(span)
    return runs


def _reordering(sizes: list[int], order: list[int]) -> Callable[[Tensor], Tensor]:
    """Puts runs of these sizes into that order."""
    starts = [0, *accumulate(sizes)]
    return partial(_take, _merged(slice(starts[i], starts[i + 1]) for i in order))


def _take(spans: list[slice], values: Tensor) -> Tensor:
    return torch.cat([values[span] for span in spans]) if len(spans) > 1 else values
