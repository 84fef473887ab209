"""Each head's largest attention logit, from torch's fused attention kernels and so without a score matrix.

They give out each query's log-sum-exp. With the logits multiplied by a large factor, that is the largest of them
plus at most ln(keys). Tensors are [S positions, B sequences, N heads, D width]; keys may have fewer heads.
"""

import torch
from torch import Tensor

from attnres_train.kernels.attention import packed_flash, repeat_heads
from attnres_train.kernels.documents import Documents

# A GPU's kernel may subtract the rounded maximum from an unrounded product. Once that product passes 2^31, the
# difference overflows its exponential. This factor leaves room for logits of 20,000. A CPU's kernel rounds both.
GPU_FACTOR = 2.0**16
CPU_FACTOR = 2.0**40


@torch.no_grad()
def fused_largest_logits(q: Tensor, k: Tensor, documents: Documents | None) -> Tensor:
    """[N], in float32: what `attention.largest_logits` gives."""
    factor = CPU_FACTOR if q.is_cpu else GPU_FACTOR
    scale = factor * q.shape[-1] ** -0.5
    if earlier := len(k) - len(q):  # all queries see these keys
        seen = _largest_lse(q, k[:earlier], scale, q.device.type, is_causal=False) / factor
        return seen.maximum(fused_largest_logits(q, k[earlier:], None))
    if documents is None:
        return _largest_lse(q, k, scale, q.device.type) / factor
    longest = len(q)
    q, k = (tensor.transpose(0, 1).flatten(0, 1) for tensor in (q, k))
    if q.is_cuda and q.dtype == torch.bfloat16:
        return _largest_packed_lse(q, k, scale, documents.bounds, longest) / factor
    lengths = documents.host_bounds.diff().tolist()
    documents_qk = zip(q.unsqueeze(1).split(lengths), k.unsqueeze(1).split(lengths), strict=True)
    return torch.stack([_largest_lse(*document, scale, q.device.type) for document in documents_qk]).amax(0) / factor


def _largest_lse(q: Tensor, k: Tensor, scale: float, device_type: str, is_causal: bool = True) -> Tensor:
    """The keys stand in for the values, since the output is dropped."""
    positions = len(q)
    aten = torch.ops.aten
    if q.dtype == torch.float32:  # CUDA's only fused kernel for it cannot share key heads
        k = repeat_heads(k, q.shape[2])
    q, k = (tensor.permute(1, 2, 0, 3) for tensor in (q, k))
    lse: Tensor  # [B, N, S]
    if device_type != "cuda":
        lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, is_causal=is_causal, scale=scale)[1]
    elif q.dtype == torch.float32:
        lse = aten._scaled_dot_product_efficient_attention(q, k, k, None, True, is_causal=is_causal, scale=scale)[1]
        lse = lse[..., :positions]  # it is padded
    else:
        lse = aten._scaled_dot_product_flash_attention(q, k, k, is_causal=is_causal, scale=scale)[1]
    return torch.amax(lse, (0, 2))


def _largest_packed_lse(q: Tensor, k: Tensor, scale: float, bounds: Tensor, longest: int) -> Tensor:
    """Of [tokens, N, D], in one launch of flash attention."""
    k = repeat_heads(k, q.shape[1])
    _, lse = packed_flash(q, k, k, bounds, longest, scale=scale)
    return lse.amax(1)
