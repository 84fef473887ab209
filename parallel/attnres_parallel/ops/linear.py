"""Linear layers, dense and grouped, whose weight gradients go through a `WgradQueue`.

Shapes: T tokens, I inputs, O outputs, E experts.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.ops.async_collectives import AsyncCollectives
from attnres_parallel.ops.wgrad import WgradQueue
from attnres_parallel.runtime.layout import splits_product

_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)  # makes autograd record a node


class Gemm:
    """The three GEMMs with one weight [O, I], or with `groups` a stack of experts [E, O, I]."""

    def groups(self, ends: Tensor) -> Any:
        """The experts' rows, in the form that the other methods take."""
        return ends

    def forward(self, inputs: Tensor, weight: Tensor, groups: Any) -> Tensor:
        return _product(inputs, weight.mT, groups)

    def input_gradient(self, gradient: Tensor, weight: Tensor, groups: Any) -> Tensor:
        return _product(gradient, weight, groups)

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, groups: Any) -> Tensor:
        return _product(gradient.T, inputs, groups)

    def accumulate(self, total: Tensor, gradient: Tensor, inputs: Tensor, groups: Any) -> None:
        """Adds the weight's gradient to `total`, which is float32."""
        total.add_(self.weight_gradient(gradient, inputs, groups))


class Linear:
    """Applies any of a rank's weights, on the kernels of `default` unless `gemms` has others for it."""

    def __init__(
        self, gemms: Mapping[Tensor, Gemm] = MappingProxyType({}), default: Gemm | None = None, overlaps: bool = False
    ) -> None:
        self.queue = WgradQueue()
        self.collectives = AsyncCollectives(self.queue, overlaps)
        self._gemms = gemms
        self._default = default or Gemm()

    def __call__(self, inputs: Tensor, weight: Tensor, gather_over: ProcessGroup | None = None) -> Tensor:
        """[T, I] x [O, I] -> [T, O]. With `gather_over`, the rows of all those ranks are joined first."""
        if gather_over is None or gather_over.size() == 1:
            return self._apply(_Linear, inputs, weight, None)
        return self._apply(_GatheringLinear, inputs, weight, gather_over)

    def scattered(self, inputs: Tensor, weight: Tensor, group: ProcessGroup | None) -> Tensor:
        """The sum of the ranks' products, of which each keeps its own part of the sequence."""
        if group is None or group.size() == 1:
            return self._apply(_Linear, inputs, weight, None)
        return self._apply(_ScatteringLinear, inputs, weight, group)

    def grouped(self, inputs: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """[T, I] x [E, O, I] -> [T, O]. The rows are sorted by expert, and expert e's stop at `ends[e]`."""
        return self._apply(_Linear, inputs, weights, self.gemm(weights).groups(ends))

    def in_float32(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """[T, I] x [O, I] -> [T, O] in float32, without saving a float32 copy of the rows."""
        return _WideLinear.apply(inputs, weight, _Call(self, self._default, weight, None, _Saved(inputs)))

    def gemm(self, weight: Tensor) -> Gemm:
        return self._gemms.get(weight, self._default)

    def _apply(self, function: Any, inputs: Tensor, weight: Tensor, over: Any) -> Tensor:
        return function.apply(inputs, weight, _Call(self, self.gemm(weight), weight, over, _Saved(inputs)))


class _Saved:
    """A GEMM's input, saved ahead of the product.

    Recomputation stops at the last tensor that is saved. So it never repeats a last GEMM, or the collective after it.
    """

    def __init__(self, inputs: Tensor) -> None:
        self._holder: Any = _Save.apply(_ANCHOR, inputs.detach()) if torch.is_grad_enabled() else None

    def take(self) -> Tensor:
        holder = self._holder
        self._holder = None
        inputs: Tensor = holder.grad_fn.saved_tensors[0]
        return inputs.detach()


class _Save(torch.autograd.Function):
    """No gradient ever reaches it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, inputs: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        return anchor.view_as(anchor)


class _Call(NamedTuple):
    """What one use of a linear layer leaves for its backward pass."""

    linear: Linear
    gemm: Gemm
    weight: Tensor  # referred to, not saved: recomputation would hand back a copy that is no longer the parameter
    over: Any  # the experts' groups of rows, or the tensor-parallel ranks
    inputs: _Saved

    def forward(self, inputs: Tensor) -> Tensor:
        return self.gemm.forward(inputs, self.weight, None)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        return self.gemm.input_gradient(gradient, self.weight, None)

    def submit(self, gradient: Tensor, inputs: Callable[[], Tensor], groups: Any = None) -> Tensor | None:
        """The weight's gradient, as a backward function returns it."""
        gemm = self.gemm
        queue = self.linear.queue
        if not queue.has_buffers:  # spares a float32 copy
            return gemm.weight_gradient(gradient, inputs(), groups)
        return queue.submit(self.weight, lambda total: gemm.accumulate(total, gradient, inputs(), groups))


class _Linear(torch.autograd.Function):
    """A GEMM without communication."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        return call.gemm.forward(inputs, weight, call.over)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        inputs = call.inputs.take()
        gradient = gradient.to(inputs.dtype) if call.over is None else gradient.contiguous()
        input_gradient = call.gemm.input_gradient(gradient, call.weight, call.over)
        return input_gradient, call.submit(gradient, lambda: inputs, call.over), None


class _WideLinear(_Linear):
    """The same, with a float32 result."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        if inputs.is_cpu or inputs.dtype == torch.float32:
            return inputs.float() @ weight.float().T
        return torch.mm(inputs, weight.T, out_dtype=torch.float32)  # the same sums, on tensor cores


class _GatheringLinear(torch.autograd.Function):
    """A column-parallel linear layer. Only this rank's tokens are saved, at the cost of a second all-gather."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        ctx.splits = splits_product(weight.shape[1], weight.shape[0])
        return call.linear.collectives.gather_then(call.forward, inputs, call.over, ctx.splits)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        inputs = call.inputs.take()
        collectives = call.linear.collectives
        gathering = collectives.start_gather(inputs, call.over)
        finish = collectives.start_scatter(call.input_gradient, gradient, call.over, ctx.splits, inputs.shape[1])
        weight_gradient = call.submit(gradient, gathering.wait)
        return finish(), weight_gradient, None


class _ScatteringLinear(torch.autograd.Function):
    """A row-parallel linear layer: the GEMM, then a reduce-scatter along the sequence."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        ctx.splits = splits_product(*weight.shape)
        return call.linear.collectives.start_scatter(call.forward, inputs, call.over, ctx.splits, len(weight))()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        inputs = call.inputs.take()
        input_gradient, gathered = call.linear.collectives.gather_then(
            call.input_gradient, gradient, call.over, ctx.splits
        )
        return input_gradient, call.submit(gathered, lambda: inputs), None


def _product(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return left @ right
    if left.numel() == 0:  # no token chose an expert of this rank, and the kernel refuses empty operands
        groups = (len(ends),) if right.dim() == 2 else ()
        return left.new_zeros(*groups, len(left), right.shape[-1])
    return torch._grouped_mm(left, right, offs=ends)
