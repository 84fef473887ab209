"""Kimi Delta Attention. Shapes: B sequences, S new positions, N heads, D head width."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, silu, softplus

from .configuration_attnres import AttnResConfig
from .layers_attnres import RMSNorm, linear


class KDA(nn.Module):
    """Kimi Delta Attention: linear attention by the gated delta rule."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        super().__init__()
        own, hidden = config.linear_attn_config, config.hidden_size
        self.layer_idx = layer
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
        self.lower_bound = own.get("gate_lower_bound")
        self.has_full_rank_gate = own.get("use_full_rank_gate", False)
        if self.has_full_rank_gate:
            self.g_proj = linear(hidden, channels)
        else:
            self.g_a_proj = linear(hidden, self.width)
            self.g_b_proj = linear(self.width, channels)
        self.A_log = nn.Parameter(torch.zeros(1, 1, heads, 1))
        self.dt_bias = nn.Parameter(torch.zeros(channels))
        self.b_proj = linear(hidden, heads)
        self.o_proj = linear(channels, hidden)
        self.o_norm = RMSNorm(self.width, config.rms_norm_eps)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        sample_starts: list[list[int]] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """`attention_mask` is [B, S]. `sample_starts` has each row's positions at which a packed sample begins."""
        if attention_mask is not None:  # zeros leave an empty state empty
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        if sample_starts is None:
            return self._mix(hidden_states, cache), None
        rows = zip(hidden_states.split(1), sample_starts, strict=True)
        samples = [self._mix(sample, None) for row, starts in rows for sample in row.tensor_split(starts, dim=1)]
        return torch.cat(samples, dim=1).view_as(hidden_states), None

    def _mix(self, hidden_states: Tensor, cache: Any) -> Any:
        by_head = (*hidden_states.shape[:2], -1, self.width)
        has_state = cache is not None and cache.has_previous_state(self.layer_idx)
        decay = (self.f_b_proj(self.f_a_proj(hidden_states)).float() + self.dt_bias).view(by_head)
        rate = self.A_log.float().exp()
        mixed, state = _delta_rule(has_state and hidden_states.shape[1] == 1, hidden_states.is_cuda)(
            *(part.reshape(by_head) for part in self._convolved(hidden_states, cache)),
            g=self.lower_bound * (rate * decay).sigmoid() if self.lower_bound else -rate * softplus(decay),
            beta=self.b_proj(hidden_states).sigmoid(),
            initial_state=cache.layers[self.layer_idx].recurrent_states[0] if has_state else None,
            output_final_state=cache is not None,
            use_qk_l2norm_in_kernel=True,
        )
        if cache is not None:
            cache.update_recurrent_state(state.float(), self.layer_idx)
        gate = self.g_proj(hidden_states) if self.has_full_rank_gate else self.g_b_proj(self.g_a_proj(hidden_states))
        return self.o_proj((self.o_norm(mixed) * gate.view(by_head).sigmoid()).flatten(2))

    def _convolved(self, hidden_states: Tensor, cache: Any) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [B, S, N x D]."""
        inputs = torch.cat(
            [self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states)], dim=-1
        ).mT
        if cache is not None:  # it puts the earlier inputs in front
            inputs = cache.update_conv_state(inputs, self.layer_idx, conv_kernel_size=self.taps)
        weight = torch.cat([self.q_conv1d.weight, self.k_conv1d.weight, self.v_conv1d.weight])
        outputs = conv1d(pad(inputs, (self.taps - 1, 0)), weight, groups=len(weight))
        return silu(outputs[..., -hidden_states.shape[1] :]).mT.chunk(3, dim=-1)


def _delta_rule(is_one_step: bool, on_gpu: bool) -> Any:
    """That of transformers, which hands over to fla-core if that is installed: in some releases even on a CPU."""
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi  # slow, and only KDA needs it

    function = kimi.recurrent_kimi_delta_attention if is_one_step else kimi.chunk_kimi_delta_attention
    return function if on_gpu else inspect.unwrap(function)
