"""The positions that one pass through the model covers. Shapes: S positions, B sequences, T rows."""

from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """A chunk of the prompts, or one step of decoding.

    Its S x B rows are position-major, and padded to T so that the tensor-parallel ranks get equally many.
    Prompts are padded at their ends, where a causal kernel needs no mask to ignore it.
    """

    positions: Tensor  # [S, B]
    ranks: int
    first: int | None = None  # a chunk's first position; in a step each sequence has its own
    filled: Tensor | None = None  # [B]: how many of a chunk's positions are not padding

    def fold(self, rows: Tensor) -> Tensor:
        """[T, 1, ...] -> [S, B, ...]."""
        return torch.unflatten(rows[: self.positions.numel(), 0], 0, self.positions.shape)

    def unfold(self, tensor: Tensor) -> Tensor:
        """[S, B, ...] -> [T, 1, ...]."""
        rows = tensor.flatten(0, 1)
        if missing := -len(rows) % self.ranks:
            rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        return rows.unsqueeze(1)
