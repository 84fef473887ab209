"""Each kind of attention. Shapes: B sequences, S new positions, K those and the cached ones, N heads, D head width."""

import inspect
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, rms_norm, scaled_dot_product_attention, silu, softplus
from transformers import ROPE_INIT_FUNCTIONS, LlamaConfig

from .configuration_attnres import AttnResConfig

_LATENT_EPS = 1e-6


class Context(NamedTuple):
    """What every attention layer of one pass needs beside its input."""

    positions: Tensor  # [B or 1, S]
    is_token: Tensor | None  # [B, K], false at padding; None if there is none
    cache: Any


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class RMSNorm(nn.Module):
    """Computed in float32."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states.float(), self.weight.shape, self.weight.float(), self.eps).to(hidden_states.dtype)


class Rope:
    """Rotary positions. Channel i turns with channel i + D/2, or with its neighbour."""

    def __init__(self, config: AttnResConfig, width: int, is_interleaved: bool = False) -> None:
        self.is_interleaved = is_interleaved
        self.amplitude = 1.0
        self.mla_logit_factor = 1.0
        # The angles need float64, which not every device has.
        self.frequencies = config.rope_base ** (-torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
        if scaling := getattr(config, "rope_extension", None):
            length = int(scaling["factor"] * scaling.get("original_max_position_embeddings", 1))
            parameters = scaling | {"rope_theta": config.rope_base}
            like = LlamaConfig(head_dim=width, max_position_embeddings=length, rope_parameters=parameters)
            with torch.device("cpu"):
                frequencies, self.amplitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](like)
            self.frequencies = frequencies.double()
            self.mla_logit_factor = (1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(scaling["factor"])) ** 2

    def __call__(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = positions.cpu()[:, None, :, None] * self.frequencies
        cos, sin = ((self.amplitude * part).float().to(heads.device) for part in (angles.cos(), angles.sin()))
        first, second = (heads[..., ::2], heads[..., 1::2]) if self.is_interleaved else heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


class GQA(nn.Module):
    """Grouped-query attention. With `sliding_attention` as its layer's type, it sees only a window."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        super().__init__()
        own = getattr(config, f"{config.attention_kind(layer)}_config")
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.window = config.sliding_window if config.attention_kind(layer) == "swa" else None
        self.layer = layer
        self.width = own["head_dim"]
        self.rope = Rope(config, self.width)
        self.q_proj, self.k_proj, self.v_proj = (
            nn.Linear(hidden, count * self.width, bias=own["qkv_bias"])
            for count in (heads, own["num_key_value_heads"], own["num_key_value_heads"])
        )
        self.o_proj = nn.Linear(heads * self.width, hidden, bias=own["out_bias"])
        self.q_norm, self.k_norm = (
            RMSNorm(self.width, config.rms_norm_eps) if own["qk_norm"] else nn.Identity() for _ in "qk"
        )

    def forward(self, hidden_states: Tensor, context: Context) -> Any:
        q, k, v = (_by_head(project(hidden_states), self.width) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = (self.rope(part, context.positions) for part in (self.q_norm(q), self.k_norm(k)))
        if context.cache is not None:
            k, v = context.cache.update(k, v, self.layer)
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], dim=1) for part in (k, v))
        return self.o_proj(_attend(q, k, v, context.is_token, self.window))


class MLA(nn.Module):
    """The cache holds the latent and the key part that all heads share."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.layer = layer
        self.rope = None if config.mla_use_nope else Rope(config, config.qk_rope_head_dim, config.rope_interleave)
        self.q_rank = config.q_lora_rank
        self.rank = config.kv_lora_rank
        self.own = config.qk_nope_head_dim
        self.shared = config.qk_rope_head_dim
        if self.q_rank:
            self.q_a_proj = linear(hidden, self.q_rank)
            self.q_a_layernorm = RMSNorm(self.q_rank, _LATENT_EPS)
            self.q_b_proj = linear(self.q_rank, heads * (self.own + self.shared))
        else:
            self.q_proj = linear(hidden, heads * (self.own + self.shared))
        self.kv_a_proj_with_mqa = linear(hidden, self.rank + self.shared)
        self.kv_a_layernorm = RMSNorm(self.rank, _LATENT_EPS)
        self.kv_b_proj = linear(self.rank, heads * 2 * self.own)
        self.o_proj = linear(heads * self.own, hidden)

    def forward(self, hidden_states: Tensor, context: Context) -> Any:
        q = (
            self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
            if self.q_rank
            else self.q_proj(hidden_states)
        )
        if self.rope:
            q = q * self.rope.mla_logit_factor
        q, shared_q = _by_head(q, self.own + self.shared).split([self.own, self.shared], dim=-1)
        latent, shared_k = self.kv_a_proj_with_mqa(hidden_states).unsqueeze(1).split([self.rank, self.shared], dim=-1)
        latent = self.kv_a_layernorm(latent)
        if self.rope:
            shared_q, shared_k = (self.rope(part, context.positions) for part in (shared_q, shared_k))
        if context.cache is not None:
            latent, shared_k = context.cache.update(latent, shared_k, self.layer)
        k, v = _by_head(self.kv_b_proj(latent.squeeze(1)), 2 * self.own).chunk(2, dim=-1)
        q = torch.cat([q, shared_q], dim=-1)
        k = torch.cat([k, shared_k.expand(-1, k.shape[1], -1, -1)], dim=-1)
        return self.o_proj(_attend(q, k, v, context.is_token))


class KDA(nn.Module):
    """Kimi Delta Attention: linear attention by the gated delta rule."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        super().__init__()
        own, hidden = config.linear_attn_config, config.hidden_size
        self.layer = layer
        self.width = own["head_dim"]
        self.taps = own["short_conv_kernel_size"]
        heads = own["num_heads"]
        channels = own["num_heads"] * self.width
        self.q_proj, self.k_proj, self.v_proj = (linear(hidden, channels) for _ in "qkv")
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (
            nn.Conv1d(channels, channels, self.taps, groups=channels, bias=False) for _ in "qkv"
        )
        self.f_a_proj = linear(hidden, self.width)
        self.f_b_proj = linear(self.width, channels)
        self.g_a_proj = linear(hidden, self.width)
        self.g_b_proj = linear(self.width, channels)
        self.A_log = nn.Parameter(torch.zeros(1, 1, heads, 1))
        self.dt_bias = nn.Parameter(torch.zeros(channels))
        self.b_proj = linear(hidden, heads)
        self.o_proj = linear(channels, hidden)
        self.o_norm = RMSNorm(self.width, config.rms_norm_eps)

    def forward(self, hidden_states: Tensor, context: Context) -> Any:
        cache = context.cache
        by_head = (*hidden_states.shape[:2], -1, self.width)
        if context.is_token is not None:  # zeros leave an empty state empty
            hidden_states = hidden_states * context.is_token[:, -hidden_states.shape[1] :, None]
        has_state = cache is not None and cache.has_previous_state(self.layer)
        decay = (self.f_b_proj(self.f_a_proj(hidden_states)).float() + self.dt_bias).view(by_head)
        mixed, state = _delta_rule(has_state and hidden_states.shape[1] == 1, hidden_states.is_cuda)(
            *(part.reshape(by_head) for part in self._convolved(hidden_states, cache)),
            g=-self.A_log.float().exp() * softplus(decay),
            beta=self.b_proj(hidden_states).sigmoid(),
            initial_state=cache.layers[self.layer].recurrent_states[0] if has_state else None,
            output_final_state=cache is not None,
            use_qk_l2norm_in_kernel=True,
        )
        if cache is not None:
            cache.update_recurrent_state(state.float(), self.layer)
        gate = self.g_b_proj(self.g_a_proj(hidden_states)).view(by_head)
        return self.o_proj((self.o_norm(mixed) * gate.sigmoid()).flatten(2))

    def _convolved(self, hidden_states: Tensor, cache: Any) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [B, S, N x D]."""
        inputs = torch.cat(
            [self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states)], dim=-1
        ).mT
        if cache is not None:  # it puts the earlier inputs in front
            inputs = cache.update_conv_state(inputs, self.layer, conv_kernel_size=self.taps)
        weight = torch.cat([self.q_conv1d.weight, self.k_conv1d.weight, self.v_conv1d.weight])
        outputs = conv1d(pad(inputs, (self.taps - 1, 0)), weight, groups=len(weight))
        return silu(outputs[..., -hidden_states.shape[1] :]).mT.chunk(3, dim=-1)


def _delta_rule(is_one_step: bool, on_gpu: bool) -> Any:
    """That of transformers, which hands over to fla-core if that is installed: in some releases even on a CPU."""
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi  # slow, and only KDA needs it

    function = kimi.recurrent_kimi_delta_attention if is_one_step else kimi.chunk_kimi_delta_attention
    return function if on_gpu else inspect.unwrap(function)


def _by_head(hidden_states: Tensor, width: int) -> Tensor:
    """[B, S, N x D] -> [B, N, S, D]."""
    return hidden_states.view(*hidden_states.shape[:2], -1, width).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, is_token: Tensor | None, window: int | None = None) -> Tensor:
    """[B, N, S or K, D] -> [B, S, N x D]."""
    new = q.shape[2]
    total = k.shape[2]
    visible = None
    if is_token is not None or 1 < new < total or total > (window or total):
        keys = torch.arange(total, device=q.device)
        queries = keys[total - new :, None]
        visible = (keys <= queries) & (keys > queries - (window or total))
        if is_token is not None:  # padding sees itself, since a softmax over nothing is not a number
            visible = visible & is_token[:, None, None, -total:] | (keys == queries)
    mixed = scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None and new > 1)
    return mixed.transpose(1, 2).flatten(2)
