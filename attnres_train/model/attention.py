"""Grouped-query attention with rotary positions.

Tensor parallelism splits the heads. Context parallelism splits them again, for the attention itself only,
so that each rank runs an ordinary causal kernel over whole sequences.
Shapes: S positions, B sequences, T = S x B tokens (position-major), H hidden, N heads, D head width.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from attnres_parallel.collectives import (
    scatter_row_sums,
    split_heads_join_sequence,
    split_sequence_join_heads,
)
from attnres_parallel.linear import linear
from attnres_train.model.builder import Builder

# Fastest first. The one that builds the whole score matrix is left out, so that it is never a silent fallback.
_KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Attention(nn.Module):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        self.config, self.groups, self.queue = build.model, build.groups, build.weight_gradients
        hidden, width = self.config.hidden, self.config.head_dim
        heads = {"q": self.config.heads, "k": self.config.kv_heads, "v": self.config.kv_heads}
        self.local_heads = [count // self.groups.tensor.size() for count in heads.values()]
        self.qkv = build.matrices({f"{name}.{part}": (n * width, hidden) for part, n in heads.items()}, split_axis=0)
        self.out = build.matrices({f"{name}.out": (hidden, heads["q"] * width)}, split_axis=1)
        if self.config.qk_norm:
            self.q_norm, self.k_norm = (
                build.gain(f"{name}.q_norm", width),
                build.gain(f"{name}.k_norm", width),
            )

    def forward(self, rows: Tensor, sequences: int) -> Tensor:
        width, context = self.config.head_dim, self.groups.context
        projected = linear(rows, self.qkv, self.queue, gather_over=self.groups.tensor)
        q, k, v = projected.view(-1, sequences, sum(self.local_heads), width).split(self.local_heads, dim=2)
        if context.size() > 1:
            heads = math.lcm(k.shape[2], context.size())  # every rank needs a key head
            q, k, v = split_heads_join_sequence([q, _repeat_heads(k, heads), _repeat_heads(v, heads)], context)
        if self.config.qk_norm:
            q = rms_norm(q, (width,), self.q_norm, self.config.norm_eps)
            k = rms_norm(k, (width,), self.k_norm, self.config.norm_eps)

        mixed = _attend(_rotate(q, self.config.rope_base), _rotate(k, self.config.rope_base), v)
        if context.size() > 1:
            mixed = split_sequence_join_heads(mixed, context)
        summands = linear(mixed.reshape(len(projected), -1), self.out, self.queue)
        return scatter_row_sums(summands, self.groups.tensor)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over [S, B, N, D]."""
    if q.dtype == torch.float32:  # CUDA's only fused kernel for it cannot share key heads
        k, v = _repeat_heads(k, q.shape[2]), _repeat_heads(v, q.shape[2])
    q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
    with sdpa_kernel(_KERNELS, set_priority=True):
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
    return mixed.permute(2, 0, 1, 3)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    return tensor.unsqueeze(3).expand(-1, -1, -1, heads // tensor.shape[2], -1).flatten(2, 3)


def _rotate(tensor: Tensor, base: float) -> Tensor:
    """Channel i turns with channel i + D/2, as in Hugging Face's models."""
    cos, sin = _rotations(len(tensor), tensor.shape[-1], base, tensor.device)
    first, second = tensor.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(tensor.dtype)


@lru_cache(maxsize=4)
def _rotations(positions: int, width: int, base: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """[S, 1, 1, D/2] in float32. The angles need float64: they grow with the position."""
    frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.outer(torch.arange(positions, dtype=torch.float64), frequencies)[:, None, None]
    return angles.cos().to(device, torch.float32), angles.sin().to(device, torch.float32)
