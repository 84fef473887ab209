"""Linear layers, dense and grouped, whose weight gradients go through a `WeightGradientQueue`.

Shapes: T tokens, I inputs, O outputs, E experts.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.exchanges import Exchanges
from attnres_parallel.layout import splits_product
from attnres_parallel.wgrad import WeightGradientQueue

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)  # makes autograd record a node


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
        self.exchanges = Exchanges(self.queue)
        self._products = products
        self._default = default or Product()

    def __call__(self, rows: Tensor, weight: Tensor, gather_over: ProcessGroup | None = None) -> Tensor:
        """[T, I] x [O, I] -> [T, O]. With `gather_over`, the rows of all those ranks are joined first."""
        if gather_over is None or gather_over.size() == 1:
            return self._apply(_Linear, rows, weight, None)
        return self._apply(_GatheringLinear, rows, weight, gather_over)

    def scattered(self, rows: Tensor, weight: Tensor, group: ProcessGroup | None) -> Tensor:
        """The sum of the ranks' products, of which each keeps its own part of the sequence."""
        if group is None or group.size() == 1:
            return self._apply(_Linear, rows, weight, None)
        return self._apply(_ScatteringLinear, rows, weight, group)

    def grouped(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """[T, I] x [E, O, I] -> [T, O]. The rows are sorted by expert, and expert e's stop at `ends[e]`."""
        return self._apply(_Linear, rows, weights, self.product(weights).groups(ends))

    def in_float32(self, rows: Tensor, weight: Tensor) -> Tensor:
        """[T, I] x [O, I] -> [T, O] in float32, without saving a float32 copy of the rows."""
        result: Tensor = _WideLinear.apply(rows, weight, _Call(self, self._default, weight, None, _Saved(rows)))
        return result

    def product(self, weight: Tensor) -> Product:
        return self._products.get(weight, self._default)

    def _apply(self, function: Any, rows: Tensor, weight: Tensor, over: Any) -> Tensor:
        result: Tensor = function.apply(rows, weight, _Call(self, self.product(weight), weight, over, _Saved(rows)))
        return result


class _Saved:
    """A product's input, saved ahead of the product.

    Recomputation stops at the last tensor that is saved. So it never repeats a last product, or the exchange after it.
    """

    def __init__(self, rows: Tensor) -> None:
        self._holder: Any = _Save.apply(_ANCHOR, rows.detach()) if torch.is_grad_enabled() else None

    def take(self) -> Tensor:
        holder, self._holder = self._holder, None
        rows: Tensor = holder.grad_fn.saved_tensors[0]
        return rows.detach()


class _Save(torch.autograd.Function):
    """No gradient ever reaches it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return anchor.view_as(anchor)


class _Call(NamedTuple):
    linear: Linear
    product: Product
    weight: Tensor  # referred to, not saved: recomputation would hand back a copy that is no longer the parameter
    over: Any  # the experts' groups of rows, or the tensor-parallel ranks
    rows: _Saved

    def forward(self, rows: Tensor) -> Tensor:
        return self.product.forward(rows, self.weight, None)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return self.product.input_gradient(gradient, self.weight, None)

    def submit(self, gradient: Tensor, rows: Callable[[], Tensor], groups: Any = None) -> Tensor | None:
        """The weight's gradient, as a backward function returns it."""
        product, queue = self.product, self.linear.queue
        if queue.buffers is None:  # spares a float32 copy
            return product.weight_gradient(gradient, rows(), groups)
        return queue.submit(self.weight, lambda total: product.accumulate(total, gradient, rows(), groups))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        return call.product.forward(rows, weight, call.over)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        rows = call.rows.take()
        gradient = gradient.to(rows.dtype) if call.over is None else gradient.contiguous()
        rows_gradient = call.product.input_gradient(gradient, call.weight, call.over)
        return rows_gradient, call.submit(gradient, lambda: rows, call.over), None


class _WideLinear(_Linear):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        if rows.is_cpu or rows.dtype == torch.float32:
            return rows.float() @ weight.float().T
        return torch.mm(rows, weight.T, out_dtype=torch.float32)  # the same sums, on tensor cores


class _GatheringLinear(torch.autograd.Function):
    """Only this rank's rows are saved, at the cost of a second gather."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call, ctx.splits = call, splits_product(weight.shape[1], weight.shape[0])
        return call.linear.exchanges.gather_then(call.forward, rows, call.over, ctx.splits)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        rows, exchanges = call.rows.take(), call.linear.exchanges
        gathering = exchanges.start_gather(rows, call.over)
        finish = exchanges.start_scatter(call.input_gradient, gradient, call.over, ctx.splits, rows.shape[1])
        weight_gradient = call.submit(gradient, gathering.wait)
        return finish(), weight_gradient, None


class _ScatteringLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call, ctx.splits = call, splits_product(*weight.shape)
        return call.linear.exchanges.start_scatter(call.forward, rows, call.over, ctx.splits, len(weight))()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        rows = call.rows.take()
        rows_gradient, gathered = call.linear.exchanges.gather_then(
            call.input_gradient, gradient, call.over, ctx.splits
        )
        return rows_gradient, call.submit(gathered, lambda: rows), None


def _product(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return left @ right
    if left.numel() == 0:  # no token chose an expert of this rank, and the kernel refuses empty operands
        groups = (len(ends),) if right.dim() == 2 else ()
        return left.new_zeros(*groups, len(left), right.shape[-1])
    return torch._grouped_mm(left, right, offs=ends)
