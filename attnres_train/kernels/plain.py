"""The two phases of the depth read in plain PyTorch. This is the contract that the fused kernels keep.

Shapes: T tokens, D width, N finished blocks, S reads in the segment.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def read_blocks(
    queries: Tensor, blocks: Sequence[Tensor], eps: float
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Phase 1: every query [S, D] of a segment against the finished blocks, each [T, D].

    Returns a mix [T, D] and a log-sum-exp [T] for each query, and the blocks. Later readers must take the
    blocks from here, which lets a fused backward pass add their gradients without a pass of its own.
    """
    wide_queries = _widen(queries)
    # The blocks are not stacked: autograd would keep the stack, a copy of every block for every segment.
    values = [_widen(block) for block in blocks]
    logits = torch.stack([wide_queries @ value.T * _inverse_rms(value, eps) for value in values])  # [N, S, T]
    weights = logits.softmax(0).unsqueeze(-1).unbind()
    mixes = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        mixes = mixes.addcmul(weight, value)
    return list(mixes.to(blocks[0].dtype).unbind()), list(logits.logsumexp(0).unbind()), list(blocks)


def merge_and_norm(
    mix: Tensor,
    lse: Tensor,
    query: Tensor,
    gain: Tensor,
    update: Tensor | None,
    partial: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor | None]:
    """Phase 2: add `update` to the partial sum, merge that into phase 1's mix, and apply the pre-norm.

    Returns the sublayer's input and the new partial sum. At a block's first sublayer there is neither an
    update nor a partial sum; `partial` is never given without `update`.
    """
    read = _widen(mix)
    if update is not None:
        partial = update if partial is None else partial + update
        value = _widen(partial)
        logit = value @ _widen(query) * _inverse_rms(value, eps)
        read = read.lerp(value, torch.sigmoid(logit - lse).unsqueeze(-1))
    normed = read * _inverse_rms(read, eps).unsqueeze(-1) * gain
    return normed.to(mix.dtype), partial


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(rows.square().mean(-1) + eps)
