"""Where the weight gradients of matrix products go, and when. Zero-bubble schedules put them off."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch
from torch import Tensor

# Adds one microbatch's gradient of a weight to a float32 tensor of the weight's shape.
Accumulate = Callable[[Tensor], None]


class GradientBuffers(Protocol):
    """The float32 sums of a step's gradients."""

    def adding_to(self, parameter: Tensor) -> AbstractContextManager[Tensor]:
        """Gives the parameter's sum, to which the body adds one microbatch's whole gradient."""


class WeightGradientQueue:
    """Runs each weight gradient into its buffer: at once, or in a weight pass of its own."""

    def __init__(self) -> None:
        self.buffers: GradientBuffers | None = None  # without them, as under DeepSpeed, autograd takes the gradients
        self._waiting: dict[Hashable, list[tuple[Tensor, Accumulate]]] = {}
        self._key: Hashable | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    @contextmanager
    def deferred(self, key: Hashable) -> Iterator[None]:
        """Backward passes in the body leave their weight gradients for `run(key)`."""
        self._waiting[key], self._key = [], key
        try:
            yield
        finally:
            self._key = None

    def submit(self, weight: Tensor, accumulate: Accumulate) -> Tensor | None:
        """Returns what a backward function returns for `weight`."""
        if self._key is None:
            return self.run_now(weight, accumulate)
        self._waiting[self._key].append((weight, accumulate))
        return None

    def run(self, key: Hashable) -> None:
        waiting = self._waiting.pop(key)
        while waiting:
            self.run_now(*waiting.pop())

    @torch.no_grad()
    def run_now(self, weight: Tensor, accumulate: Accumulate) -> Tensor | None:
        """Returns the gradient if there is no buffer to take it."""
        if self.buffers is None:
            gradient = torch.zeros_like(weight, dtype=torch.float32)
            accumulate(gradient)
            return gradient.to(weight.dtype)
        with self.buffers.adding_to(weight) as total:
            accumulate(total)
        return None
