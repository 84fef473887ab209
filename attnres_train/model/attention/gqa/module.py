"""Grouped-query attention with rotary positions."""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from attnres_train.kernels.cached_attention import attend_chunk, attend_step
from attnres_train.model.attention.rotary import rotate, rotate_first_heads
from attnres_train.model.attention.softmax import SoftmaxAttention
from attnres_train.model.decoding import Decoding, KVCache, Span


class GQA(SoftmaxAttention):
    """One fused projection gives the queries, keys and values."""

    qkv: Tensor
    qkv_bias: Tensor
    out_bias: Tensor
    q_norm: Tensor
    k_norm: Tensor

    @property
    def local_heads(self) -> list[int]:
        """The numbers of query, key and value heads on this tensor-parallel rank."""
        config = self.config
        return [count // self.groups.tp.size() for count in (config.heads, config.key_heads, config.key_heads)]

    def start_decoding(self, sequences: int) -> Decoding:
        return GQACache(self, sequences)

    def attention_inputs(self, hidden_states: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        if self.config.qk_norm or self.groups.cp.size() > 1:  # these come between projection and rotation
            return super().attention_inputs(hidden_states, sequences)
        rotated = rotate_first_heads(
            self._by_head(hidden_states, sequences), self.config.rope, sum(self.local_heads[:2])
        )
        q, k, v = rotated.split(self.local_heads, dim=2)
        return q, k, v

    def project(self, hidden_states: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._by_head(hidden_states, sequences).split(self.local_heads, dim=2)
        return q, k, v

    def position(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self.config.qk_norm:
            q = rms_norm(q, q.shape[-1:], self.q_norm, self.config.norm_eps)
            k = rms_norm(k, k.shape[-1:], self.k_norm, self.config.norm_eps)
        return rotate(q, self.config.rope, positions), rotate(k, self.config.rope, positions)

    def output(self, mixed: Tensor) -> Tensor:
        return super().output(mixed) + self.out_bias if self.config.out_bias else super().output(mixed)

    def row_scales(self, logit_scales: Tensor) -> dict[str, Tensor]:
        scales = logit_scales.repeat_interleave(self.config.head_dim)
        is_shared = self.config.key_heads < self.config.heads  # a shared key also serves heads that need no clip
        by_part = {"q": scales} if is_shared else dict.fromkeys("qk", scales.sqrt())
        return {
            f"{self.name}.{part}{ending}": part_scales
            for part, part_scales in by_part.items()
            for ending in ("", "_bias")
        }

    def _by_head(self, hidden_states: Tensor, sequences: int) -> Tensor:
        """[S, B, the queries', keys' and values' heads, D]."""
        projected = self.linear(hidden_states, self.qkv, gather_over=self.groups.tp)
        if self.config.qkv_bias:
            projected = projected + self.qkv_bias
        return projected.view(-1, sequences, sum(self.local_heads), self.config.head_dim)


class GQACache(KVCache):
    """Each slot is a key and then a value."""

    def __init__(self, module: GQA, sequences: int) -> None:
        self.module = module
        self.slots = module.out.new_zeros(sequences, module.local_heads[1], 0, 2 * module.config.head_dim)

    def __call__(self, hidden_states: Tensor, span: Span) -> Tensor:
        q, k, v = map(span.fold, self.module.project(hidden_states, 1))
        q, k = self.module.position(q, k, span.positions)
        return self.module.output(span.unfold(self.attend(q, torch.cat([k, v], dim=-1), span)))

    def attend(self, q: Tensor, entries: Tensor, span: Span) -> Tensor:
        """Over the cache and the new `entries`, which it takes in."""
        self.write(entries, span)
        if span.first is None:
            k, v = self.slots.chunk(2, dim=-1)
            return attend_step(q[0], k, v, span.positions[0], q.shape[-1] ** -0.5).unsqueeze(0)
        return attend_chunk(q, *self.up_to(span.first + len(q)).chunk(2, dim=-1))
