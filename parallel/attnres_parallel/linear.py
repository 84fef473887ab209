"""Matrix products whose weight gradients can be put off, which zero-bubble schedules need.

Shapes: T tokens, I inputs, O outputs, E experts.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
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


class Product:
    """The three matrix products with one weight [O, I], or with `groups` a stack of experts [E, O, I]."""

    def groups(self, ends: Tensor) -> Any:
        """The experts' rows, in the form that the other methods take."""
        return ends

    def forward(self, rows: Tensor, weight: Tensor, groups: Any) -> Tensor:
        return _product(rows, weight.mT, groups)

    def input_gradient(self, gradient: Tensor, weight: Tensor, groups: Any) -> Tensor:
        return _product(gradient, weight, groups)

    def weight_gradient(self, gradient: Tensor, rows: Tensor, groups: Any) -> Tensor:
        return _product(gradient.T, rows, groups)


class Linear:
    """Applies any of a rank's weights, on torch's kernels unless `products` has others for it."""

    def __init__(self, products: Mapping[Tensor, Product] = MappingProxyType({})) -> None:
        self.queue, self._products = WeightGradientQueue(), products

    def __call__(self, rows: Tensor, weight: Tensor, gather_over: ProcessGroup | None = None) -> Tensor:
        """[T, I] x [O, I] -> [T, O]. With `gather_over`, the rows of all those ranks are joined first."""
        result: Tensor = _Linear.apply(rows, weight, self._products.get(weight, _TORCH), None, self.queue, gather_over)
        return result

    def grouped(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """[T, I] x [E, O, I] -> [T, O]. The rows are sorted by expert, and expert e's stop at `ends[e]`."""
        product = self._products.get(weights, _TORCH)
        result: Tensor = _Linear.apply(rows, weights, product, product.groups(ends), self.queue, None)
        return result


_TORCH = Product()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        product: Product,
        groups: Any,
        queue: WeightGradientQueue,
        ranks: ProcessGroup | None,
    ) -> Tensor:
        # Only this rank's rows are saved, at the cost of a second gather. The weight is not saved but
        # referred to: recomputation would hand back a copy that is no longer the parameter.
        ctx.save_for_backward(rows)
        ctx.given = weight, product, groups, queue, ranks
        return product.forward(gather_rows(rows, ranks), weight, groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, (weight, product, groups, queue, ranks) = ctx.saved_tensors[0].detach(), ctx.given
        gradient = gradient if groups is None else gradient.contiguous()
        rows_gradient = scatter_row_sums(product.input_gradient(gradient, weight, groups), ranks)

        @torch.no_grad()
        def weight_gradient() -> Tensor:
            result: Tensor = product.weight_gradient(gradient, gather_rows(rows, ranks), groups)
            return result

        return rows_gradient, queue.submit(weight, weight_gradient), None, None, None, None


def _product(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return left @ right
    if left.numel() == 0:  # no token chose an expert of this rank, and the kernel refuses empty operands
        groups = (len(ends),) if right.dim() == 2 else ()
        return left.new_zeros(*groups, len(left), right.shape[-1])
    return torch._grouped_mm(left, right, offs=ends)
