"""`model.fp8=current` with `model.backend=torch`: FP8 through torch's scaled GEMMs.

A scale comes from the tensor that it is for, so there is no state to save, and a recomputed pass rounds as the first.
"""

from torch import Tensor

from attnres_parallel.ops.linear import Gemm
from attnres_parallel.params.sharding import ParameterStore
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.kernels.fp8 import Rounded, multiply, pad_groups, round_padded_columns, round_routed_rows, round_rows
from attnres_train.model.backend.fused_wgrad import AccumulatingGemm
from attnres_train.model.backend.plain import Backend


class ScaledBackend(Backend):
    """Gives each eligible weight an FP8 GEMM with current scaling."""

    def __init__(self, fast_paths: FastPaths, overlaps: bool) -> None:
        super().__init__(fast_paths, overlaps)
        self._kind = ScaledAccumulatingGemm if "fused_wgrad" in fast_paths else ScaledGemm

    def adopt(self, store: ParameterStore) -> None:
        self._gemms.update({declared.parameter: self._kind() for declared in store.declared if declared.allows_fp8})

    def begin_passes(self) -> None:
        self._forget_weights()

    def update(self) -> None:
        self._forget_weights()  # or their memory would be lost to the pool of a CUDA graph's capture

    def _forget_weights(self) -> None:
        for gemm in self._gemms.values():
            if isinstance(gemm, ScaledGemm):
                gemm.forget_weights()


class ScaledGemm(Gemm):
    """The products of one weight, with both operands in FP8."""

    def __init__(self) -> None:
        self._rounded_weights: dict[bool, Rounded] = {}  # rounded once for all microbatches, in each direction

    def forget_weights(self) -> None:
        self._rounded_weights.clear()

    def forward(self, inputs: Tensor, weight: Tensor, groups: Tensor | None) -> Tensor:
        return self._by_weight(inputs, weight, groups, is_backward=False)

    def input_gradient(self, gradient: Tensor, weight: Tensor, groups: Tensor | None) -> Tensor:
        return self._by_weight(gradient, weight, groups, is_backward=True)

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, groups: Tensor | None) -> Tensor:
        if groups is None:
            return multiply(round_rows(gradient.T), round_rows(inputs.T), None, inputs.dtype)
        if not len(inputs):  # no token chose an expert of this rank
            return inputs.new_zeros(len(groups), gradient.shape[1], inputs.shape[1])
        sources, ends = pad_groups(inputs, groups)
        return multiply(
            round_padded_columns(gradient, sources), round_padded_columns(inputs, sources), ends, inputs.dtype
        )

    def _by_weight(self, inputs: Tensor, weight: Tensor, groups: Tensor | None, is_backward: bool) -> Tensor:
        matrices = weight.mT if is_backward else weight
        if not len(inputs):
            return inputs.new_zeros(0, matrices.shape[-2])
        if is_backward not in self._rounded_weights:
            self._rounded_weights[is_backward] = round_rows(matrices)
        rounded = round_rows(inputs) if groups is None else round_routed_rows(inputs)
        # Sums in float32 double the accumulators, which leaves the grouped kernel short of registers.
        fast_sums = not is_backward or groups is not None
        return multiply(rounded, self._rounded_weights[is_backward], groups, inputs.dtype, fast_sums)


class ScaledAccumulatingGemm(ScaledGemm):
    """With `fused_wgrad` the weight's gradient is not in FP8, since the scaled GEMMs cannot add to a sum."""

    _unrounded = AccumulatingGemm()

    def weight_gradient(self, gradient: Tensor, inputs: Tensor, groups: Tensor | None) -> Tensor:
        return self._unrounded.weight_gradient(gradient, inputs, groups)

    def accumulate(self, total: Tensor, gradient: Tensor, inputs: Tensor, groups: Tensor | None) -> None:
        self._unrounded.accumulate(total, gradient, inputs, groups)
