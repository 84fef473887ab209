"""What a sublayer needs for generation. Shapes: S positions, B sequences, T tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Span(NamedTuple):
    """A chunk of the prompts, or one step of decoding.

    Its S x B rows are position-major, and padded to T so that the tensor-parallel ranks get equally many.
    Prompts are padded at their ends, where a causal kernel needs no mask to ignore it.
    """

    positions: Tensor  # [S, B]
    ranks: int
    first: int | None = None  # a chunk's first position; in a step each sequence has its own
    filled: Tensor | None = None  # [B]: how many of a chunk's positions are not padding

    def fold(self, tokens: Tensor) -> Tensor:
        """[T, 1, ...] -> [S, B, ...]."""
        return torch.unflatten(tokens[: self.positions.numel(), 0], 0, self.positions.shape)

    def unfold(self, tensor: Tensor) -> Tensor:
        """[S, B, ...] -> [T, 1, ...]."""
        tokens = tensor.flatten(0, 1)
        if missing := -len(tokens) % self.ranks:
            tokens = torch.cat([tokens, tokens.new_zeros(missing, *tokens.shape[1:])])
        return tokens.unsqueeze(1)


class Decoding(ABC):
    """A sublayer while it generates. A step must write in place and never wait for the device, for CUDA graphs."""

    @abstractmethod
    def __call__(self, hidden_states: Tensor, span: Span) -> Tensor:
        """The sublayer's output for this rank's tokens, which its cache then includes."""

    def grow(self, slots: int) -> None:  # noqa: B027
        """Makes room for this many positions of each sequence, if its cache depends on that."""


class Stateless(Decoding):
    """For a sublayer that treats each token alone."""

    def __init__(self, function: Callable[[Tensor, Span], Tensor]) -> None:
        self._function = function

    def __call__(self, hidden_states: Tensor, span: Span) -> Tensor:
        return self._function(hidden_states, span)


class KVCache(Decoding):
    """A slot for each position, [B sequences, G key heads, L slots, width].

    Those of a prompt's padding are hidden until decoding overwrites them.
    """

    slots: Tensor

    def grow(self, slots: int) -> None:
        self.slots = pad(self.slots, (0, 0, 0, slots - self.slots.shape[2]))

    def write(self, entries: Tensor, span: Span) -> None:
        """`entries` is [S, B, G, width]."""
        entries = entries.permute(1, 2, 0, 3)
        self.slots.scatter_(2, span.positions.T[:, None, :, None].expand_as(entries), entries)

    def up_to(self, stop: int) -> Tensor:
        """[stop, B, G, width]."""
        return self.slots[:, :, :stop].permute(2, 0, 1, 3)
