"""Phase 2: add the update to the partial sum, merge that into phase 1's mix, and apply the pre-norm.

Shapes: T tokens, D width, P programs of the backward kernel.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnres_train.kernels.fused import merge_kernels
from attnres_train.kernels.fused.inputs import check_rows, check_tensor, dense
from attnres_train.kernels.fused.operators import one_node, operator

PROGRAMS_PER_MULTIPROCESSOR = 4
PREFETCH_BYTES = 64 * 1024  # of shared memory for one program, so that several fit on a multiprocessor

Allocate = Callable[[tuple[int, ...], torch.device], Tensor]  # gives a float32 tensor of that shape


@one_node
def merge_and_norm(
    mix: Tensor,
    lse: Tensor,
    query: Tensor,
    gain: Tensor | None,
    update: Tensor | None,
    partial: Tensor | None,
    eps: float,
    norm_eps: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """See `kernels.plain.merge_and_norm`. `lse` is float32, and all other tensors have one dtype."""
    return merge_leaving_sums(mix, lse, query, gain, update, partial, eps, eps if norm_eps is None else norm_eps, None)


def merge_leaving_sums(
    mix: Tensor,
    lse: Tensor,
    query: Tensor,
    gain: Tensor | None,
    update: Tensor | None,
    partial: Tensor | None,
    eps: float,
    norm_eps: float,
    allocate_sums: Allocate | None,
) -> tuple[Tensor, Tensor | None]:
    """With `allocate_sums`, the gain and the query get no gradients. Their terms [P, 2, D] are left there."""
    check_rows("mix", mix)
    if partial is not None and update is None:
        raise ValueError("partial was given without an update")
    check_tensor("lse", lse, mix.shape[:1], torch.float32, mix.device)
    for name, vector in [("query", query), ("gain", gain)]:
        if vector is not None:
            check_tensor(name, vector, mix.shape[1:], mix.dtype, mix.device)
    for name, rows in [("update", update), ("partial", partial)]:
        if rows is not None:
            check_tensor(name, rows, mix.shape, mix.dtype, mix.device)
    normed, total = _MergeAndNorm.apply(
        mix, lse, query, gain, update, partial, float(eps), float(norm_eps), allocate_sums
    )
    return normed, total


class _MergeAndNorm(torch.autograd.Function):
    """Saves its two outputs and no other [T, D] tensor. The sublayer keeps the first alive in any case."""

    @staticmethod
    def forward(
        ctx: Any,
        mix: Tensor,
        lse: Tensor,
        query: Tensor,
        gain: Tensor | None,
        update: Tensor | None,
        partial: Tensor | None,
        eps: float,
        norm_eps: float,
        allocate_sums: Allocate | None,
    ) -> tuple[Tensor, Tensor | None]:
        normed, statistics, *added = _forward(mix, lse, query, gain, update, partial, eps, norm_eps)
        total = added[0] if added else None
        if update is not None and partial is None:
            total = update.view_as(update)  # returned, so that its later gradient is added in the kernel
        ctx.save_for_backward(normed, total, query, gain, statistics)
        ctx.set_materialize_grads(False)
        ctx.has_partial = partial is not None
        ctx.allocate_sums = allocate_sums
        if total is not None and not any(ctx.needs_input_grad[4:6]):
            ctx.mark_non_differentiable(total)
        return normed, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dnormed: Tensor | None, dlater: Tensor | None) -> tuple[Tensor | None, ...]:
        if dnormed is None:
            return None, None, None, None, dlater, dlater if ctx.has_partial else None, None, None, None
        normed, total, query, gain, statistics = ctx.saved_tensors
        given = dnormed, dlater, normed, total, query, gain, statistics
        dgain = dquery = None
        if ctx.allocate_sums:
            dmix, *merged = _backward_into(ctx.allocate_sums(_sums_shape(normed), normed.device), *given)
        else:
            sums, dmix, *merged = _backward(*given)
            dgain, dquery = sums.sum(0).to(query.dtype)
        dtotal, dlse = merged or (None, None)
        dpartial = dtotal if ctx.has_partial else None
        return (
            dmix,
            dlse,
            None if total is None else dquery,
            None if gain is None else dgain,
            dtotal,
            dpartial,
            None,
            None,
            None,
        )


def _forward_outputs(
    mix: Tensor,
    lse: Tensor,
    query: Tensor,
    gain: Tensor | None,
    update: Tensor | None,
    partial: Tensor | None,
    *_: float,
) -> list[Tensor]:
    """The sublayer's input, the statistics, and the new partial sum if it has two terms."""
    outputs = [mix.new_empty(mix.shape), lse.new_empty(len(mix), merge_kernels.STATISTICS.value)]
    return outputs if partial is None else [*outputs, mix.new_empty(mix.shape)]


@operator("merge_forward", _forward_outputs)
def _forward(
    mix: Tensor,
    lse: Tensor,
    query: Tensor,
    gain: Tensor | None,
    update: Tensor | None,
    partial: Tensor | None,
    eps: float,
    norm_eps: float,
) -> list[Tensor]:
    normed, statistics, *added = outputs = _forward_outputs(mix, lse, query, gain, update, partial)
    T, D = mix.shape
    tile = triton.next_power_of_2(D)
    merge_kernels.merge_forward[(T,)](
        dense(mix), lse.contiguous(), dense(query), dense(gain), dense(update), dense(partial),
        added[0] if added else None, normed, statistics, eps, norm_eps, D, tile,
        num_warps=max(1, min(16, tile // 512)),
    )  # fmt: skip
    return outputs


def _sums_shape(normed: Tensor) -> tuple[int, int, int]:
    T, D = normed.shape
    return min(T, _program_limit(normed.device)), 2, D


def _gradients(
    sums: Tensor, dnormed: Tensor, dlater: Tensor | None, normed: Tensor, total: Tensor | None, *_: Tensor | None
) -> list[Tensor]:
    """Those of the mix, and with a partial sum of that and the log-sum-exp."""
    T, D = normed.shape
    merged = [] if total is None else [normed.new_empty(T, D), normed.new_empty(T, dtype=torch.float32)]
    return [normed.new_empty(T, D), *merged]


def _launch_backward(
    sums: Tensor,
    dnormed: Tensor,
    dlater: Tensor | None,
    normed: Tensor,
    total: Tensor | None,
    query: Tensor,
    gain: Tensor | None,
    statistics: Tensor,
) -> list[Tensor]:
    dmix, *merged = outputs = _gradients(sums, dnormed, dlater, normed, total)
    T, D = normed.shape
    merge_kernels.merge_backward[(len(sums),)](
        dense(dnormed), dense(dlater), dense(normed), dense(total), dense(query), dense(gain), statistics,
        dmix, *(merged or (None, None)), sums, T, D, **_backward_tile(D, normed.dtype),
    )  # fmt: skip
    return outputs


_backward_into = operator("merge_backward_into", _gradients, mutates=("sums",))(_launch_backward)


def _backward_outputs(dnormed: Tensor, *rest: Any) -> list[Tensor]:
    sums = dnormed.new_empty(_sums_shape(dnormed), dtype=torch.float32)
    return [sums, *_gradients(sums, dnormed, *rest)]


@operator("merge_backward", _backward_outputs)
def _backward(
    dnormed: Tensor,
    dlater: Tensor | None,
    normed: Tensor,
    total: Tensor | None,
    query: Tensor,
    gain: Tensor | None,
    statistics: Tensor,
) -> list[Tensor]:
    """The form that torch.compile can take, since it writes to none of its arguments."""
    sums = statistics.new_empty(_sums_shape(normed))
    return [sums, *_launch_backward(sums, dnormed, dlater, normed, total, query, gain, statistics)]


@cache
def _program_limit(device: torch.device) -> int:
    """Backward's programs loop over tokens, to sum the gain's and the query's gradients in registers."""
    if device.type != "cuda":
        return PROGRAMS_PER_MULTIPROCESSOR
    return PROGRAMS_PER_MULTIPROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count


@cache
def _backward_tile(width: int, dtype: torch.dtype) -> dict[str, int]:
    tile = triton.next_power_of_2(width)
    prefetched_bytes = 2 * 4 * tile * dtype.itemsize  # three stages hold two tokens of four tensors
    stages = 3 if prefetched_bytes <= PREFETCH_BYTES else 1
    warps = 4 if tile <= 1024 else 8 if tile <= 4096 else 16  # nine float32 rows live in registers
    return {"TILE": tile, "STAGES": stages, "num_warps": warps}
