"""The collectives within a pass, each with other work between its start and its end.

That work is the caller's own if it has any, and then waiting weight gradients; see `wgrad_backlog.py`.
Shapes: T this rank's tokens, G the group's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.ops.wgrad import WgradQueue
from attnres_parallel.runtime.transfer import Transfer

T = TypeVar("T")
RowFunction = Callable[[Tensor], Tensor]  # treats each row by itself
# The rows sent to and received from each rank, or equally many.
Splits = tuple[list[int], list[int]] | tuple[None, None]


class AsyncCollectives:
    """Starts and finishes a pass's collectives. Unless `overlaps` is set, each one ends before anything else runs."""

    def __init__(self, queue: WgradQueue, overlaps: bool) -> None:
        self.overlaps = overlaps
        self._queue = queue

    def start_gather(self, tokens: Tensor, group: ProcessGroup) -> Transfer:
        gathered = tokens.new_empty(group.size() * len(tokens), *tokens.shape[1:])
        return Transfer(partial(dist.all_gather_into_tensor, group=group), gathered, tokens.contiguous(), self.overlaps)

    def gather_then(
        self, function: RowFunction, tokens: Tensor, group: ProcessGroup, splits: bool
    ) -> tuple[Tensor, Tensor]:
        """[T, ...] -> `function` of all [G, ...] rows, and those rows. With `splits`, its own rows go meanwhile."""
        transfer = self.start_gather(tokens, group)
        local = function(tokens) if splits and self.overlaps else None
        (gathered,) = self.finish([transfer])
        if local is None:
            return function(gathered), gathered
        return _around(local, function, gathered, group), gathered

    def start_scatter(
        self, function: RowFunction, tokens: Tensor, group: ProcessGroup, splits: bool, width: int
    ) -> Callable[[], Tensor]:
        """[G, ...] -> this rank's [T, width] of the ranks' sum of `function`, which the returned call gives.

        With `splits`, it takes its own rows while the others' results travel.
        """
        count = len(tokens) // group.size()
        splits = splits and self.overlaps
        summands = _around(tokens.new_zeros(count, width), function, tokens, group) if splits else function(tokens)
        collective = partial(dist.reduce_scatter_tensor, group=group)
        transfer = Transfer(collective, summands.new_empty(count, width), summands.contiguous(), self.overlaps)
        local = function(tokens.narrow(0, group.rank() * count, count)) if splits else None

        def finish() -> Tensor:
            (total,) = self.finish([transfer])
            return total if local is None else total.add_(local)

        return finish

    def all_to_all(self, tokens: Tensor, group: ProcessGroup, splits: Splits = (None, None)) -> Tensor:
        """Along the first axis, and differentiable."""
        return self.all_to_all_beside([tokens], group, [splits], lambda: None)[0][0]

    def all_to_all_beside(
        self, tensors: Sequence[Tensor], group: ProcessGroup, splits: Sequence[Splits], work: Callable[[], T]
    ) -> tuple[Sequence[Tensor], T]:
        """Several at once, with `work` meanwhile.

        Autograd runs the newest of its ready nodes first, so `work`'s backward pass falls within the way back too.
        """
        trip = _Trip(self, group, splits)
        ticket = _Leave.apply(trip, *tensors)
        result = work()
        return _Arrive.apply(trip, ticket), result

    def finish(self, transfers: Sequence[Transfer]) -> tuple[Tensor, ...]:
        self._queue.overlap()
        return tuple(transfer.wait() for transfer in transfers)


def _around(local: Tensor, function: RowFunction, tokens: Tensor, group: ProcessGroup) -> Tensor:
    """`function` of the other ranks' rows, with `own` in this rank's place."""
    before, _, after = tokens.tensor_split([group.rank() * len(local), (group.rank() + 1) * len(local)])
    return torch.cat([*map(function, filter(len, [before])), local, *map(function, filter(len, [after]))])


class _Trip:
    """The all-to-alls of some tensors, and later those of their gradients."""

    def __init__(self, collectives: AsyncCollectives, group: ProcessGroup, splits: Sequence[Splits]) -> None:
        self._collectives = collectives
        self._group = group
        self._splits = splits
        self._transfers: list[Transfer] = []

    def start(self, tensors: Sequence[Tensor], is_return: bool) -> Tensor:
        """Returns an empty tensor, which links the two ends for autograd."""
        for tensor, splits in zip(tensors, self._splits, strict=True):
            sent, received = splits[::-1] if is_return else splits
            output = tensor.new_empty(len(tensor) if received is None else sum(received), *tensor.shape[1:])
            collective = partial(
                dist.all_to_all_single, output_split_sizes=received, input_split_sizes=sent, group=self._group
            )
            self._transfers.append(
                Transfer(collective, output, tensor.detach().contiguous(), self._collectives.overlaps)
            )
        return tensors[0].new_empty(0)

    def finish(self) -> tuple[Tensor, ...]:
        transfers = self._transfers
        self._transfers = []
        return self._collectives.finish(transfers)


class _Leave(torch.autograd.Function):
    """Starts an all-to-all. Its backward pass waits for the gradients' return."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, *tensors: Tensor) -> Tensor:
        ctx.trip = trip
        return trip.start(tensors, is_return=False)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.trip.finish()


class _Arrive(torch.autograd.Function):
    """Waits for an all-to-all. Its backward pass sends the gradients back."""

    @staticmethod
    def forward(ctx: Any, trip: _Trip, _: Tensor) -> tuple[Tensor, ...]:
        ctx.trip = trip
        return trip.finish()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.trip.start(gradients, is_return=True)
