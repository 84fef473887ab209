"""The two phases of the depth read in plain PyTorch. This is the contract that the fused kernels keep.

Shapes: T tokens, D width, N finished blocks, S reads in the segment.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnres_parallel.runtime.fusion import fusable


def read_blocks(
    queries: Tensor, blocks: Sequence[Tensor], eps: float
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Phase 1: every query [S, D] of a segment against the finished blocks, each [T, D].

    Returns a mix [T, D] and a log-sum-exp [T] for each query, and the blocks. Later readers must take the
    blocks from here, which lets the backward pass add their gradients without a pass of its own.
    """
    lses, *outputs = _ReadBlocks.apply(eps, queries, *blocks)
    return outputs[: len(queries)], list(lses.unbind()), outputs[len(queries) :]


@fusable()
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
    """Phase 2: add `update` to the partial sum, merge that into phase 1's mix, and apply the pre-norm.

    Returns the sublayer's input and the new partial sum. At a block's first sublayer there is neither an
    update nor a partial sum; `partial` is never given without `update`. `eps` is the key norm's, and by default
    the pre-norm's too. Without a gain there is no pre-norm.
    """
    read = _widen(mix)
    if update is not None:
        partial = update if partial is None else partial + update
        value = _widen(partial)
        logit = (value * _widen(query)).sum(-1) * _inverse_rms(value, eps)
        read = read.lerp(value, torch.sigmoid(logit - lse).unsqueeze(-1))
    if gain is not None:
        read = read * _inverse_rms(read, eps if norm_eps is None else norm_eps).unsqueeze(-1) * gain
    return read.to(mix.dtype), partial


class _ReadBlocks(torch.autograd.Function):
    """Autograd's own backward pass would stack the mixes' gradients, and make three gradients for each block."""

    @staticmethod
    def forward(ctx: Any, eps: float, queries: Tensor, *blocks: Tensor) -> tuple[Tensor, ...]:
        logits, inverse_rms, lses, mixes = _mix(queries.detach(), [block.detach() for block in blocks], eps)
        ctx.save_for_backward(queries, logits, inverse_rms, *blocks)
        passed = [block.view_as(block) for block in blocks]
        frozen = [view for view, block in zip(passed, blocks, strict=True) if not block.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return lses, *mixes, *passed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlses: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, logits, inverse_rms, *blocks = (tensor.detach() for tensor in ctx.saved_tensors)
        dmixes = gradients[: len(queries)]
        dlaters = gradients[len(queries) :]
        return None, *_mix_backward(queries, blocks, logits, inverse_rms, dlses, dmixes, dlaters)


@fusable()
def _mix(queries: Tensor, blocks: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
    """The logits [N, S, T], the blocks' inverse norms [N, 1, T], the log-sum-exps [S, T] and the mixes."""
    values = [_widen(block) for block in blocks]
    inverse_rms = torch.stack([_inverse_rms(value, eps) for value in values]).unsqueeze(1)
    logits = torch.stack([_widen(queries) @ value.T for value in values]) * inverse_rms
    mixes = [_weighted_sum(weights, values).to(blocks[0].dtype) for weights in logits.softmax(0).unbind(1)]
    return logits, inverse_rms, logits.logsumexp(0), mixes


@fusable()
def _mix_backward(
    queries: Tensor,
    blocks: Sequence[Tensor],
    logits: Tensor,
    inverse_rms: Tensor,
    dlses: Tensor,
    dmixes: Sequence[Tensor],
    dlaters: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of the queries and of each block. `dlaters` are what the blocks' later readers sent back."""
    values = [_widen(block) for block in blocks]
    dmixes = [_widen(dmix) for dmix in dmixes]
    weights = logits.softmax(0)
    dweights = torch.stack([(dmix * value).sum(-1) for value in values for dmix in dmixes]).view(logits.shape)
    dlogits = weights * (dweights - (weights * dweights).sum(0) + dlses)
    ddots = dlogits * inverse_rms
    # Through the key norm, a block's gradient has a part along the block itself.
    along = -(dlogits * logits).sum(1, keepdim=True) * inverse_rms.square() / queries.shape[1]
    factors = torch.cat([along, weights, ddots], dim=1)
    dblocks = [
        _weighted_sum(read_factors, [value, *dmixes, *_widen(queries)]).add_(dlater).to(dlater.dtype)
        for read_factors, value, dlater in zip(factors, values, dlaters, strict=True)
    ]
    dqueries = torch.stack([ddot @ value for ddot, value in zip(ddots, values, strict=True)]).sum(0)
    return [dqueries.to(queries.dtype), *dblocks]


def _weighted_sum(weights: Tensor, terms: Sequence[Tensor]) -> Tensor:
    """[terms, T], and for each term [T, D] or [D]. The terms are not stacked, which would copy each of them."""
    first, *others = weights.unsqueeze(2).unbind()
    total = first * terms[0]
    for weight, term in zip(others, terms[1:], strict=True):
        total.addcmul_(weight, term)
    return total


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(rows.square().mean(-1) + eps)
