"""Products that add a weight's gradient to its float32 sum themselves: `fused_wgrad`, one of `train.fast_paths`."""

from itertools import pairwise

import torch
from torch import Tensor

from attnres_parallel.ops.linear import Gemm


class AccumulatingGemm(Gemm):
    """Spares writing each microbatch's gradient, rounding it to bf16, and a pass that adds it."""

    def accumulate(self, total: Tensor, gradient: Tensor, inputs: Tensor, groups: Tensor | None) -> None:
        if inputs.is_cpu and inputs.dtype != torch.float32:  # torch has no CPU product from bf16 into float32
            super().accumulate(total, gradient, inputs, groups)
        elif groups is None:
            _accumulate_dense(total, gradient, inputs)
        elif inputs.is_cpu:  # a loop, as inside torch's grouped GEMM there
            for expert_total, (start, stop) in zip(total, pairwise([0, *groups.tolist()]), strict=True):
                _accumulate_dense(expert_total, gradient[start:stop], inputs[start:stop])
        else:
            from attnres_train.kernels.experts.products import accumulate_weight_gradient  # it needs Triton

            accumulate_weight_gradient(total, gradient, None, inputs, None, groups)


def _accumulate_dense(total: Tensor, gradient: Tensor, inputs: Tensor) -> None:
    if inputs.dtype == torch.float32:
        total.addmm_(gradient.T, inputs)
    else:
        torch.addmm(total, gradient.T, inputs, out_dtype=torch.float32, out=total)
