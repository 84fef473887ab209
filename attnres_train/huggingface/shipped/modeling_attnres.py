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
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.utils import can_return_tuple

from .attention_attnres import GQA, KDA, MLA, Context, RMSNorm, linear
from .configuration_attnres import AttnResConfig

# Releases of transformers differ in what they call it.
_CACHE = "cache" if "cache" in {field.name for field in fields(MoeCausalLMOutputWithPast)} else "past_key_values"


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
        self.is_softmax = config.moe_router_activation_func == "softmax"
        self.renormalises = config.moe_renormalize
        self.groups = config.num_expert_group
        self.top_groups = config.topk_group
        self.weight = nn.Parameter(torch.zeros(config.num_experts, config.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(config.num_experts, dtype=torch.float32))

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's logits, its experts and their weights. The bias steers the choice alone."""
        logits = hidden_states.float() @ self.weight.float().T
        log_scores = logits.log_softmax(-1) if self.is_softmax else logsigmoid(logits)
        ranked = (logits.softmax(-1) if self.is_softmax else logits.sigmoid()) + self.e_score_correction_bias
        if self.top_groups < self.groups:
            by_group = ranked.view(len(ranked), self.groups, -1)
            worst = by_group.topk(2).values.sum(-1).topk(self.groups - self.top_groups, largest=False).indices
            ranked = by_group.scatter(1, worst[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(1)
        choices = ranked.topk(self.top_k, dim=-1).indices
        chosen = log_scores.gather(-1, choices)
        return logits, choices, (chosen.softmax(-1) if self.renormalises else chosen.exp()) * self.scale


class MoE(nn.Module):
    """The routed experts, and the shared one."""

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_intermediate_size
        self.gate = Router(config)
        self.experts = nn.ModuleList(Expert(hidden, width) for _ in range(config.num_experts))
        self.shared_experts = MLP(hidden, config.num_shared_experts * width) if config.num_shared_experts else None

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the router's logits [B, S, experts]."""
        tokens = hidden_states.flatten(0, 1)
        logits, choices, weights = self.gate(tokens)
        total: Tensor = self.shared_experts(tokens).float() if self.shared_experts else torch.zeros_like(tokens).float()
        for expert in choices.unique().tolist():
            token, slot = torch.where(choices == expert)
            total.index_add_(0, token, self.experts[expert](tokens[token]) * weights[token, slot, None])
        return total.to(hidden_states.dtype).view_as(hidden_states), logits.view(*hidden_states.shape[:2], -1)


def read(sources: list[Tensor], query: nn.Linear, key_norm: RMSNorm) -> Tensor:
    """The softmax mix of the sources, each [B, S, H]."""
    values = torch.stack([source.to(query.weight.device) for source in sources]).float()
    folded = query.weight[0].float() * key_norm.weight.float()
    weights = (rms_norm(values, folded.shape, eps=key_norm.eps) @ folded).softmax(0)
    return (weights.unsqueeze(-1) * values).sum(0).to(sources[0].dtype)


class AttnResLayer(GradientCheckpointingLayer):  # type: ignore[misc]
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
        self.input_layernorm = RMSNorm(hidden, config.pre_norm_eps(2 * layer))
        self.post_attention_layernorm = RMSNorm(hidden, config.pre_norm_eps(2 * layer + 1))
        if self.block_size:
            self.self_attention_res_proj = linear(hidden, 1)
            self.self_attention_res_norm = RMSNorm(hidden, eps)
            self.mlp_res_proj = linear(hidden, 1)
            self.mlp_res_norm = RMSNorm(hidden, eps)

    def forward(self, *given: Tensor, context: Context) -> tuple[Any, ...]:
        """Returns the first read, the router's logits or None, and the sources after this layer.

        The sources are the embedding and each block's sum so far. Plain residuals have one: the stream.
        """
        sources = list(given)
        first = (
            read(sources, self.self_attention_res_proj, self.self_attention_res_norm) if self.block_size else given[0]
        )
        sources = self._write(sources, self.self_attn(self.input_layernorm(first), context), 2 * self.layer)
        second = read(sources, self.mlp_res_proj, self.mlp_res_norm) if self.block_size else sources[0]
        normed = self.post_attention_layernorm(second)
        output, logits = (self.mlp(normed), None) if self.is_dense else self.block_sparse_moe(normed)
        return first, logits, *self._write(sources, output, 2 * self.layer + 1)

    def _write(self, sources: list[Tensor], output: Tensor, sublayer: int) -> list[Tensor]:
        if self.block_size and sublayer % self.block_size == 0:
            return [*sources, output]
        return [*sources[:-1], sources[-1] + output]


class AttnResPreTrainedModel(PreTrainedModel):  # type: ignore[misc]
    """What transformers needs to know of both models."""

    config_class = AttnResConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _is_stateful = True  # KDA's state cannot be cut back, as assisted generation would need
    _no_split_modules: ClassVar = ["AttnResLayer"]
    _keep_in_fp32_modules_strict: ClassVar = ["e_score_correction_bias", "A_log", "dt_bias"]

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Refuses a folder that lacks tensors or has too many, where transformers would only warn."""
        model, found = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        for kind in ("missing", "unexpected"):
            if names := found[f"{kind}_keys"]:
                raise ValueError(f"The weights do not fit config.json: {min(names)} is {kind}. Export the model again.")
        return (model, found) if output_loading_info else model


class AttnResModel(AttnResPreTrainedModel):
    """The model without its head. A layer's hidden state is what its attention reads, ahead of the norm."""

    _keys_to_ignore_on_load_unexpected: ClassVar = ["lm_head.weight"]

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__(config)
        hidden = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.layers = nn.ModuleList(AttnResLayer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(hidden, config.pre_norm_eps(2 * config.num_hidden_layers))
        self.attends = bool(config.sublayers_per_block())
        if self.attends:
            self.output_attn_res_proj = linear(hidden, 1)
            self.output_attn_res_norm = RMSNorm(hidden, config.rms_norm_eps)
        self.post_init()

    @can_return_tuple  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Padding may come before or after a sequence's tokens, but not between them."""
        if attention_mask is not None and getattr(attention_mask, "ndim", None) != 2:
            raise ValueError("attention_mask must be [sequences, positions]. Static caches are not supported.")
        wanted = {
            name: getattr(self.config, f"output_{name}", False)
            if (given := kwargs.get(f"output_{name}")) is None
            else given
            for name in ("attentions", "hidden_states", "router_logits")
        }
        if wanted["attentions"]:
            raise ValueError("This model does not offer output_attentions. Use a forward hook.")
        embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if self.training and self.is_gradient_checkpointing:  # a repeated pass would write to it twice
            cache = None
        elif cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            position_ids = torch.arange(embedded.shape[1]).unsqueeze(0) + self._cached_positions(cache)
        is_token = None if attention_mask is None or attention_mask.all() else attention_mask.bool()
        context = Context(position_ids, is_token, cache)
        if any(starts := _sample_starts(context, embedded)):
            if self._cached_positions(cache):
                raise ValueError("Packed samples, whose position_ids restart, cannot follow a cache.")
            cache = None
            outputs = self._run_packed(embedded, context, starts, wanted["hidden_states"])
        else:
            outputs = self._run(embedded, context, wanted["hidden_states"])
        count = 1 + len(self.layers) * bool(wanted["hidden_states"])
        return MoeModelOutputWithPast(
            last_hidden_state=outputs[count - 1],
            hidden_states=tuple(outputs[:count]) if wanted["hidden_states"] else None,
            router_logits=tuple(each.flatten(0, 1) for each in outputs[count:]) if wanted["router_logits"] else None,
            **{_CACHE: cache},
        )

    def _run(self, embedded: Tensor, context: Context, keeps_reads: bool) -> list[Tensor]:
        """The layers' hidden states if they are kept, the last one, and the routers' logits: all [B, S, any]."""
        sources = [embedded]
        reads = []
        routed = []
        for layer in self.layers:
            first, logits, *sources = layer(*sources, context=context)
            reads += [first] * keeps_reads
            routed += [] if logits is None else [logits]
        last = read(sources, self.output_attn_res_proj, self.output_attn_res_norm) if self.attends else sources[0]
        return [*reads, self.norm(last), *routed]

    def _run_packed(
        self, embedded: Tensor, context: Context, starts: list[list[int]], keeps_reads: bool
    ) -> list[Tensor]:
        """Each sample by itself, which is right for every kind of attention."""
        positions = context.positions.expand(len(embedded), -1)
        samples = []
        for row, own in enumerate(starts):
            for first, stop in pairwise([0, *own, embedded.shape[1]]):
                box = slice(row, row + 1), slice(first, stop)
                is_token = None if context.is_token is None else context.is_token[box]
                samples.append(self._run(embedded[box], Context(positions[box], is_token, None), keeps_reads))
        return [torch.cat(parts, dim=1).view(*embedded.shape[:2], -1) for parts in zip(*samples, strict=True)]

    def _cached_positions(self, cache: Any) -> int:
        """Only softmax attention counts positions, and only it needs them."""
        layers = [layer for layer, kind in enumerate(self.config.layer_types) if kind != "linear_attention"]
        return int(cache.get_seq_length(layers[0])) if cache is not None and layers else 0


class AttnResForCausalLM(AttnResPreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """The model with its head, for `generate` and for the loss, which has no term for load balancing."""

    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__(config)
        self.model = AttnResModel(config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)
        self.post_init()

    @can_return_tuple  # type: ignore[untyped-decorator]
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
        given = input_ids, attention_mask, position_ids, cache, past_key_values, inputs_embeds, use_cache
        outputs = dict(self.model(*given, **kwargs, return_dict=True))
        logits = self.lm_head(outputs.pop("last_hidden_state")[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return MoeCausalLMOutputWithPast(loss=loss, logits=logits, **outputs)


def _sample_starts(context: Context, embedded: Tensor) -> list[list[int]]:
    """For each row, the tokens at which its positions begin again."""
    restarts = (context.positions.diff(dim=1) <= 0).expand(len(embedded), -1)
    if context.is_token is not None:
        is_token = context.is_token[:, -embedded.shape[1] :].to(restarts.device)
        restarts = restarts & is_token[:, 1:] & is_token[:, :-1]
    return [(row.nonzero().flatten() + 1).tolist() for row in restarts]
