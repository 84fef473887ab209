"""The routed experts without copies of their tokens: `fused_experts`, one of `train.fast_paths`.

Three of the six products gather their rows themselves, and two of those also do SwiGLU and the routing weight. The
weight gradients go straight into float32. What needs none of this stays on torch's grouped GEMM.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnres_parallel.ops.linear import Gemm
from attnres_parallel.ops.permutation import Permutation
from attnres_parallel.ops.wgrad import WgradQueue
from attnres_parallel.runtime.fusion import fusable
from attnres_train.kernels.experts.products import accumulate_weight_gradient, down_backward, gate_up_forward

_TORCH = Gemm()


class FusedExperts(torch.autograd.Function):
    """`MoE.local_experts`. With `recomputes` it keeps only its inputs, and repeats the first GEMM in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weights: Tensor,
        addend: Tensor | None,
        gate_up_matrices: Tensor,
        down_matrices: Tensor,
        by_expert: Permutation,
        ends: Tensor,
        queue: WgradQueue,
        recomputes: bool,
    ) -> Tensor:
        pairs = weights, by_expert.order, by_expert.tokens, ends
        activation, gate_up = gate_up_forward(hidden_states, gate_up_matrices, *pairs, not recomputes)
        ctx.save_for_backward(hidden_states, weights, *(() if recomputes else (activation, gate_up)))
        ctx.given = gate_up_matrices, down_matrices, by_expert, ends, queue  # the parameters themselves, not copies
        return by_expert.unpermute(_TORCH.forward(activation, down_matrices, ends), addend)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, doutput: Tensor) -> tuple[Tensor | None, ...]:
        gate_up_matrices, down_matrices, by_expert, ends, queue = ctx.given
        hidden_states, weights, *kept = (tensor.detach() for tensor in ctx.saved_tensors)
        tokens = by_expert.tokens
        pairs = weights, by_expert.order, tokens, ends
        activation, gate_up = kept or gate_up_forward(hidden_states, gate_up_matrices, *pairs, True)

        dgate_up, dweight_parts = down_backward(doutput, down_matrices, *pairs, gate_up)
        input_gradient = by_expert.unpermute(_TORCH.input_gradient(dgate_up, gate_up_matrices, ends))
        ddown = queue.submit(
            down_matrices, lambda total: accumulate_weight_gradient(total, doutput, tokens, activation, None, ends)
        )
        dgate_up_matrices = queue.submit(
            gate_up_matrices,
            lambda total: accumulate_weight_gradient(total, dgate_up, None, hidden_states, tokens, ends),
        )
        daddend = doutput if ctx.needs_input_grad[2] else None
        return input_gradient, _sum_parts(dweight_parts, weights.dtype), daddend, dgate_up_matrices, ddown, *[None] * 4


@fusable(varying_rows=True)
def _sum_parts(parts: Tensor, dtype: torch.dtype) -> Tensor:
    return parts.sum(-1).to(dtype)
