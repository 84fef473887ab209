"""The small modules: norms, MLPs, the router and the read over depth. Shapes: B sequences, S positions, H hidden."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, rms_norm

from .configuration_attnres import AttnResConfig


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class RMSNorm(nn.Module):
    """Computed in float32."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.width = width
        self.eps = eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states.float(), (self.width,), self.weight.float(), self.eps).to(hidden_states.dtype)


class MLP(nn.Module):
    """A SwiGLU network."""

    def __init__(self, config: AttnResConfig, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(config.hidden_size, width)
        self.up_proj = linear(config.hidden_size, width)
        self.down_proj = linear(width, config.hidden_size)
        self.act_fn = nn.SiLU()

    def forward(self, hidden_states: Tensor) -> Any:
        return self.down_proj(self.act_fn(self.gate_proj(hidden_states)) * self.up_proj(hidden_states))


def situ(gate: Tensor, up: Tensor, config: AttnResConfig) -> Tensor:
    """Kimi K3's SiTU-GLU, computed in float32."""
    beta, linear_beta = config.activation_situ_beta, config.activation_situ_linear_beta
    wide_gate, wide_up = gate.float(), up.float()
    if linear_beta is not None:
        wide_up = linear_beta * (wide_up / linear_beta).tanh()
    output: Tensor = beta * (wide_gate / beta).tanh() * wide_gate.sigmoid() * wide_up
    return output.to(gate.dtype)


class SiTUMLP(MLP):
    """The same network with SiTU-GLU."""

    def __init__(self, config: AttnResConfig, width: int) -> None:
        super().__init__(config, width)
        self.config = config

    def forward(self, hidden_states: Tensor) -> Any:
        return self.down_proj(situ(self.gate_proj(hidden_states), self.up_proj(hidden_states), self.config))


def make_mlp(config: AttnResConfig, width: int) -> MLP:
    return SiTUMLP(config, width) if config.hidden_act == "situ" else MLP(config, width)


class Router(nn.Module):
    """Picks each token's experts."""

    e_score_correction_bias: Tensor

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_token
        self.scale = config.routed_scaling_factor
        self.is_softmax = config.moe_router_activation_func == "softmax"
        self.renormalises = config.moe_renormalize
        self.groups = config.num_expert_group
        self.top_groups = config.topk_group
        self.weight = nn.Parameter(torch.zeros(config.num_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.num_experts, dtype=torch.float32))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each token's logits, its experts' weights and those experts. The bias steers the choice alone."""
        # vLLM would replace a router that calls `linear` with one of its own, whose keys are not these.
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            logits = tokens.float() @ self.weight.float().T
        log_scores = logits.log_softmax(-1) if self.is_softmax else logsigmoid(logits)
        ranked = (logits.softmax(-1) if self.is_softmax else logits.sigmoid()) + self.e_score_correction_bias
        if self.top_groups < self.groups:
            by_group = ranked.unflatten(1, (self.groups, -1))
            worst = by_group.topk(2).values.sum(-1).topk(self.groups - self.top_groups, largest=False).indices
            ranked = by_group.scatter(1, worst[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1)
        choices = ranked.topk(self.top_k, dim=-1).indices
        chosen = log_scores.gather(-1, choices)
        return logits, (chosen.softmax(-1) if self.renormalises else chosen.exp()) * self.scale, choices


class DepthVector(nn.Module):
    """A read's query [1, H], or the gain [H] of its keys' norm.

    They are no `nn.Linear` and no RMSNorm, so that LoRA, quantization and the engines' own layers leave them alone.
    """

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, factor: Tensor) -> Tensor:
        return factor * self.weight.float()


def read(sources: Sequence[Tensor], query: nn.Module, key_gain: nn.Module, eps: float) -> Tensor:
    """Returns the softmax mix of the sources, each [B, S, H]. It has no GEMM, which autocast would round."""
    newest = sources[-1]
    values = torch.stack([source.to(newest.device).float() for source in sources])
    folded = query(key_gain(values.new_ones(()))).to(newest.device)
    logits = (values * folded).sum(-1) * (values.square().mean(-1) + eps).rsqrt()
    return (logits.softmax(0).unsqueeze(-1) * values).sum(0).to(sources[0].dtype)
