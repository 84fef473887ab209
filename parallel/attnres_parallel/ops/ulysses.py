"""Context parallelism within attention: the ranks trade their parts of the sequence for parts of the heads.

Where the ranks outnumber the heads or do not divide them, several *lanes* share each group of heads. Softmax attention
deals its queries out over the lanes, and the delta rule the columns of its values.
Shapes: S positions, P of them on this rank, B sequences, N heads, G groups of them, D head width.
"""

import math

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.ops.async_collectives import AsyncCollectives


class Ulysses:
    """The all-to-alls of DeepSpeed-Ulysses context parallelism, for one attention sublayer."""

    def __init__(self, group: ProcessGroup, heads: int, collectives: AsyncCollectives) -> None:
        """`heads` are this tensor-parallel rank's."""
        self._group = group
        self._collectives = collectives
        self.ranks = group.size()
        self.head_groups = math.gcd(heads, self.ranks)
        self.lanes = self.ranks // self.head_groups
        self.head_group, self.lane = divmod(group.rank(), self.lanes)

    def join_sequence(self, tensors: list[Tensor]) -> list[Tensor]:
        """[P, B, N, D] -> [S, B, N / ranks, D] for each tensor, in one collective. N and D may differ."""
        by_rank = [tensor.unflatten(2, (self.ranks, -1)).flatten(3).movedim(2, 0) for tensor in tensors]
        joined = self._collectives.all_to_all(torch.cat(by_rank, dim=3), self._group).flatten(0, 1)
        parts = joined.split([tensor.shape[3] for tensor in by_rank], dim=2)
        return [part.unflatten(2, (-1, tensor.shape[3])) for part, tensor in zip(parts, tensors, strict=True)]

    def split_sequence(self, tensor: Tensor) -> Tensor:
        """[S, B, N / ranks, D] -> [P, B, N, D]."""
        by_rank = self._collectives.all_to_all(tensor.unflatten(0, (self.ranks, -1)), self._group)
        return by_rank.movedim(0, 2).flatten(2, 3)

    def for_every_lane(self, tensor: Tensor) -> Tensor:
        """Ahead of `join_sequence`: each lane is to get its group's heads whole."""
        by_group: Tensor = tensor.unflatten(2, (self.head_groups, 1, -1))
        return by_group.expand(-1, -1, -1, self.lanes, -1, -1).flatten(2, 4)

    def split_columns(self, tensor: Tensor) -> Tensor:
        """Ahead of `join_sequence`: each lane is to get D / lanes columns of its group's heads."""
        parts: Tensor = tensor.unflatten(3, (self.lanes, -1)).unflatten(2, (self.head_groups, -1))
        return parts.transpose(3, 4).flatten(2, 4)

    def join_columns(self, tensor: Tensor) -> Tensor:
        parts: Tensor = tensor.unflatten(2, (self.head_groups, self.lanes, -1))
        return parts.transpose(3, 4).flatten(4).flatten(2, 3)

    def query_spans(self, positions: int) -> list[range]:
        """This lane's queries: an early span and a late one, so that all lanes have equally many scores."""
        length = positions // (2 * self.lanes)
        return [range(span * length, (span + 1) * length) for span in (self.lane, 2 * self.lanes - 1 - self.lane)]

    def deal_queries(self, queries: Tensor) -> Tensor:
        """[P, B, N, D] -> [2, S / (2 x lanes), B, N / G, D], at the `query_spans`."""
        halves = self._in_lane_order(queries.unflatten(2, (self.head_groups, -1)).unflatten(0, (2, -1)))
        pieces = self._collectives.all_to_all(halves.movedim(3, 0).flatten(0, 1), self._group, self._query_splits())
        return pieces.view(2, -1, *pieces.shape[2:])

    def return_outputs(self, outputs: Tensor) -> Tensor:
        """The reverse of `deal_queries`."""
        sent, received = self._query_splits()
        pieces = outputs.flatten(0, 1).unflatten(0, (2 * self.head_groups, -1))
        halves = self._collectives.all_to_all(pieces, self._group, (received, sent)).unflatten(0, (-1, 2)).movedim(0, 3)
        return self._in_lane_order(halves).flatten(0, 1).flatten(2, 3)

    def _lanes_of(self, rank: int) -> list[int]:
        """Returns the lanes that take the two halves of this rank's positions."""
        spans = [(2 * rank + half) // self.head_groups for half in (0, 1)]
        return [min(span, 2 * self.lanes - 1 - span) for span in spans]

    def _in_lane_order(self, halves: Tensor) -> Tensor:
        first, second = self._lanes_of(self._group.rank())
        return halves.flip(0) if first > second else halves

    def _query_splits(self) -> tuple[list[int], list[int]]:
        local_lanes = self._lanes_of(self._group.rank())
        ranks = range(self.ranks)
        return [local_lanes.count(rank % self.lanes) for rank in ranks], [
            self._lanes_of(rank).count(self.lane) for rank in ranks
        ]
