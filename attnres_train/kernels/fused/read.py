"""Phase 1: every query of a segment against the finished blocks, in groups that fit the kernels.

Shapes: T tokens, D width, N sources in a group, S reads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnres_train.kernels.fused import padded, unpadded
from attnres_train.kernels.fused.group import GROUP, Group, Reads
from attnres_train.kernels.fused.inputs import check_rows, check_tensor, dense
from attnres_train.kernels.fused.operators import one_node, operator


def read_blocks(
    queries: Tensor, blocks: Sequence[Tensor], eps: float, is_unpadded: bool = False
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """See `kernels.plain.read_blocks`. Queries and blocks have one dtype; each log-sum-exp is float32.

    `is_unpadded` is the fast path `unpadded_read`.
    """
    mixes, lses, blocks = _read_blocks(queries, blocks, eps, is_unpadded)
    return list(mixes), list(lses), list(blocks)  # Dynamo would let no caller change a node's own lists


@one_node
def _read_blocks(
    queries: Tensor, blocks: Sequence[Tensor], eps: float, is_unpadded: bool
) -> tuple[Sequence[Tensor], ...]:
    _check(queries, blocks)
    mixes: list[Tensor] = []
    lses: list[Tensor] = []
    # Reads are independent, so those that one launch cannot take are one more later reader of the blocks.
    most = unpadded.READS if is_unpadded else padded.READS
    for chunk in queries.split(most) if len(queries) > most else [queries]:
        lse, *outputs = _ReadBlocks.apply(float(eps), is_unpadded, chunk, *blocks)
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


class _ReadBlocks(torch.autograd.Function):
    """One launch's reads over any number of blocks.

    The blocks are also returned, so that their later readers' gradients arrive here and are added inside
    the kernel. Autograd would spend three more passes on each block.
    """

    @staticmethod
    def forward(ctx: Any, eps: float, is_unpadded: bool, queries: Tensor, *blocks: Tensor) -> tuple[Tensor, ...]:
        lse, *outputs = _forward(queries, blocks, eps, is_unpadded)
        mixes = outputs[: len(queries)]
        statistics = outputs[len(queries) :]
        ctx.save_for_backward(queries, lse, *blocks, *statistics)
        ctx.is_unpadded = is_unpadded
        ctx.set_materialize_grads(False)
        passed = [block.view_as(block) for block in blocks]
        frozen = [view for view, block in zip(passed, blocks, strict=True) if not block.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return lse, *mixes, *passed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlse: Tensor | None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        queries, lse, *saved = ctx.saved_tensors
        dmixes = grads[: len(queries)]
        dlaters = grads[len(queries) :]
        if dlse is None and all(dmix is None for dmix in dmixes):
            return None, None, None, *dlaters
        blocks = saved[: len(dlaters)]
        statistics = saved[len(dlaters) :]
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        return None, None, *_backward(queries, blocks, statistics, lse, dmixes, dlse, dlaters, ctx.is_unpadded)


def _forward_outputs(queries: Tensor, blocks: Sequence[Tensor], *_: Any) -> list[Tensor]:
    """The log-sum-exps, the mixes, and each group's logits and inverse norms."""
    T, D = blocks[0].shape
    S = len(queries)
    sizes = [(S, T), *(size for group in _grouped(blocks) for size in [(T, S, len(group)), (T, len(group))])]
    lse, *statistics = (queries.new_empty(size, dtype=torch.float32) for size in sizes)
    return [lse, *(queries.new_empty(T, D) for _ in range(S)), *statistics]


@operator("read_forward", _forward_outputs)
def _forward(queries: Tensor, blocks: Sequence[Tensor], eps: float, is_unpadded: bool) -> list[Tensor]:
    """Each group's launch folds the result of the groups before it into its own, by online softmax."""
    launch = unpadded.forward if is_unpadded else padded.forward
    queries = dense(queries)
    lse, *outputs = _forward_outputs(queries, blocks)
    reads = Reads(outputs[: len(queries)], lse)
    statistics = outputs[len(queries) :]
    earlier = None
    for group in _groups(blocks, statistics):
        if earlier:
            reads = Reads([torch.empty_like(mix) for mix in reads.mixes], torch.empty_like(lse))
        launch(group, queries, earlier, reads, eps)
        earlier = reads
    return [reads.lse, *reads.mixes, *statistics]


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
    is_unpadded: bool,
) -> list[Tensor]:
    """The gradients of the queries and of each block."""
    kernels = unpadded if is_unpadded else padded
    queries = dense(queries)
    groups = _groups(blocks, statistics)
    dlse = dlse.contiguous()
    dmixes = [dense(dmix) for dmix in dmixes]
    dlaters = [dense(dlater) for dlater in dlaters]
    dlses = [dlse] if len(groups) == 1 else (dlse - _other_groups_shares(groups, lse, dmixes, is_unpadded)).unbind()
    dblocks = [block.new_empty(block.shape) for block in blocks]
    ddots = queries.new_empty(len(blocks), lse.shape[1], GROUP)
    by_group = zip(groups, dlses, _grouped(dlaters), _grouped(dblocks), ddots.split(GROUP), strict=True)
    for group, own_dlse, own_dlaters, dsources, own_ddots in by_group:
        kernels.backward(group, queries, lse, dmixes, own_dlse, own_dlaters, dsources, own_ddots)
    return [kernels.query_gradient(groups, ddots), *dblocks]


def _other_groups_shares(
    groups: list[Group], lse: Tensor, dmixes: Sequence[Tensor | None], is_unpadded: bool
) -> Tensor:
    """For each group, sum(weight * dweight) over the sources outside it: [groups, S, T].

    It is all that couples the groups in backward. Taking it from the mixes would mean saving them.
    """
    launch = unpadded.backward_share if is_unpadded else padded.backward_share
    shares = lse.new_empty(len(groups), *lse.shape)
    for group, share in zip(groups, shares, strict=True):
        launch(group, dmixes, lse, share)
    return shares.sum(0) - shares


def _groups(blocks: Sequence[Tensor], statistics: Sequence[Tensor]) -> list[Group]:
    return list(map(Group, _grouped([dense(block) for block in blocks]), statistics[::2], statistics[1::2]))


def _grouped(tensors: Sequence[Any]) -> list[Sequence[Any]]:
    return [tensors[start : start + GROUP] for start in range(0, len(tensors), GROUP)]
