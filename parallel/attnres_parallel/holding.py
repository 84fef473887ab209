"""What one rank owns of parameters that are treated alike: all that the optimizer and checkpoints see of an engine."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from attnres_parallel.matrices import MatrixBatch
from attnres_parallel.roles import Role
from attnres_parallel.sharding import Logical, Shard


class Piece(NamedTuple):
    """A box of one logical tensor, at `offset` in flat memory."""

    logical: Logical
    offset: int
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.offset + math.prod(self.shape)

    def shard(self, values: Tensor, first: int, prefix: str = "") -> Shard:
        """`values` is laid out like that memory from its element `first` on."""
        view = values[self.offset - first : self.stop - first].view(self.shape)
        return Shard(prefix + self.logical.name, self.logical.shape, self.start, view)


class Holding(ABC):
    role: Role
    is_copy: bool  # another rank counts and saves the same values
    owned: slice  # the range of flat memory that `master` stands for
    pieces: list[Piece]  # within that range; the rest of it is padding
    master: Tensor  # float32

    @property
    @abstractmethod
    def owned_gradients(self) -> Tensor:
        """Laid out like `master`."""

    @abstractmethod
    def matrix_batches(self, elements: int) -> list[MatrixBatch]:
        """All owned matrices. A batch gives each rank about `elements` to work on."""

    def shards(self, owned_values: Tensor, prefix: str = "") -> list[Shard]:
        return [piece.shard(owned_values, self.owned.start, prefix) for piece in self.pieces]
