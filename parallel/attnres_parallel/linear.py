"""Matrix products whose weight gradients can be put off, which zero-bubble schedules need.

Shapes: T tokens, I inputs, O outputs, E experts.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.collectives import gather_rows, scatter_row_sums


class WeightGradientQueue:
    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[tuple[Tensor, Callable[[], Tensor]]]] = {}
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

    def submit(self, weight: Tensor, gradient: Callable[[], Tensor]) -> Tensor | None:
        """What a backward function returns for `weight`."""
        if self._key is None:
            return gradient()
        self._waiting[self._key].append((weight, gradient))
        return None

    def run(self, key: Hashable) -> None:
        waiting = self._waiting.pop(key)
        while waiting:
            weight, gradient = waiting.pop()
            # Through autograd, so that the parameter's hooks see no difference.
            torch.autograd.backward(weight, gradient())


def linear(rows: Tensor, weight: Tensor, queue: WeightGradientQueue, gather_over: ProcessGroup | None = None) -> Tensor:
    """[T, I] x [O, I] -> [T, O]. With `gather_over`, the rows of all those ranks are joined first."""
    result: Tensor = _Linear.apply(rows, weight, queue, gather_over)
    return result


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, queue: WeightGradientQueue) -> Tensor:
    """[T, I] x [E, O, I] -> [T, O]. The rows are sorted by expert, and expert e's stop at `ends[e]`."""
    result: Tensor = _GroupedLinear.apply(rows, weights, ends, queue)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, queue: WeightGradientQueue, group: ProcessGroup | None
    ) -> Tensor:
        # Only this rank's rows are saved, at the cost of a second gather. The weight is not saved but
        # referred to: recomputation would hand back a copy that is no longer the parameter.
        ctx.save_for_backward(rows)
        ctx.weight, ctx.queue, ctx.group = weight, queue, group
        return gather_rows(rows, group) @ weight.T

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        rows, group = ctx.saved_tensors[0].detach(), ctx.group
        rows_gradient = scatter_row_sums(output_gradient @ ctx.weight, group)
        weight_gradient = ctx.queue.submit(ctx.weight, lambda: output_gradient.T @ gather_rows(rows, group))
        return rows_gradient, weight_gradient, None, None


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, ends: Tensor, queue: WeightGradientQueue) -> Tensor:
        ctx.save_for_backward(rows, ends)
        ctx.weights, ctx.queue = weights, queue
        return _grouped_product(rows, weights.mT, ends)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        rows, ends = (tensor.detach() for tensor in ctx.saved_tensors)
        output_gradient = output_gradient.contiguous()
        rows_gradient = _grouped_product(output_gradient, ctx.weights, ends)
        weights_gradient = ctx.queue.submit(ctx.weights, lambda: _grouped_product(output_gradient.T, rows, ends))
        return rows_gradient, weights_gradient, None, None


def _grouped_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if left.numel() == 0:  # no token chose an expert of this rank, and the kernel refuses empty operands
        groups = (len(ends),) if right.dim() == 2 else ()
        return left.new_zeros(*groups, len(left), right.shape[-1])
    return torch._grouped_mm(left, right, offs=ends)
