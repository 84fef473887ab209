"""A decoder with Attention Residuals (Kimi Team, arXiv 2603.15031) or plain ones, as attnres-train trains it.

Modules have the names of Kimi Linear's tensors. Shapes: B sequences, S new positions, H hidden.
"""

from dataclasses import fields
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, rms_norm, silu
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .attention_attnres import GQA, KDA, MLA, Context, RMSNorm, linear
from .configuration_attnres import AttnResConfig

# Releases of transformers differ in what they call it.
_CACHE = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"


class MLP(nn.Module):
    """A SwiGLU network."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(hidden, width)
        self.up_proj = linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def forward(self, hidden_states: Tensor) -> Any:
        return self.down_proj(silu(self.gate_proj(hidden_states)) * self.up_proj(hidden_states))


class Expert(nn.Module):
    """A SwiGLU network, with the names of a routed expert's matrices."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.w1 = linear(hidden, width)
        self.w3 = linear(hidden, width)
        self.w2 = linear(width, hidden)

    def forward(self, hidden_states: Tensor) -> Any:
        return self.w2(silu(self.w1(hidden_states)) * self.w3(hidden_states))


class Router(nn.Module):
    """Picks each token's experts."""

    e_score_correction_bias: Tensor

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__()
        self.top_k = config.num_experts_per_token
        self.scale = config.routed_scaling_factor
        self.weight = nn.Parameter(torch.zeros(config.num_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.num_experts, dtype=torch.float32))

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their weights. The bias steers the choice alone."""
        logits = hidden_states.float() @ self.weight.float().T
        choices = (logits.sigmoid() + self.e_score_correction_bias).topk(self.top_k, dim=-1).indices
        return choices, logsigmoid(logits.gather(-1, choices)).softmax(-1) * self.scale


class MoE(nn.Module):
    """The routed experts, and the shared one."""

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_intermediate_size
        self.gate = Router(config)
        self.experts = nn.ModuleList(Expert(hidden, width) for _ in range(config.num_experts))
        self.shared_experts = MLP(hidden, config.num_shared_experts * width) if config.num_shared_experts else None

    def forward(self, hidden_states: Tensor) -> Tensor:
        tokens = hidden_states.flatten(0, 1)
        choices, weights = self.gate(tokens)
        total: Tensor = self.shared_experts(tokens).float() if self.shared_experts else torch.zeros_like(tokens).float()
        for expert in choices.unique().tolist():
            token, slot = torch.where(choices == expert)
            total.index_add_(0, token, self.experts[expert](tokens[token]) * weights[token, slot, None])
        return total.to(hidden_states.dtype).view_as(hidden_states)


def read(sources: list[Tensor], query: nn.Linear, key_norm: RMSNorm) -> Tensor:
    """The softmax mix of the sources, each [B, S, H]."""
    values = torch.stack([source.to(query.weight.device) for source in sources]).float()
    folded = query.weight[0].float() * key_norm.weight.float()
    weights = (rms_norm(values, folded.shape, eps=key_norm.eps) @ folded).softmax(0)
    return (weights.unsqueeze(-1) * values).sum(0).to(sources[0].dtype)


class AttnResLayer(nn.Module):
    """Attention and an MLP, each with its read over depth."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.layer = layer
        self.block_size = config.sublayers_per_block()
        self.self_attn = {"gqa": GQA, "swa": GQA, "mla": MLA, "kda": KDA}[config.attention_kind(layer)](config, layer)
        self.is_dense = layer < config.first_k_dense_replace
        if self.is_dense:
            self.mlp = MLP(hidden, config.intermediate_size)
        else:
            self.block_sparse_moe = MoE(config)
        self.input_layernorm = RMSNorm(hidden, eps)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        if self.block_size:
            self.self_attention_res_proj = linear(hidden, 1)
            self.self_attention_res_norm = RMSNorm(hidden, eps)
            self.mlp_res_proj = linear(hidden, 1)
            self.mlp_res_norm = RMSNorm(hidden, eps)

    def forward(self, sources: list[Tensor], context: Context) -> list[Tensor]:
        """The sources are the embedding and each block's sum so far. Plain residuals have one: the stream."""
        hidden_states = (
            read(sources, self.self_attention_res_proj, self.self_attention_res_norm) if self.block_size else sources[0]
        )
        sources = self._write(sources, self.self_attn(self.input_layernorm(hidden_states), context), 2 * self.layer)
        hidden_states = read(sources, self.mlp_res_proj, self.mlp_res_norm) if self.block_size else sources[0]
        mlp = self.mlp if self.is_dense else self.block_sparse_moe
        return self._write(sources, mlp(self.post_attention_layernorm(hidden_states)), 2 * self.layer + 1)

    def _write(self, sources: list[Tensor], output: Tensor, sublayer: int) -> list[Tensor]:
        if self.block_size and sublayer % self.block_size == 0:
            return [*sources, output]
        return [*sources[:-1], sources[-1] + output]


class AttnResDecoder(nn.Module):
    """The model without its head."""

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.layers = nn.ModuleList(AttnResLayer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(hidden, eps)
        self.attends = bool(config.sublayers_per_block())
        if self.attends:
            self.output_attn_res_proj = linear(hidden, 1)
            self.output_attn_res_norm = RMSNorm(hidden, eps)

    def forward(self, embedded: Tensor, context: Context) -> Any:
        sources = [embedded]
        for layer in self.layers:
            sources = layer(sources, context)
        hidden_states = (
            read(sources, self.output_attn_res_proj, self.output_attn_res_norm) if self.attends else sources[0]
        )
        return self.norm(hidden_states)


class AttnResForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """The model with its head, for `generate` and for the loss."""

    config_class = AttnResConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _is_stateful = True  # KDA's state cannot be cut back, as assisted generation would need
    _no_split_modules: ClassVar = ["AttnResLayer"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    _keep_in_fp32_modules_strict: ClassVar = ["e_score_correction_bias", "A_log", "dt_bias"]

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__(config)
        self.model = AttnResDecoder(config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Refuses a folder that lacks tensors or has too many, where transformers would only warn."""
        model, found = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        for kind in ("missing", "unexpected"):
            if names := found[f"{kind}_keys"]:
                raise ValueError(f"The weights do not fit config.json: {min(names)} is {kind}. Export the model again.")
        return (model, found) if output_loading_info else model

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> Any:
        """Padding may come before or after a sequence's tokens, but not between them."""
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            raise ValueError("attention_mask must be [sequences, positions]. Static caches are not supported.")
        for output in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if kwargs.get(output) or getattr(self.config, output, False):
                raise ValueError(f"This model does not offer {output}. Use a forward hook.")
        embedded = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            position_ids = torch.arange(embedded.shape[1]).unsqueeze(0) + self._cached_positions(cache)
        is_token = None if attention_mask is None or attention_mask.all() else attention_mask.bool()

        context = Context(position_ids, is_token, cache)
        if any(starts := _sample_starts(context, embedded)):
            if self._cached_positions(cache):
                raise ValueError("Packed samples, whose position_ids restart, cannot follow a cache.")
            cache = None
            hidden_states = self._run_packed(embedded, context, starts)
        else:
            hidden_states = self.model(embedded, context)
        logits = self.lm_head(hidden_states[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{_CACHE: cache})

    def _run_packed(self, embedded: Tensor, context: Context, starts: list[list[int]]) -> Tensor:
        """Each sample by itself, which is right for every kind of attention."""
        positions = context.positions.expand(len(embedded), -1)
        rows = []
        for row, own in enumerate(starts):
            samples = []
            for first, stop in pairwise([0, *own, embedded.shape[1]]):
                box = slice(row, row + 1), slice(first, stop)
                is_token = None if context.is_token is None else context.is_token[box]
                samples.append(self.model(embedded[box], Context(positions[box], is_token, None)))
            rows.append(torch.cat(samples, dim=1))
        return torch.cat(rows)

    def _cached_positions(self, cache: Any) -> int:
        """Only softmax attention counts positions, and only it needs them."""
        layers = [layer for layer, kind in enumerate(self.config.layer_types) if kind != "linear_attention"]
        return int(cache.get_seq_length(layers[0])) if cache is not None and layers else 0


def _sample_starts(context: Context, embedded: Tensor) -> list[list[int]]:
    """For each row, the tokens at which its positions begin again."""
    restarts = (context.positions.diff(dim=1) <= 0).expand(len(embedded), -1)
    if context.is_token is not None:
        is_token = context.is_token[:, -embedded.shape[1] :].to(restarts.device)
        restarts = restarts & is_token[:, 1:] & is_token[:, :-1]
    return [(row.nonzero().flatten() + 1).tolist() for row in restarts]
