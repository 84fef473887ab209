"""A segment's learned vectors for the Triton kernels, in one launch forward and one backward.

Shapes: D width, S reads, P programs of phase 2's backward kernel.
"""

from collections.abc import Sequence
from functools import partial as bind
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnres_parallel.runtime.fusion import fusable
from attnres_train.kernels.fused.merge import merge_leaving_sums
from attnres_train.kernels.segment import Segment


class FusedSegment(Segment):
    """Phase 2 leaves the gradients of its query and gain unsummed, and the folding's backward sums them all.

    Autograd runs that last, since every phase 2 takes a mix that was made from `queries`.
    """

    def __init__(
        self, queries: Sequence[Tensor], key_gains: Sequence[Tensor], gains: Sequence[Tensor], scale: float
    ) -> None:
        self._sums = _PartialSums(len(queries))
        self.queries = _Fold.apply(self._sums, float(scale), *queries, *key_gains, *gains)
        self._vectors = [(query, gain.detach()) for query, gain in zip(self.queries.detach(), gains, strict=True)]

    def merge_and_norm(
        self,
        read: int,
        mix: Tensor,
        lse: Tensor,
        update: Tensor | None,
        partial: Tensor | None,
        eps: float,
        norm_eps: float,
    ) -> tuple[Tensor, Tensor | None]:
        query, gain = self._vectors[read]
        return merge_leaving_sums(mix, lse, query, gain, update, partial, eps, norm_eps, bind(self._sums.slot, read))


class _PartialSums:
    """One float32 buffer [S, P, 2, D] for all reads. It exists only during the segment's backward pass."""

    def __init__(self, reads: int) -> None:
        self._reads = reads
        self._buffer: Tensor | None = None
        self._unwritten: set[int] = set()

    def slot(self, read: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if self._buffer is None:
            self._buffer = torch.empty(self._reads, *shape, dtype=torch.float32, device=device)
            self._unwritten = set(range(self._reads))
        self._unwritten.discard(read)
        return self._buffer[read]

    def take(self, queries: Tensor) -> Tensor:
        """A read whose output had no gradient counts as zeros."""
        buffer = self._buffer
        self._buffer = None
        if buffer is None:
            return queries.new_zeros(self._reads, 1, 2, queries.shape[1], dtype=torch.float32)
        for read in self._unwritten:
            buffer[read].zero_()
        return buffer


class _Fold(torch.autograd.Function):
    """Takes S queries, S key gains and S pre-norm gains. The last are here only to get their gradients."""

    @staticmethod
    def forward(ctx: Any, sums: _PartialSums, scale: float, *vectors: Tensor) -> Tensor:
        folded, queries, key_gains = _fold(scale, *vectors[: len(vectors) // 3 * 2])
        ctx.save_for_backward(queries, key_gains)
        ctx.sums = sums
        ctx.scale = scale
        return folded

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dfolded: Tensor) -> tuple[Tensor | None, ...]:
        queries, key_gains = ctx.saved_tensors
        stacks = _fold_backward(dfolded, ctx.sums.take(queries), queries, key_gains, ctx.scale)
        return None, None, *(row for stack in stacks for row in stack.unbind())


@fusable()
def _fold(scale: float, *vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    reads = len(vectors) // 2
    queries = torch.stack(vectors[:reads])
    key_gains = torch.stack(vectors[reads:])
    return queries * key_gains * scale, queries, key_gains


@fusable()
def _fold_backward(
    dfolded: Tensor, sums: Tensor, queries: Tensor, key_gains: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dgains, dfolded_by_merges = sums.sum(1).unbind(1)
    dproduct = (dfolded + dfolded_by_merges) * scale
    dtype = queries.dtype
    return (dproduct * key_gains).to(dtype), (dproduct * queries).to(dtype), dgains.to(dtype)
