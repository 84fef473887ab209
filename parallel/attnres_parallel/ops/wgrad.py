"""Where the weight gradients of GEMMs go. A `WgradBacklog` says when."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch
from torch import Tensor

from attnres_parallel.ops.wgrad_backlog import OverlapBudget, WgradBacklog

# Adds one microbatch's gradient of a weight to a float32 tensor of the weight's shape.
Accumulate = Callable[[Tensor], None]


class GradientBuffers(Protocol):
    """The float32 sums of a step's gradients."""

    def adding_to(self, parameter: Tensor) -> AbstractContextManager[Tensor]:
        """Gives the parameter's sum, to which the body adds one microbatch's whole gradient."""


class WgradQueue:
    """Runs each weight gradient into its buffer: at once, under a collective, or in a weight pass of its own."""

    def __init__(self) -> None:
        self._buffers: GradientBuffers | None = None
        self._flops: Mapping[Tensor, float] = {}
        self._backlog: WgradBacklog[tuple[Tensor, Accumulate]] = WgradBacklog()

    def __len__(self) -> int:
        return len(self._backlog)

    @property
    def has_buffers(self) -> bool:
        """Without them, as under DeepSpeed, autograd takes the gradients."""
        return self._buffers is not None

    @contextmanager
    def adding_to(self, buffers: GradientBuffers, flops: Mapping[Tensor, float]) -> Iterator[None]:
        """The body's weight gradients go to `buffers`. `flops` has the nominal size of each one's GEMM."""
        self._buffers, self._flops = buffers, flops
        try:
            yield
        finally:
            self._buffers = None

    @contextmanager
    def in_pass(self, budget: OverlapBudget, key: Hashable | None = None) -> Iterator[None]:
        """With a `key`, backward passes in the body may leave their weight gradients for `finish(key)`."""
        self._backlog.begin(budget, key)
        try:
            yield
        finally:
            self._backlog.begin(OverlapBudget(), None)

    def submit(self, weight: Tensor, accumulate: Accumulate) -> Tensor | None:
        """Returns what a backward function returns for `weight`."""
        if self._buffers is None:
            return self.run_now(weight, accumulate)
        self._run(self._backlog.add((weight, accumulate), self._flops.get(weight, 0)))
        return None

    def overlap(self) -> None:
        """Call it once for each collective, just before the wait."""
        self._run(self._backlog.overlap())

    def finish(self, key: Hashable) -> None:
        self._run(self._backlog.finish(key))

    @torch.no_grad()
    def run_now(self, weight: Tensor, accumulate: Accumulate) -> Tensor | None:
        """Returns the gradient if there is no buffer to take it."""
        if self._buffers is None:
            gradient = torch.zeros_like(weight, dtype=torch.float32)
            accumulate(gradient)
            return gradient.to(weight.dtype)
        with self._buffers.adding_to(weight) as total:
            accumulate(total)
        return None

    def _run(self, jobs: Iterable[tuple[Tensor, Accumulate]]) -> None:
        for job in jobs:
            self.run_now(*job)
