"""Linear layers, dense and grouped, whose weight gradients go through a `WeightGradientQueue`.

Shapes: T tokens, I inputs, O outputs, E experts.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.collectives import gather_rows, scatter_row_sums
from attnres_parallel.wgrad import WeightGradientQueue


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

    def accumulate(self, total: Tensor, gradient: Tensor, rows: Tensor, groups: Any) -> None:
        """Adds the weight's gradient to `total`, which is float32."""
        total.add_(self.weight_gradient(gradient, rows, groups))


class Linear:
    """Applies any of a rank's weights, on the kernels of `default` unless `products` has others for it."""

    def __init__(
        self, products: Mapping[Tensor, Product] = MappingProxyType({}), default: Product | None = None
    ) -> None:
        self.queue = WeightGradientQueue()
        self._products = products
        self._default = default or Product()

    def __call__(self, rows: Tensor, weight: Tensor, gather_over: ProcessGroup | None = None) -> Tensor:
        """[T, I] x [O, I] -> [T, O]. With `gather_over`, the rows of all those ranks are joined first."""
        result: Tensor = _Linear.apply(rows, weight, self.product(weight), None, self.queue, gather_over)
        return result

    def grouped(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """[T, I] x [E, O, I] -> [T, O]. The rows are sorted by expert, and expert e's stop at `ends[e]`."""
        product = self.product(weights)
        result: Tensor = _Linear.apply(rows, weights, product, product.groups(ends), self.queue, None)
        return result

    def in_float32(self, rows: Tensor, weight: Tensor) -> Tensor:
        """[T, I] x [O, I] -> [T, O] in float32, without saving a float32 copy of the rows."""
        result: Tensor = _WideLinear.apply(rows, weight, self._default, None, self.queue, None)
        return result

    def product(self, weight: Tensor) -> Product:
        return self._products.get(weight, self._default)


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
        gradient = gradient.to(rows.dtype) if groups is None else gradient.contiguous()
        rows_gradient = scatter_row_sums(product.input_gradient(gradient, weight, groups), ranks)
        if queue.buffers is None:  # spares a float32 copy
            weight_gradient = product.weight_gradient(gradient, gather_rows(rows, ranks), groups)
        else:
            weight_gradient = queue.submit(
                weight, lambda total: product.accumulate(total, gradient, gather_rows(rows, ranks), groups)
            )
        return rows_gradient, weight_gradient, None, None, None, None


class _WideLinear(_Linear):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, *others: Any) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.given = weight, *others
        if rows.is_cpu or rows.dtype == torch.float32:
            return rows.float() @ weight.float().T
        return torch.mm(rows, weight.T, out_dtype=torch.float32)  # the same sums, on tensor cores


def _product(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return left @ right
    if left.numel() == 0:  # no token chose an expert of this rank, and the kernel refuses empty operands
        groups = (len(ends),) if right.dim() == 2 else ()
        return left.new_zeros(*groups, len(left), right.shape[-1])
    return torch._grouped_mm(left, right, offs=ends)
