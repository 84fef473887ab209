"""Launches phase 1's padded kernels, each on one group of sources.

Shapes: T tokens, D width, N sources in a group, S reads.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnres_train.kernels.fused import padded_kernels
from attnres_train.kernels.fused.group import GROUP, Group, Reads, bits, pointers

READS = GROUP  # of one launch

# Fixed, not tuned by timing: the tile sets the order of summation, and runs and ranks must agree on it.
TILES = {
    torch.bfloat16: {"TILE": 256, "num_warps": 4, "num_stages": 3},
    torch.float32: {"TILE": 64, "num_warps": 4, "num_stages": 3},  # unrolled, without tensor cores
}


def forward(group: Group, queries: Tensor, earlier: Reads | None, reads: Reads, eps: float) -> None:
    T, S, N = group.logit.shape
    earlier_mixes, earlier_lse = (pointers(earlier.mixes), earlier.lse) if earlier else (None, None)
    padded_kernels.read_forward[(T,)](
        pointers(group.sources), queries, earlier_mixes, earlier_lse, pointers(reads.mixes), reads.lse,
        group.logit, group.rstd, T, N, S, eps, queries.shape[1], **TILES[queries.dtype],
    )  # fmt: skip


def backward_share(group: Group, dmixes: Sequence[Tensor | None], lse: Tensor, share: Tensor) -> None:
    T, S, N = group.logit.shape
    first = group.sources[0]
    padded_kernels.read_backward_share[(T,)](
        pointers(group.sources), pointers(dmixes, first), bits(dmixes), lse, group.logit, share,
        T, N, S, first.shape[1], **TILES[first.dtype],
    )  # fmt: skip


def backward(
    group: Group,
    queries: Tensor,
    lse: Tensor,
    dmixes: Sequence[Tensor | None],
    dlse: Tensor,
    dlaters: Sequence[Tensor | None],
    dsources: Sequence[Tensor],
    ddots: Tensor,
) -> None:
    """Writes `dsources`, and `ddots` [N, T, 16], the gradient of each query . source."""
    T, S, N = group.logit.shape
    first = group.sources[0]
    padded_kernels.read_backward[(T,)](
        pointers(group.sources), queries, pointers(dmixes, first), bits(dmixes),
        pointers(dlaters, first) if bits(dlaters) else None, bits(dlaters),
        dlse, lse, group.logit, group.rstd, pointers(dsources), ddots,
        T, N, S, queries.shape[1], **TILES[queries.dtype],
    )  # fmt: skip


def query_gradient(groups: Sequence[Group], ddots: Tensor) -> Tensor:
    """[S, D], from the `ddots` of all groups. It sums over tokens: a GEMM does that without atomics."""
    sources = [source for group in groups for source in group.sources]
    by_source = ddots.new_empty(len(sources), GROUP, sources[0].shape[1])
    for ddot, source, part in zip(ddots, sources, by_source, strict=True):
        torch.mm(ddot.T, source, out=part)
    return by_source[:, : groups[0].logit.shape[1]].sum(0)
