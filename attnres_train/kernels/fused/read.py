"""Phase 1: every query of a segment against the finished blocks, in groups that fit the kernels.

Shapes: T tokens, D width, N sources in a group, S reads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnres_train.kernels.fused import read_kernels
from attnres_train.kernels.fused.inputs import check_rows, check_tensor, dense
from attnres_train.kernels.fused.operators import one_node, operator

GROUP: int = read_kernels.ROWS.value

# Fixed, not tuned by timing: the tile sets the order of summation, and runs and ranks must agree on it.
TILES = {
    torch.bfloat16: {"TILE": 256, "num_warps": 4, "num_stages": 3},
    torch.float32: {"TILE": 64, "num_warps": 4, "num_stages": 3},  # unrolled, without tensor cores
}


def read_blocks(
    queries: Tensor, blocks: Sequence[Tensor], eps: float
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """See `kernels.plain.read_blocks`. Queries and blocks have one dtype; each log-sum-exp is float32."""
    mixes, lses, blocks = _read_blocks(queries, blocks, eps)
    return list(mixes), list(lses), list(blocks)  # Dynamo would let no caller change a node's own lists


@one_node
def _read_blocks(queries: Tensor, blocks: Sequence[Tensor], eps: float) -> tuple[Sequence[Tensor], ...]:
    _check(queries, blocks)
    mixes: list[Tensor] = []
    lses: list[Tensor] = []
    # Reads are independent, so each further 16 are one more later reader of the blocks.
    for chunk in queries.split(GROUP) if len(queries) > GROUP else [queries]:
        lse, *outputs = _ReadBlocks.apply(float(eps), chunk, *blocks)
        lses += lse.unbind()
        mixes += outputs[: len(chunk)]
        blocks = outputs[len(chunk) :]
    return mixes, lses, blocks


def _check(queries: Tensor, blocks: Sequence[Tensor]) -> None:
    if not blocks:
        raise ValueError("blocks is empty, but a read needs at least one source")
    first = blocks[0]
    check_rows("blocks[0]", first)
    for index, block in enumerate(blocks):
        check_tensor(f"blocks[{index}]", block, first.shape, first.dtype, first.device)
    if queries.ndim != 2 or len(queries) == 0:
        raise ValueError(f"queries has shape {list(queries.shape)}, but must be [reads, width]")
    check_tensor("queries", queries, (len(queries), first.shape[1]), first.dtype, first.device)


class _Group(NamedTuple):
    """Up to 16 sources, and what backward needs of them."""

    sources: Sequence[Tensor]
    logit: Tensor  # [T, S, N]
    rstd: Tensor  # [T, N]


class _ReadBlocks(torch.autograd.Function):
    """Up to 16 reads over any number of blocks.

    The blocks are also returned, so that their later readers' gradients arrive here and are added inside
    the kernel. Autograd would spend three more passes on each block.
    """

    @staticmethod
    def forward(ctx: Any, eps: float, queries: Tensor, *blocks: Tensor) -> tuple[Tensor, ...]:
        lse, *outputs = _forward(queries, blocks, eps)
        mixes, statistics = outputs[: len(queries)], outputs[len(queries) :]
        ctx.save_for_backward(queries, lse, *blocks, *statistics)
        ctx.set_materialize_grads(False)
        passed = [block.view_as(block) for block in blocks]
        frozen = [view for view, block in zip(passed, blocks, strict=True) if not block.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return lse, *mixes, *passed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlse: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        queries, lse, *saved = ctx.saved_tensors
        dmixes, dlaters = grads[: len(queries)], grads[len(queries) :]
        if dlse is None and all(dmix is None for dmix in dmixes):
            return None, None, *dlaters
        blocks, statistics = saved[: len(dlaters)], saved[len(dlaters) :]
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        return None, *_backward(queries, blocks, statistics, lse, dmixes, dlse, dlaters)


def _forward_outputs(queries: Tensor, blocks: Sequence[Tensor], eps: float) -> list[Tensor]:
    """The log-sum-exps, the mixes, and each group's logits and inverse norms."""
    (T, D), S = blocks[0].shape, len(queries)
    sizes = [(S, T), *(size for group in _grouped(blocks) for size in [(T, S, len(group)), (T, len(group))])]
    lse, *statistics = (queries.new_empty(size, dtype=torch.float32) for size in sizes)
    return [lse, *(queries.new_empty(T, D) for _ in range(S)), *statistics]


@operator("read_forward", _forward_outputs)
def _forward(queries: Tensor, blocks: Sequence[Tensor], eps: float) -> list[Tensor]:
    """Each group's launch folds the result of the groups before it into its own, by online softmax."""
    (T, D), S, queries = blocks[0].shape, len(queries), dense(queries)
    lse, *outputs = _forward_outputs(queries, blocks, eps)
    mixes, statistics = outputs[:S], outputs[S:]
    earlier: tuple[Any, Any] = (None, None)
    for sources, logit, rstd in _groups(blocks, statistics):
        if earlier[0]:
            lse, mixes = torch.empty_like(lse), [torch.empty_like(mix) for mix in mixes]
        read_kernels.read_forward[(T,)](
            _padded(sources), queries, *earlier, _padded(mixes), lse, logit, rstd,
            T, len(sources), S, eps, D, **TILES[queries.dtype],
        )  # fmt: skip
        earlier = _padded(mixes), lse
    return [lse, *mixes, *statistics]


def _backward_outputs(queries: Tensor, blocks: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (queries, *blocks)]


@operator("read_backward", _backward_outputs)
def _backward(
    queries: Tensor,
    blocks: Sequence[Tensor],
    statistics: Sequence[Tensor],
    lse: Tensor,
    dmixes: Sequence[Tensor | None],
    dlse: Tensor,
    dlaters: Sequence[Tensor | None],
) -> list[Tensor]:
    """The gradients of the queries and of each block."""
    queries, groups, dlse = dense(queries), _groups(blocks, statistics), dlse.contiguous()
    dmixes, dlaters = [dense(dmix) for dmix in dmixes], [dense(dlater) for dlater in dlaters]
    (S, D), T = queries.shape, lse.shape[1]
    dlses = [dlse] if len(groups) == 1 else (dlse - _other_groups_shares(groups, lse, dmixes)).unbind()
    dblocks: list[Tensor] = []
    dqueries_by_block = queries.new_empty(len(dlaters), GROUP, D)
    for group, group_dlse, group_dlaters in zip(groups, dlses, _grouped(dlaters), strict=True):
        sources, logit, rstd = group
        N, dlater_bits = len(sources), _bits(group_dlaters)
        dsources = [queries.new_empty(T, D) for _ in sources]
        ddots = queries.new_empty(N, T, GROUP)
        read_kernels.read_backward[(T,)](
            _padded(sources), queries, _padded(dmixes, sources[0]), _bits(dmixes),
            _padded(group_dlaters, sources[0]) if dlater_bits else None, dlater_bits,
            group_dlse, lse, logit, rstd, _padded(dsources), ddots,
            T, N, S, D, **TILES[queries.dtype],
        )  # fmt: skip
        # The queries' gradient sums over tokens: a matrix product does that without atomics.
        for index, (ddot, source) in enumerate(zip(ddots, sources, strict=True), len(dblocks)):
            torch.mm(ddot.T, source, out=dqueries_by_block[index])
        dblocks += dsources
    return [dqueries_by_block[:, :S].sum(0), *dblocks]


def _other_groups_shares(groups: list[_Group], lse: Tensor, dmixes: Sequence[Tensor | None]) -> Tensor:
    """For each group, sum(weight * dweight) over the sources outside it: [groups, S, T].

    It is all that couples the groups in backward. Taking it from the mixes would mean saving them.
    """
    (S, T), first = lse.shape, groups[0].sources[0]
    shares = lse.new_empty(len(groups), S, T)
    for (sources, logit, _), share in zip(groups, shares, strict=True):
        read_kernels.read_backward_share[(T,)](
            _padded(sources), _padded(dmixes, first), _bits(dmixes), lse, logit, share,
            T, len(sources), S, first.shape[1], **TILES[first.dtype],
        )  # fmt: skip
    return shares.sum(0) - shares


def _groups(blocks: Sequence[Tensor], statistics: Sequence[Tensor]) -> list[_Group]:
    return list(map(_Group, _grouped([dense(block) for block in blocks]), statistics[::2], statistics[1::2]))


def _grouped(tensors: Sequence[Any]) -> list[Sequence[Any]]:
    return [tensors[start : start + GROUP] for start in range(0, len(tensors), GROUP)]


def _padded(tensors: Sequence[Tensor | None], filler: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """Exactly 16 tensors. The kernels mask out the rows that hold `filler`, by default the first tensor."""
    filler = tensors[0] if filler is None else filler
    present = tuple(filler if tensor is None else tensor for tensor in tensors)
    return present + (filler,) * (GROUP - len(present))


def _bits(tensors: Sequence[Tensor | None]) -> int:
    return sum(1 << row for row, tensor in enumerate(tensors) if tensor is not None)
