"""A decoder with Attention Residuals (Kimi Team, arXiv 2603.15031) or plain ones, as attnres-train trains it.

Modules have the names of Kimi Linear's tensors. Shapes: B sequences, S new positions, H hidden.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear as project
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.integrations import use_experts_implementation
from transformers.modeling_layers import GenericForSequenceClassification, GradientCheckpointingLayer
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from .attention_attnres import GQA, MLA, Rope, SoftmaxAttention
from .configuration_attnres import AttnResConfig
from .kda_attnres import KDA
from .layers_attnres import DepthVector, RMSNorm, Router, linear, make_mlp, read, situ
from .masks_attnres import CACHE, masks_by_layer_type, packed_starts, positions_from
from .registration_attnres import register

register()
_ATTENTION = {"gqa": GQA, "swa": GQA, "mla": MLA, "kda": KDA}


# transformers offers its grouped kernels only if this decorator stands in the model's own file.
@use_experts_implementation
class Experts(nn.Module):
    """All routed experts' matrices, stacked. Files hold them one by one."""

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__()
        self.num_experts = config.num_experts
        self.config = config
        hidden = getattr(config, "routed_expert_hidden_size", None) or config.hidden_size
        width = config.moe_intermediate_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, hidden, width))
        self.act_fn = nn.SiLU()

    def _apply_gate(self, gate_up: Tensor) -> Any:
        """The activation, which the grouped kernels call too."""
        gate, up = gate_up.chunk(2, dim=-1)
        return situ(gate, up, self.config) if self.config.hidden_act == "situ" else self.act_fn(gate) * up

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """This loop runs only under `experts_implementation="eager"`."""
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            token, slot = torch.where(top_k_index == expert)
            inner = self._apply_gate(project(hidden_states[token], self.gate_up_proj[expert]))
            total.index_add_(
                0, token, project(inner, self.down_proj[expert]).float() * top_k_weights[token, slot, None]
            )
        return total.to(hidden_states.dtype)


class MoE(nn.Module):
    """The routed experts, and the shared one."""

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__()
        shared_width = config.num_shared_experts * config.moe_intermediate_size
        self.gate = Router(config)
        self.experts = Experts(config)
        self.shared_experts = make_mlp(config, shared_width) if shared_width else None

    def forward(self, hidden_states: Tensor) -> Any:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        _, weights, choices = self.gate(tokens)
        if self.shared_experts is None:
            return self.experts(tokens, choices, weights).view(hidden_states.shape)
        shared = self.shared_experts(tokens)  # first, since an engine's experts may overwrite their input
        return (self.experts(tokens, choices, weights) + shared).view(hidden_states.shape)


class LatentMoE(MoE):
    """The routed experts work on a narrower projection of the input, which the router reads whole."""

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__(config)
        latent = config.routed_expert_hidden_size
        self.routed_expert_down_proj = linear(config.hidden_size, latent)
        self.routed_expert_norm = RMSNorm(latent, config.rms_norm_eps) if config.latent_moe_use_norm else nn.Identity()
        self.routed_expert_up_proj = linear(latent, config.hidden_size)

    def forward(self, hidden_states: Tensor) -> Any:
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        _, weights, choices = self.gate(tokens)
        routed = self.experts(self.routed_expert_down_proj(tokens), choices, weights)
        output = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        if self.shared_experts is not None:
            output = output + self.shared_experts(tokens)
        return output.view(hidden_states.shape)


class AttnResLayer(GradientCheckpointingLayer):  # type: ignore[misc]
    """Attention and an MLP, each with its read over depth."""

    def __init__(self, config: AttnResConfig, layer: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.eps = config.rms_norm_eps
        size = config.sublayers_per_block()
        self.attends = bool(size)
        self.attention_opens_block, self.mlp_opens_block = (size and (2 * layer + i) % size == 0 for i in (0, 1))
        self.self_attn = _ATTENTION[config.attention_kind(layer)](config, layer)
        self.is_dense = layer < config.first_k_dense_replace
        if self.is_dense:
            self.mlp = make_mlp(config, config.intermediate_size)
        else:
            self.block_sparse_moe = (LatentMoE if hasattr(config, "routed_expert_hidden_size") else MoE)(config)
        self.input_layernorm = RMSNorm(hidden, config.pre_norm_eps(2 * layer))
        self.post_attention_layernorm = RMSNorm(hidden, config.pre_norm_eps(2 * layer + 1))
        if self.attends:
            self.self_attention_res_proj = DepthVector(1, hidden)
            self.self_attention_res_norm = DepthVector(hidden)
            self.mlp_res_proj = DepthVector(1, hidden)
            self.mlp_res_norm = DepthVector(hidden)

    def forward(self, *sources: Tensor, **kwargs: Any) -> tuple[Tensor, ...]:
        """Returns the first read, and then the sources after this layer.

        The sources are the embedding and each block's sum so far. Plain residuals have one: the stream.
        """
        first = sources[0]
        if self.attends:
            first = read(sources, self.self_attention_res_proj, self.self_attention_res_norm, self.eps)
        output, _ = self.self_attn(self.input_layernorm(first), **kwargs)
        sources = _written(sources, output, self.attention_opens_block)
        second = read(sources, self.mlp_res_proj, self.mlp_res_norm, self.eps) if self.attends else sources[0]
        mlp = self.mlp if self.is_dense else self.block_sparse_moe
        return first, *_written(sources, mlp(self.post_attention_layernorm(second)), self.mlp_opens_block)


def _written(sources: tuple[Tensor, ...], output: Tensor, opens_block: Any) -> tuple[Tensor, ...]:
    if opens_block:  # under autocast, the sum keeps the embedding's precision, as a plain stream does
        return *sources, output.to(sources[0].dtype)
    return *sources[:-1], sources[-1] + output


class AttnResPreTrainedModel(PreTrainedModel):  # type: ignore[misc]
    """What transformers needs to know of all the models."""

    config_class = AttnResConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _is_stateful = True  # KDA's state cannot be cut back, as assisted generation would need
    _no_split_modules: ClassVar = ["AttnResLayer"]
    _skip_keys_device_placement: ClassVar = [CACHE]
    _keep_in_fp32_modules_strict: ClassVar = ["e_score_correction_bias", "A_log", "dt_bias"]
    _can_record_outputs: ClassVar = {
        "attentions": OutputRecorder(SoftmaxAttention, index=1),
        "router_logits": OutputRecorder(Router, index=0),
    }

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """Refuses a folder that lacks tensors or has too many, where transformers would only warn."""
        model, found = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        for kind in ("missing", "unexpected"):
            if names := set(found[f"{kind}_keys"]) - {"score.weight"}:  # a reward model's head starts afresh
                raise ValueError(f"The weights do not fit config.json: {min(names)} is {kind}. Export the model again.")
        return (model, found) if output_loading_info else model

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, Rope):  # `from_pretrained` leaves such a buffer empty
            init.copy_(module.steps, torch.tensor(module.initial_steps))
        elif isinstance(module, DepthVector):
            init.constant_(module.weight, float(module.weight.ndim == 1))
        elif isinstance(module, Experts | Router):
            for weight in module.parameters():
                init.normal_(weight, std=self.config.initializer_range)


class AttnResModel(AttnResPreTrainedModel):
    """The model without its head. A layer's hidden state is what its attention reads, ahead of the norm."""

    _keys_to_ignore_on_load_unexpected: ClassVar = ["lm_head.weight"]

    def __init__(self, config: AttnResConfig) -> None:
        super().__init__(config)
        hidden = config.hidden_size
        self.kinds = [config.attention_kind(layer) for layer in range(config.num_hidden_layers)]
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.layers = nn.ModuleList(AttnResLayer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = RMSNorm(hidden, config.pre_norm_eps(2 * config.num_hidden_layers))
        self.ropes = nn.ModuleDict()
        for kind in sorted({"gqa", "swa"} & set(self.kinds)):
            self.ropes[kind] = Rope(config, getattr(config, f"{kind}_config")["head_dim"])
        if "mla" in self.kinds and not config.mla_use_nope:
            self.ropes["mla"] = Rope(config, config.qk_rope_head_dim)
        self.attends = bool(config.sublayers_per_block())
        if self.attends:
            self.output_attn_res_proj = DepthVector(1, hidden)
            self.output_attn_res_norm = DepthVector(hidden)
        self.post_init()

    @capture_outputs  # type: ignore[untyped-decorator]
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """With KDA layers, padding may come before or after a sequence's tokens, but not between them."""
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        if kwargs.get("is_causal") is False:
            raise ValueError("This model is causal, and cannot run with is_causal=False.")
        if any(type(layer).__name__ == "PPMissingLayer" for layer in self.layers):
            raise ValueError("The engine's pipeline would drop the earlier blocks. Use tensor parallelism instead.")
        embedded = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if use_cache is None:
            use_cache = getattr(config, "use_cache", True) and not self.training
        if self.training and self.layers[0].gradient_checkpointing and torch.is_grad_enabled():
            cache = None  # a repeated pass would write to it twice
        elif cache is None and use_cache:
            cache = DynamicCache(config=config)

        starts = None
        if position_ids is None:
            position_ids = torch.arange(embedded.shape[1], device=embedded.device)[None] + self._cached_positions(cache)
        elif cache is None or not torch.compiler.is_compiling():  # compiled generation has no packed samples
            starts = packed_starts(config, embedded, attention_mask, position_ids)
        rotations = {kind: rope(position_ids) for kind, rope in self.ropes.items()}
        for_kda: dict[str, Any] = {}
        if starts is not None:
            if self._cached_positions(cache):
                raise ValueError("Packed samples, whose position_ids restart, cannot follow a cache.")
            cache = attention_mask = None
            position_ids = positions_from(starts)
            for_kda["sample_starts"] = [row.nonzero().flatten().tolist()[1:] for row in starts]
        masks = masks_by_layer_type(config, embedded, attention_mask, cache, None if starts is None else position_ids)

        kept = self._kept_hidden_states(kwargs.pop("output_hidden_states", None))
        hidden_states = []
        sources = [embedded]
        for number, (layer, kind) in enumerate(zip(self.layers, self.kinds, strict=True)):
            own = for_kda if kind == "kda" else {"position_embeddings": rotations.get(kind)}
            mask = masks[config.layer_types[number]]
            first, *sources = layer(
                *sources, attention_mask=mask, position_ids=position_ids, cache=cache, **own, **kwargs
            )
            hidden_states.append(first if number in kept else None)
        last = sources[0]
        if self.attends:
            last = read(sources, self.output_attn_res_proj, self.output_attn_res_norm, config.rms_norm_eps)
        last = self.norm(last)
        hidden_states.append(last if len(self.layers) in kept else None)
        return MoeModelOutputWithPast(
            last_hidden_state=last, hidden_states=tuple(hidden_states) if kept else None, **{CACHE: cache}
        )

    def _kept_hidden_states(self, wanted: bool | int | list[int] | None) -> list[int]:
        """`output_hidden_states` is a flag, an index or a list of indices."""
        count = len(self.layers) + 1
        wanted = self.config.output_hidden_states if wanted is None else wanted
        if isinstance(wanted, bool):
            return list(range(count)) if wanted else []
        return [index + count if index < 0 else index for index in ([wanted] if isinstance(wanted, int) else wanted)]

    def _cached_positions(self, cache: Any) -> Any:
        """Only softmax attention counts positions, and only it needs them."""
        layers = [layer for layer, kind in enumerate(self.kinds) if kind != "kda"]
        return cache.get_seq_length(layers[0]) if cache is not None and layers else 0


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
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=past_key_values if cache is None else cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        logits = self.lm_head(_kept_positions(outputs.last_hidden_state, logits_to_keep))
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        passed_on = {name: getattr(outputs, name) for name in (CACHE, "hidden_states", "attentions", "router_logits")}
        return MoeCausalLMOutputWithPast(loss=loss, logits=logits, **passed_on)


def _kept_positions(hidden_states: Tensor, kept: int | Tensor) -> Tensor:
    """`kept` is a count from the end, positions for all rows or for each, or a mask."""
    if isinstance(kept, int):
        return hidden_states[:, -kept:]
    if kept.ndim == 1:
        return hidden_states[:, kept]
    return hidden_states[kept] if kept.dtype == torch.bool else hidden_states.take_along_dim(kept[..., None], dim=1)


class AttnResForSequenceClassification(GenericForSequenceClassification, AttnResPreTrainedModel):  # type: ignore[misc]
    """Scores a sequence at its last token, as a reward model does."""

    def __init__(self, config: AttnResConfig) -> None:
        # The generic class would ask AutoModel for the body, and so ask the user to trust this code again.
        PreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.model = AttnResModel(config)
        self.score = linear(config.hidden_size, config.num_labels)
        self.post_init()
