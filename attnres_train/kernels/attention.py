"""Causal softmax attention, on fused kernels only. Tensors are [S positions, B sequences, N heads, D width].

Keys and values may have fewer heads than queries, and values may be narrower than keys.
"""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from attnres_parallel.errors import require
from attnres_train.model.config import ModelConfig
from attnres_train.model.sublayer import Documents

# Fastest first. The slow kernels are left out, so that they are never a silent fallback.
_KERNELS = {
    torch.bfloat16: [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
    torch.float32: [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION],
}
_SCORE_ELEMENTS = 2**26  # that `largest_logits` holds at once


def require_attention_kernel(model: ModelConfig, dtype: str, device: torch.device) -> None:
    """A CPU's kernel takes any shape."""
    if device.type != "cuda":
        return
    require(
        dtype == "float32" or torch.cuda.get_device_capability(device) >= (8, 0),
        f"train.dtype={dtype} needs an Ampere or newer GPU, not a {torch.cuda.get_device_name(device)}. "
        "Set train.dtype=float32, or run.device=cpu.",
    )
    widths = {"model.head_dim": model.head_dim}
    if "mla" in model.kinds:
        widths["model.head_dim + model.mla.shared_key_dim"] = model.head_dim + model.mla.shared_key_dim
    for key, width in widths.items():
        require(width % 8 == 0 and width <= 256, f"{key}={width}: on a GPU it must be a multiple of 8, up to 256.")


def attend(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
    if documents is None:
        return _attend_sequences(q, k, v)
    positions, sequences = q.shape[:2]
    q, k, v = (tensor.transpose(0, 1).flatten(0, 1) for tensor in (q, k, v))
    lengths = documents.host_bounds.diff().tolist()
    if q.is_cuda and q.dtype == torch.bfloat16:
        mixed = _attend_packed(q, k, v, documents.bounds, max(lengths))
    else:
        each = zip(*(tensor.unsqueeze(1).split(lengths) for tensor in (q, k, v)), strict=True)
        mixed = torch.cat([_attend_sequences(*document) for document in each]).squeeze(1)
    return mixed.reshape(sequences, positions, *mixed.shape[1:]).transpose(0, 1)


@torch.no_grad()
def largest_logits(q: Tensor, k: Tensor, documents: Documents | None) -> Tensor:
    """[N]: each head's largest logit that the mask lets through. From the scores, a few rows at a time.

    Without documents there may be fewer queries than keys. They are then those of the last positions.
    """
    positions, earlier, (sequences, heads, width) = len(k), len(k) - len(q), q.shape[1:]
    q, k = q.permute(1, 2, 0, 3), repeat_heads(k, heads).permute(1, 2, 0, 3).contiguous()
    index, rows = torch.arange(positions, device=q.device), max(1, _SCORE_ELEMENTS // (sequences * heads * positions))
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
        k, v = repeat_heads(k, q.shape[2]), repeat_heads(v, q.shape[2])
    q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
    width, shares_keys = v.shape[-1], q.shape[1] != k.shape[1]
    with sdpa_kernel(_KERNELS[q.dtype], set_priority=True):
        if width < q.shape[-1] and not (q.is_cuda and _cudnn_takes(q, k, v, shares_keys)):
            v = pad(v, (0, q.shape[-1] - width))  # the flash kernels want equal widths
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=shares_keys)
    return _first_channels(mixed, width).permute(2, 0, 1, 3)


def _cudnn_takes(q: Tensor, k: Tensor, v: Tensor, shares_keys: bool) -> bool:
    cuda = torch.backends.cuda
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, shares_keys))


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """[tokens, N, D], in one launch of flash attention."""
    from torch.nn.attention.varlen import varlen_attn

    heads, width = q.shape[1], v.shape[-1]
    k, v = repeat_heads(k, heads), repeat_heads(pad(v, (0, q.shape[-1] - width)), heads)
    mixed = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))
    assert isinstance(mixed, Tensor)
    return _first_channels(mixed, width)


def _first_channels(tensor: Tensor, width: int) -> Tensor:
    # Even a slice that takes everything would cost a copy in the backward pass.
    return tensor if tensor.shape[-1] == width else tensor[..., :width]
