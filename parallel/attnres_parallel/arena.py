"""Flat memory for parameters that are treated alike, with one owner for every element.

Each replica owns one contiguous range, cut only between whole matrices. Gradients are summed onto the
owner, which alone holds master weights and optimizer state for the range and broadcasts the new weights.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.holding import Holding, Piece
from attnres_parallel.matrices import MatrixBatch, merged, on_split_matrices
from attnres_parallel.roles import Role
from attnres_parallel.sharding import Declared, ParameterStore, Shard

ALIGNMENT = 128  # elements; matrix kernels are slower on, or refuse, unaligned weights


class Arena(Holding):
    def __init__(self, members: Sequence[Declared], store: ParameterStore) -> None:
        self.members, self._store, self._tensor_group = members, store, store.groups.tensor
        self.role, self.replicas, self.tied = members[0].role, members[0].replicas, members[0].tied
        # The last stage's copy of tied embeddings is trained alike, but counted and saved only once.
        self.is_copy = self.tied and store.groups.ends.rank() > 0

        self.spans: dict[Declared, slice] = {}
        pieces, size = [], 0
        for member in members:
            self.spans[member] = slice(size, size + member.parameter.numel())
            for part in member.parts:
                pieces.append(Piece(part, size, store.local_start(part), store.local_shape(part)))
                size = pieces[-1].stop
            size += -size % ALIGNMENT

        self.weights = torch.zeros(size, dtype=store.dtype, device=store.groups.device)
        self.gradients = torch.zeros(size, dtype=torch.float32, device=store.groups.device)
        for member, span in self.spans.items():
            member.parameter.data = self.weights[span].view(member.parameter.shape)

        owners, rank = self.replicas.size(), self.replicas.rank()
        self._bounds = [0, *(self._cut_near(size * i // owners, pieces) for i in range(1, owners)), size]
        self.owned = slice(self._bounds[rank], self._bounds[rank + 1])
        self.pieces = [owned for piece in pieces if (owned := _within(piece, self.owned))]
        self.master = self.weights[self.owned].float()  # in float32 training, the weights themselves

    @property
    def owned_gradients(self) -> Tensor:
        return self.gradients[self.owned]

    def matrix_batches(self, elements: int) -> list[MatrixBatch]:
        alike, batches, origin = defaultdict(list), [], self.owned.start
        for piece in self.pieces:
            span = slice(piece.offset - origin, piece.stop - origin)
            alike[piece.logical.shape, piece.shape, piece.logical.split_axis].append(span)
        for (whole, local, axis), spans in alike.items():
            count = max(self._tensor_group.size(), elements // math.prod(local))
            apply = partial(on_split_matrices, local, axis, self._tensor_group)
            batches += [MatrixBatch(whole, merged(spans[i : i + count]), apply) for i in range(0, len(spans), count)]
        return batches

    def parameter_shards(self) -> list[Shard]:
        """The weights that this rank computes with, owned or not."""
        return [shard for member in self.members for shard in self._store.shards(member, member.parameter)]

    def reduce(self, span: slice) -> list[dist.Work]:
        """Starts to sum a range of gradients onto its owners. Elsewhere the range is then undefined."""
        return [
            dist.reduce(self.gradients[part], group=self.replicas, group_dst=owner, async_op=True)
            for owner, part in self._by_owner(span)
        ]

    def publish(self) -> list[dist.Work]:
        """Starts to copy the master weights into every replica's parameters."""
        self.weights[self.owned].copy_(self.master)
        return [
            dist.broadcast(self.weights[part], group=self.replicas, group_src=owner, async_op=True)
            for owner, part in self._by_owner(slice(0, len(self.weights)))
        ]

    def _by_owner(self, span: slice) -> Iterator[tuple[int, slice]]:
        if self.replicas.size() > 1:
            for owner, (low, high) in enumerate(pairwise(self._bounds)):
                if (start := max(low, span.start)) < (stop := min(high, span.stop)):
                    yield owner, slice(start, stop)

    def _cut_near(self, target: int, pieces: list[Piece]) -> int:
        piece = pieces[min(bisect_left(pieces, target, key=lambda piece: piece.stop), len(pieces) - 1)]
        grain = piece.shape[1] if self.role is Role.TABLE else math.prod(piece.shape)
        nearest = piece.offset + round((target - piece.offset) / grain) * grain
        return min(max(nearest, piece.offset), piece.stop)


def make_arenas(store: ParameterStore) -> list[Arena]:
    alike = defaultdict(list)
    for declared in store.declared:
        alike[declared.role, declared.tied, declared.replicas].append(declared)
    return [Arena(members, store) for members in alike.values()]


def _within(piece: Piece, span: slice) -> Piece | None:
    start, stop = max(piece.offset, span.start), min(piece.stop, span.stop)
    if start >= stop:
        return None
    width = math.prod(piece.shape[1:])
    first_row = piece.start[0] + (start - piece.offset) // width
    return Piece(piece.logical, start, (first_row, *piece.start[1:]), ((stop - start) // width, *piece.shape[1:]))
