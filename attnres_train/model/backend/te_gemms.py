"""The three GEMMs of a linear layer, or of a layer's experts, on Transformer Engine's kernels.

Its layouts are cuBLAS's, which reads matrices by column: each GEMM names its operands in reverse order.
Shapes: T tokens, I inputs, O outputs, E experts.
"""

from enum import IntEnum
from typing import Any

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch import Tensor
from transformer_engine.pytorch.cpp_extensions.gemm import general_gemm, general_grouped_gemm

from attnres_parallel.ops.linear import Gemm
from attnres_train.kernels.limits import FP8_ALIGNMENT
from attnres_train.model.architecture import Fp8
from attnres_train.model.backend.delayed import DelayedScales

Counts = list[int] | None  # each expert's rows; None for a single matrix


class Operand(IntEnum):
    """The three tensors of a linear layer that FP8 scales separately."""

    INPUT, WEIGHT, GRADIENT = range(3)


class TEGemm(Gemm):
    """Transformer Engine's GEMMs in bf16."""

    _sums_exactly = True  # in the forward product too; FP8 tensor cores are faster without

    def groups(self, ends: Tensor) -> list[int]:
        """Its grouped kernel is launched from the host, which must therefore wait for the routing."""
        return ends.diff(prepend=ends.new_zeros(1)).tolist()

    def forward(self, inputs: Tensor, weight: Tensor, groups: Counts) -> Tensor:
        return self._by_weight(inputs, Operand.INPUT, weight, "TN", groups)

    def input_gradient(self, gradient: Tensor, weight: Tensor, groups: Counts) -> Tensor:
        return self._by_weight(gradient, Operand.GRADIENT, weight, "NN", groups)

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, groups: Counts) -> Tensor:
        result = inputs.new_empty(len(groups or [0]), gradient.shape[1], inputs.shape[1])
        if not len(inputs):
            return result.zero_()
        operands, padded = self._operands(inputs, Operand.INPUT, groups, transposed=True)
        gradients, _ = self._operands(gradient, Operand.GRADIENT, groups, transposed=True)
        if groups is None:
            general_gemm(
                operands[0], gradients[0], out_dtype=inputs.dtype, layout="NT", out=result[0],
                use_split_accumulator=True, grad=True,
            )  # fmt: skip
            return result[0]
        general_grouped_gemm(
            operands, gradients, list(result), [None] * len(groups), inputs.dtype, layout="NT", m_splits=padded,
            use_split_accumulator=True, grad=True,
        )  # fmt: skip
        return result

    def _by_weight(self, inputs: Tensor, operand: Operand, weight: Tensor, layout: str, groups: Counts) -> Tensor:
        is_backward = operand is Operand.GRADIENT
        width = weight.shape[-1 if is_backward else -2]
        if not len(inputs):
            return inputs.new_empty(0, width)
        weights = self._weights(weight)
        parts, padded = self._operands(inputs, operand, groups, transposed=False)
        result = inputs.new_empty(sum(padded), width)
        if groups is None:
            general_gemm(
                weights[0], parts[0], out_dtype=inputs.dtype, layout=layout, out=result,
                use_split_accumulator=self._sums_exactly or is_backward, grad=is_backward,
            )  # fmt: skip
            return result
        general_grouped_gemm(
            weights, parts, [result], [None] * len(groups), inputs.dtype, layout=layout, m_splits=padded,
            use_split_accumulator=self._sums_exactly or is_backward, grad=is_backward, single_output=True,
        )  # fmt: skip
        return result if padded == groups else te.Fp8Unpadding(len(groups), FP8_ALIGNMENT)(result, groups)

    def _operands(
        self, inputs: Tensor, operand: Operand, groups: Counts, transposed: bool
    ) -> tuple[list[Any], list[int]]:
        """What the kernel takes for each group, and the rows that each then has."""
        counts = groups or [len(inputs)]
        return list(inputs.detach().contiguous().split(counts)), counts

    def _weights(self, weight: Tensor) -> list[Any]:
        return list(weight.detach().view(-1, *weight.shape[-2:]))


class Fp8Gemm(TEGemm):
    """Both operands in FP8, with the formats and tiles of Transformer Engine's own recipes. Results are bf16."""

    def __init__(self, recipe: Fp8, scales: DelayedScales | None, index: int) -> None:
        self._recipe = recipe
        self._scales = scales
        self._index = index
        self._sums_exactly = recipe == "block"
        self._rounded_weights: list[Any] = []

    def forget_weights(self) -> None:
        self._rounded_weights = []

    def _weights(self, weight: Tensor) -> list[Any]:
        """Rounded once for all microbatches."""
        if not self._rounded_weights:
            flat = weight.detach().flatten(0, -2)
            counts = [weight.shape[-2]] * (len(flat) // weight.shape[-2])
            self._rounded_weights = self._rounded(flat, Operand.WEIGHT, counts, transposed=True)
        return self._rounded_weights

    def _operands(
        self, inputs: Tensor, operand: Operand, groups: Counts, transposed: bool
    ) -> tuple[list[Any], list[int]]:
        inputs, counts = inputs.detach().contiguous(), [len(inputs)]
        if groups is not None:
            inputs, counts = te.Fp8Padding(len(groups), FP8_ALIGNMENT)(inputs, groups)
        return self._rounded(inputs, operand, counts, transposed), counts

    def _rounded(self, inputs: Tensor, operand: Operand, counts: list[int], transposed: bool) -> list[Any]:
        quantizer = self._quantizer(inputs, operand, transposed)
        quantizer.internal = True  # bare storage, without the cost of a tensor subclass
        return list(tex.split_quantize(inputs, counts, [quantizer] * len(counts)))

    def _quantizer(self, inputs: Tensor, operand: Operand, transposed: bool) -> Any:
        if self._recipe == "block":
            tile_axes = 2 if operand is Operand.WEIGHT else 1
            return te.Float8BlockQuantizer(
                te.DType.kFloat8E4M3, rowwise=True, columnwise=transposed, block_scaling_dim=tile_axes
            )
        dtype = te.DType.kFloat8E5M2 if operand is Operand.GRADIENT else te.DType.kFloat8E4M3
        if scales := self._scales:
            scale, seen = scales.scales[self._index, operand], scales.seen[self._index, operand]
            if scales.is_known[self._index][operand]:
                return te.Float8Quantizer(scale, seen, dtype, rowwise=True, columnwise=transposed)
            seen.clamp_(min=torch.linalg.vector_norm(inputs, torch.inf).float())
        return te.Float8CurrentScalingQuantizer(dtype, inputs.device, rowwise=True, columnwise=transposed)
