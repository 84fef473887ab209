"""What one rank owns of parameters that are treated alike: all that the optimizer and checkpoints see of an engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from attnres_parallel.params.matrices import Part, WholeMatrices
from attnres_parallel.params.sharding import LogicalTensor, Shard
from attnres_parallel.roles import Role


class Piece(NamedTuple):
    """A box of one logical tensor, at `offset` among a rank's owned values."""

    logical: LogicalTensor
    offset: int
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)

    def shard(self, values: Tensor, prefix: str = "") -> Shard:
        view = values[self.offset : self.stop].view(self.shape)
        return Shard(prefix + self.logical.name, self.logical.shape, self.start, view)


class OptimizerShard(ABC):
    """The master weights and reduced gradients that this rank updates."""

    role: Role
    lr_scale: float
    is_copy: bool  # another rank counts and saves the same values
    pieces: list[Piece]  # of `master`; the rest of it is padding
    master: Tensor  # float32

    @property
    @abstractmethod
    def owned_gradients(self) -> Tensor:
        """Laid out like `master`."""

    @abstractmethod
    def whole_matrices(self, elements: int) -> WholeMatrices:
        """All owned matrices. A batch gives each rank about `elements` to work on."""

    def weight_decay(self, configured: float) -> float:
        """Returns the coefficient for its scaled rate, with which a step shrinks all weights by the same share."""
        return configured / self.lr_scale if self.role.decays else 0.0

    def shards(self, owned_values: Tensor, prefix: str = "") -> list[Shard]:
        return [piece.shard(owned_values, prefix) for piece in self.pieces]


def cut(start: int, size: int, share: int, offset: int) -> list[Part]:
    """The parts of a run of flat memory, of which each rank in turn keeps `share` elements, at its `offset`."""
    parts = []
    at = start
    while at < start + size:
        rank, within = divmod(at, share)
        parts.append(Part(rank, offset + within, min(start + size - at, share - within)))
        at += parts[-1].size
    return parts


def boxes(
    logical: LogicalTensor, origin: Sequence[int], shape: Sequence[int], parts: list[Part], rank: int
) -> Iterator[Piece]:
    """A rank's part of a box that was cut anywhere: whole rows, and some of a row at each end."""
    local_part = next((part for part in parts if part.rank == rank), None)
    if local_part is None:
        return
    first = sum(part.size for part in parts if part.rank < rank)
    if len(shape) == 1:
        yield Piece(logical, local_part.offset, (origin[0] + first,), (local_part.size,))
        return
    at = first
    stop = first + local_part.size
    _, width = shape
    while at < stop:
        row, column = divmod(at, width)
        rows = 0 if column else (stop - at) // width
        size = (rows, width) if rows else (1, min(width - column, stop - at))
        yield Piece(logical, local_part.offset + at - first, (origin[0] + row, origin[1] + column), size)
        at += math.prod(size)
