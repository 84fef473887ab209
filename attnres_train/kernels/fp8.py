"""Rounding to FP8, and torch's products of the rounded matrices.

Both operands of a GEMM are rounded along the axis that is summed, which must be their last in memory. E4M3 with a
scale for each row is the one recipe that torch's grouped kernel takes on an H100.
Shapes: T tokens, P tokens with padding, C columns, E experts.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnres_parallel.ops.linear import Gemm
from attnres_parallel.runtime.fusion import fusable
from attnres_train.kernels.limits import FP8_ALIGNMENT

_EXPONENT_BITS = 0x7F800000  # of a float32
_LEAST_MAGNITUDE = 2.0**-100  # for a row of zeros


class Rounded(NamedTuple):
    """A matrix in FP8, with a scale for each row."""

    values: Tensor  # [..., rows, columns], E4M3 and contiguous
    scales: Tensor  # [..., rows], float32; what the values are to be multiplied by


@fusable()
def round_rows(matrices: Tensor) -> Rounded:
    return _rounded(matrices, _scales(matrices))


@fusable(varying_rows=True)
def round_routed_rows(rows: Tensor) -> Rounded:
    return _rounded(rows, _scales(rows))


@fusable(varying_rows=True)
def round_padded_columns(rows: Tensor, sources: Tensor) -> Rounded:
    """[T, C] -> [C, P], by the `sources` of `pad_groups`. All experts share a column's scale."""
    padded = rows.index_select(0, sources.clamp(min=0)).where(sources.unsqueeze(1) >= 0, 0)
    return _rounded(padded.T, _scales(rows.T))


@fusable(varying_rows=True)
def pad_groups(rows: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The row that goes to each of P places, or -1 for zeros; and where the groups then end.

    A sum over a group must start at a multiple of 16 bytes. An empty group gets zeros too, so that the kernel never
    sums over nothing. P is the most that this can take, since the host does not know the groups.
    """
    counts = ends.diff(prepend=ends.new_zeros(1))
    padded_counts = (counts.clamp(min=1) + FP8_ALIGNMENT - 1) // FP8_ALIGNMENT * FP8_ALIGNMENT
    padded_ends = padded_counts.cumsum(0, dtype=torch.int32)
    size = (rows.shape[0] // FP8_ALIGNMENT + ends.shape[0]) * FP8_ALIGNMENT
    places = torch.arange(size, dtype=torch.int32, device=ends.device)
    groups = torch.searchsorted(padded_ends, places, right=True).clamp(max=ends.shape[0] - 1)
    shifts = (padded_ends - padded_counts) - (ends - counts)
    sources = places - shifts.index_select(0, groups)
    return sources.where(sources < ends.index_select(0, groups), -1), padded_ends


def multiply(left: Rounded, right: Rounded, ends: Tensor | None, dtype: torch.dtype, fast_sums: bool = False) -> Tensor:
    """`left @ right.mT`. `ends` divides the rows of `left` among a stack of matrices, or else the summed axis.

    With `fast_sums`, tensor cores keep the whole sum in their own accumulators, which have fewer bits than float32.
    """
    if left.values.is_cpu:
        return Gemm().forward(_widened(left), _widened(right), ends).to(dtype)
    if ends is None:
        scales = left.scales.unsqueeze(1), right.scales.unsqueeze(0)
        return torch._scaled_mm(left.values, right.values.T, *scales, out_dtype=dtype, use_fast_accum=fast_sums)
    copies = len(ends) if right.values.dim() == 2 else 0  # each part of a sum takes scales of its own
    left_scales, right_scales = (
        operand.scales.repeat(copies) if copies else operand.scales for operand in (left, right)
    )
    return torch._scaled_grouped_mm(
        left.values, right.values.mT, left_scales, right_scales, ends, out_dtype=dtype, use_fast_accum=fast_sums
    )


def _scales(matrices: Tensor) -> Tensor:
    """Powers of two that bring each row's largest magnitude to between 128 and 256. E4M3 reaches 448.

    Dividing by them is exact. So a value rounds alike whatever else is in its row or on its rank, unless it is
    below 2^-13 of the largest. An infinity or a NaN makes the scale infinite, and the product's results NaN.
    """
    largest = matrices.abs().amax(-1).float().clamp(min=_LEAST_MAGNITUDE)
    return (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / 128


def _rounded(matrices: Tensor, scales: Tensor) -> Rounded:
    values = (matrices / scales.unsqueeze(-1)).to(torch.float8_e4m3fn, memory_format=torch.contiguous_format)
    return Rounded(values, scales.contiguous())


def _widened(rounded: Rounded) -> Tensor:
    return rounded.values.float() * rounded.scales.unsqueeze(-1)
