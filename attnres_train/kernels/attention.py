"""Causal softmax attention, on fused kernels only. Tensors are [S positions, B sequences, N heads, D width].

Keys and values may have fewer heads than queries, and values may be narrower than keys.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from attnres_train.kernels.documents import Documents

# Fastest first. The slow kernels are left out, so that they are never a silent fallback.
_KERNELS = {
    torch.bfloat16: [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
    torch.float32: [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION],
}
_SCORE_ELEMENTS = 2**26  # that `largest_logits` holds at once


def attend(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
    if documents is None:
        return _attend_sequences(q, k, v)
    lengths = documents.host_bounds.diff().tolist()
    if q.is_cuda and q.dtype == torch.bfloat16:
        return attend_packed(q, k, v, documents.bounds, max(lengths))
    documents_qkv = zip(*(_end_to_end(tensor).unsqueeze(1).split(lengths) for tensor in (q, k, v)), strict=True)
    return _side_by_side(torch.cat([_attend_sequences(*document) for document in documents_qkv]).squeeze(1), len(q))


def attend_packed(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, earlier_keys: int = -1) -> Tensor:
    """One launch of flash attention, in bf16 on a GPU. `bounds` cut the sequences, laid end to end, into documents."""
    heads = q.shape[2]
    width = v.shape[-1]
    inputs = q, repeat_heads(k, heads), repeat_heads(pad(v, (0, q.shape[-1] - width)), heads)
    queries, keys, values = map(_end_to_end, inputs)
    mixed, _ = packed_flash(queries, keys, values, bounds, longest, earlier_keys)
    return _side_by_side(_first_channels(mixed, width), len(q))


def packed_flash(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, earlier_keys: int = -1, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Of [tokens, N, D]: the output, and the log-sum-exp [N, tokens].

    This is the operator behind `varlen_attn`. Newer releases of that prefer cuDNN, which builds a plan for every new
    count of documents, and not all of them obey `sdpa_kernel`.
    """
    mixed, lse, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, dropout_p=0.0, is_causal=earlier_keys == -1,
        return_debug_mask=False, scale=scale, window_size_left=earlier_keys, window_size_right=0,
    )  # fmt: skip
    return mixed, lse


@torch.no_grad()
def largest_logits(q: Tensor, k: Tensor, documents: Documents | None) -> Tensor:
    """[N]: each head's largest logit that the mask lets through. From the scores, a few rows at a time.

    Without documents there may be fewer queries than keys. They are then those of the last positions.
    """
    positions = len(k)
    earlier = len(k) - len(q)
    sequences, heads, width = q.shape[1:]
    q = q.permute(1, 2, 0, 3)
    k = repeat_heads(k, heads).permute(1, 2, 0, 3).contiguous()
    index = torch.arange(positions, device=q.device)
    rows = max(1, _SCORE_ELEMENTS // (sequences * heads * positions))
    largest = []
    for start in range(earlier, positions, rows):
        stop = start + rows
        hidden = index[start:stop, None] < index[:stop]
        if documents:
            hidden = hidden | (documents.numbers[:, None, start:stop, None] != documents.numbers[:, None, None, :stop])
        scores = q[:, :, start - earlier : stop - earlier] @ k[:, :, :stop].mT
        largest.append(scores.masked_fill_(hidden, -torch.inf).amax((0, 2, 3)))
    return torch.stack(largest).amax(0).float().mul(width**-0.5)


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    copies = heads // tensor.shape[-2]
    return tensor.unsqueeze(-2).expand(*tensor.shape[:-1], copies, -1).flatten(-3, -2)


def _attend_sequences(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype == torch.float32:  # CUDA's only fused kernel for it cannot share key heads
        k = repeat_heads(k, q.shape[2])
        v = repeat_heads(v, q.shape[2])
    q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
    width = v.shape[-1]
    shares_keys = q.shape[1] != k.shape[1]
    with sdpa_kernel(_KERNELS[q.dtype], set_priority=True):
        if width < q.shape[-1] and not (q.is_cuda and _cudnn_takes(q, k, v, shares_keys)):
            v = pad(v, (0, q.shape[-1] - width))  # the flash kernels want equal widths
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=shares_keys)
    return _first_channels(mixed, width).permute(2, 0, 1, 3)


def _cudnn_takes(q: Tensor, k: Tensor, v: Tensor, shares_keys: bool) -> bool:
    cuda = torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, shares_keys))


def _first_channels(tensor: Tensor, width: int) -> Tensor:
    # Even a slice that takes everything would cost a copy in the backward pass.
    return tensor if tensor.shape[-1] == width else tensor[..., :width]


def _end_to_end(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(0, 1)


def _side_by_side(tokens: Tensor, positions: int) -> Tensor:
    return tokens.reshape(-1, positions, *tokens.shape[1:]).transpose(0, 1)
