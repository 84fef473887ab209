"""Softmax attention, on transformers' attention interface. Shapes: B sequences, S new positions, N heads, D head width.

vLLM reads the source of each `forward`. It looks for one call of a function from ALL_ATTENTION_FUNCTIONS, and in MLA
for one method that expands the latent.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import ROPE_INIT_FUNCTIONS, LlamaConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .configuration_attnres import AttnResConfig
from .layers_attnres import RMSNorm, linear

_LATENT_EPS = 1e-6
_TURN = 2**40  # a whole turn, in the fixed point of the rotary angles
_WITH_EQUAL_HEADS = ("vllm", "sglang")  # their KV caches have config.head_dim and num_key_value_heads in every layer

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each [B, 1, S, D/2]


class Rope(nn.Module):
    """The angles of rotary positions. As integers they stay exact at any position, on any device and in any dtype."""

    steps: Tensor

    def __init__(self, config: AttnResConfig, width: int) -> None:
        super().__init__()
        self.amplitude = 1.0
        frequencies = config.rope_base ** (-torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
        if scaling := getattr(config, "rope_extension", None):
            length = int(scaling["factor"] * scaling.get("original_max_position_embeddings", 1))
            parameters = scaling | {"rope_theta": config.rope_base}
            like = LlamaConfig(head_dim=width, max_position_embeddings=length, rope_parameters=parameters)
            with torch.device("cpu"):
                frequencies, self.amplitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](like)
        self.initial_steps = [round(frequency / math.tau * _TURN) for frequency in frequencies.tolist()]
        self.register_buffer("steps", torch.tensor(self.initial_steps), persistent=False)

    def forward(self, positions: Tensor) -> Rotation:
        phases = positions[:, None, :, None] * self.steps.to(positions.device) % _TURN
        angles = phases.float() * (math.tau / _TURN)
        return self.amplitude * angles.cos(), self.amplitude * angles.sin()


def rotate(heads: Tensor, rotation: Rotation, is_interleaved: bool = False) -> Tensor:
    """Channel i turns with channel i + D/2, or with its neighbour."""
    cos, sin = rotation
    first, second = (heads[..., ::2], heads[..., 1::2]) if is_interleaved else heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def eager_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, scaling: float, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """The only implementation that returns the attention weights."""
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
    logits = q @ k.mT * scaling
    if attention_mask is not None:
        logits = logits + attention_mask
    weights = logits.softmax(-1, dtype=torch.float32).to(v.dtype)
    return (weights @ v).transpose(1, 2), weights


class SoftmaxAttention(nn.Module):
    """What the attention interface reads from a module."""

    is_causal = True

    def __init__(self, config: AttnResConfig, layer: int, key_heads: int, scaling: float) -> None:
        super().__init__()
        self.config = config
        self.layer_idx = layer
        self.key_heads = key_heads
        self.num_key_value_groups = config.num_attention_heads // key_heads
        self.scaling = scaling

    def fitted(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gives the heads the one shape that an engine has for all layers. Channels of zeros change no result."""
        if self.config._attn_implementation not in _WITH_EQUAL_HEADS:
            return q, k, v
        copies = self.config.num_key_value_heads // self.key_heads
        if copies > 1:
            k = k.repeat_interleave(copies, dim=1)
            v = v.repeat_interleave(copies, dim=1)
        width = self.config.head_dim
        return pad(q, (0, width - q.shape[-1])), pad(k, (0, width - k.shape[-1])), pad(v, (0, width - v.shape[-1]))


def _joined(mixed: Tensor, q: Tensor, width: int) -> Tensor:
    """Returns [B, S, N x width], from whichever shape and padding the implementation gave."""
    return mixed.reshape(q.shape[0], q.shape[2], q.shape[1], -1)[..., :width].flatten(2)


class GQA(SoftmaxAttention):
    """Grouped-query attention. With `sliding_attention` as its layer's type, it sees only a window."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        own = getattr(config, f"{config.attention_kind(layer)}_config")
        super().__init__(config, layer, own["num_key_value_heads"], own["head_dim"] ** -0.5)
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.sliding_window = config.sliding_window if config.attention_kind(layer) == "swa" else None
        self.head_dim = own["head_dim"]
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(hidden, count * self.head_dim, bias=own["qkv_bias"])
            for count in (heads, self.key_heads, self.key_heads)
        )
        self.o_proj = nn.Linear(heads * self.head_dim, hidden, bias=own["out_bias"])
        self.q_norm, self.k_norm = (
            RMSNorm(self.head_dim, config.rms_norm_eps) if own["qk_norm"] else nn.Identity() for _ in "qk"
        )

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        by_head = (*hidden_states.shape[:2], -1, self.head_dim)
        q = self.q_norm(self.q_proj(hidden_states).view(by_head)).transpose(1, 2)
        k = self.k_norm(self.k_proj(hidden_states).view(by_head)).transpose(1, 2)
        v = self.v_proj(hidden_states).view(by_head).transpose(1, 2)
        q = rotate(q, position_embeddings)
        k = rotate(k, position_embeddings)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
        q, k, v = self.fitted(q, k, v)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        mixed, weights = attend(
            self, q, k, v, attention_mask, scaling=self.scaling, sliding_window=self.sliding_window, **kwargs
        )
        return self.o_proj(_joined(mixed, q, self.head_dim)), weights


class MLA(SoftmaxAttention):
    """Multi-head latent attention. The cache holds the latent and the key part that all heads share."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        hidden, heads = config.hidden_size, config.num_attention_heads
        key_width = config.qk_nope_head_dim + config.qk_rope_head_dim
        super().__init__(config, layer, heads, _mla_logit_factor(config) * key_width**-0.5)
        self.is_rotary = not config.mla_use_nope
        self.q_rank = config.q_lora_rank
        self.rank = config.latent_rank()
        self.own = config.qk_nope_head_dim
        self.shared = config.qk_rope_head_dim
        if self.q_rank:
            self.q_a_proj = linear(hidden, self.q_rank)
            self.q_a_layernorm = RMSNorm(self.q_rank, _LATENT_EPS)
            self.q_b_proj = linear(self.q_rank, heads * key_width)
        else:
            self.q_proj = linear(hidden, heads * key_width)
        self.kv_a_proj_with_mqa = linear(hidden, self.rank + self.shared)
        self.kv_a_layernorm = RMSNorm(self.rank, _LATENT_EPS)
        self.kv_b_proj = linear(self.rank, heads * 2 * self.own)
        self.o_proj = linear(heads * self.own, hidden)
        self.g_proj = linear(hidden, heads * self.own) if getattr(config, "mla_use_output_gate", False) else None

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if self.q_rank:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
        else:
            q = self.q_proj(hidden_states)
        q = q.unflatten(-1, (-1, self.own + self.shared)).transpose(1, 2)
        latent, shared_k = self.kv_a_proj_with_mqa(hidden_states).split([self.rank, self.shared], dim=-1)
        latent = self.kv_a_layernorm(latent).unsqueeze(1)
        shared_k = shared_k.unsqueeze(1)
        if self.is_rotary:
            shared_q = rotate(q[..., self.own :], position_embeddings, self.config.rope_interleave)
            shared_k = rotate(shared_k, position_embeddings, self.config.rope_interleave)
            q = torch.cat([q[..., : self.own], shared_q], dim=-1)
        if cache is not None:
            latent, shared_k = cache.update(latent, shared_k, self.layer_idx, kwargs=kwargs)
        k, v = self.expand(latent, shared_k)
        q, k, v = self.fitted(q, k, v)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        mixed, weights = attend(self, q, k, v, attention_mask, scaling=self.scaling, **kwargs)
        mixed = _joined(mixed, q, self.own)
        if self.g_proj is not None:
            mixed = mixed * self.g_proj(hidden_states).sigmoid()
        return self.o_proj(mixed), weights

    def expand(self, latent: Tensor, shared_k: Tensor) -> tuple[Tensor, Tensor]:
        """Returns every head's keys and values."""
        both = self.kv_b_proj(latent.squeeze(1)).unflatten(-1, (-1, 2 * self.own)).transpose(1, 2)
        k, v = both.chunk(2, dim=-1)
        return torch.cat([k, shared_k.expand(-1, k.shape[1], -1, -1)], dim=-1), v


def _mla_logit_factor(config: AttnResConfig) -> float:
    scaling = None if config.mla_use_nope else getattr(config, "rope_extension", None)
    return float(1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(scaling["factor"])) ** 2 if scaling else 1.0
