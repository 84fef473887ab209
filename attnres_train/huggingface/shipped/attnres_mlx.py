"""A decoder with Attention Residuals for mlx-lm, which loads this file as the folder's `model_file`.

It builds on mlx-lm's layers for Kimi K3. Shapes: B sequences, S new positions, N heads, D head width, H hidden.
"""

from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx_lm.models.base import create_attention_mask, create_ssm_mask, scaled_dot_product_attention
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache
from mlx_lm.models.kimi_k3 import KimiK3DeltaAttention, SiTU
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwiGLU, SwitchGLU

_LATENT_EPS = 1e-6


class ModelArgs(SimpleNamespace):
    """Takes its attributes from config.json, without defaults."""

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> "ModelArgs":
        return cls(**{"attn_res_block_sublayers": None, "attn_res_like_sum": False, "gqa_config": {}} | settings)

    def attention_kind(self, layer: int) -> str:
        if self.layer_types[layer] != "full_attention":
            return {"linear_attention": "kda", "sliding_attention": "swa"}[self.layer_types[layer]]
        return "gqa" if layer + 1 in self.gqa_config.get("layers", ()) else "mla"

    def pre_norm(self, read: int) -> Any:
        """A model that began as PreNorm divides the epsilon by the square of the read's number of sources."""
        sources = 1 + -(-read // self.attn_res_block_sublayers) if self.attn_res_like_sum else 1
        return nn.RMSNorm(self.hidden_size, eps=self.rms_norm_eps / sources**2)


def linear(inputs: int, outputs: int) -> Any:
    return nn.Linear(inputs, outputs, bias=False)


def activation(args: ModelArgs) -> Any:
    """Returns a module that takes the linear factor and then the gate."""
    return SiTU(args.activation_situ_beta, args.activation_situ_linear_beta) if args.hidden_act == "situ" else SwiGLU()


def by_head(hidden_states: Any, width: int) -> Any:
    """[B, S, N x D] -> [B, N, S, D]."""
    return mx.unflatten(hidden_states, -1, (-1, width)).swapaxes(1, 2)


class Rope:
    """Rotary positions, from the periods that the export has worked out."""

    def __init__(self, args: ModelArgs, kind: str, is_interleaved: bool = False) -> None:
        self.periods = mx.array(args.rotary["periods"][kind])
        self.amplitude = args.rotary["amplitude"]
        self.is_interleaved = is_interleaved

    def __call__(self, heads: Any, cache: Any) -> Any:
        offset = 0 if cache is None else cache.offset
        options: dict[str, Any] = {
            "traditional": self.is_interleaved,
            "base": None,
            "scale": 1.0,
            "freqs": self.periods,
        }
        return self.amplitude * mx.fast.rope(heads, heads.shape[-1], offset=offset, **options)


class GQA(nn.Module):  # type: ignore[misc]
    """Grouped-query attention. A sliding window is a matter of its mask and its cache."""

    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        kind = args.attention_kind(layer)
        own = getattr(args, f"{kind}_config")
        self.width = width = own["head_dim"]
        self.rope = Rope(args, kind)
        self.q_proj = nn.Linear(args.hidden_size, args.num_attention_heads * width, bias=own["qkv_bias"])
        self.k_proj = nn.Linear(args.hidden_size, own["num_key_value_heads"] * width, bias=own["qkv_bias"])
        self.v_proj = nn.Linear(args.hidden_size, own["num_key_value_heads"] * width, bias=own["qkv_bias"])
        self.o_proj = nn.Linear(args.num_attention_heads * width, args.hidden_size, bias=own["out_bias"])
        self.q_norm, self.k_norm = (
            nn.RMSNorm(width, args.rms_norm_eps) if own["qk_norm"] else nn.Identity() for _ in "qk"
        )

    def __call__(self, x: Any, mask: Any, cache: Any) -> Any:
        q, k, v = (by_head(project(x), self.width) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = self.rope(self.q_norm(q), cache), self.rope(self.k_norm(k), cache)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        mixed = scaled_dot_product_attention(q, k, v, cache=cache, scale=self.width**-0.5, mask=mask)
        return self.o_proj(mixed.swapaxes(1, 2).flatten(2))


class MLA(nn.Module):  # type: ignore[misc]
    """Multi-head latent attention. The cache holds the latent, and decoding attends to it without expanding it."""

    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        hidden, heads = args.hidden_size, args.num_attention_heads
        self.own, self.shared, self.rank = args.qk_nope_head_dim, args.qk_rope_head_dim, args.kv_lora_rank
        self.scale = args.rotary["mla_logit_factor"] * (self.own + self.shared) ** -0.5
        self.rope = None if args.mla_use_nope else Rope(args, "mla", args.rope_interleave)
        self.q_rank = args.q_lora_rank
        if self.q_rank:
            self.q_a_proj = linear(hidden, self.q_rank)
            self.q_a_layernorm = nn.RMSNorm(self.q_rank, _LATENT_EPS)
            self.q_b_proj = linear(self.q_rank, heads * (self.own + self.shared))
        else:
            self.q_proj = linear(hidden, heads * (self.own + self.shared))
        self.kv_a_proj_with_mqa = linear(hidden, self.rank + self.shared)
        self.kv_a_layernorm = nn.RMSNorm(self.rank, _LATENT_EPS)
        self.k_up = MultiLinear(self.rank, self.own, heads)
        self.v_up = MultiLinear(self.rank, self.own, heads)
        self.o_proj = linear(heads * self.own, hidden)
        self.g_proj = linear(hidden, heads * self.own) if getattr(args, "mla_use_output_gate", False) else None

    def __call__(self, x: Any, mask: Any, cache: Any) -> Any:
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.q_rank else self.q_proj(x)
        q, shared_q = mx.split(by_head(q, self.own + self.shared), [self.own], axis=-1)
        latent, shared_k = mx.split(self.kv_a_proj_with_mqa(x)[:, None], [self.rank], axis=-1)
        latent = self.kv_a_layernorm(latent)
        if self.rope:
            shared_q, shared_k = self.rope(shared_q, cache), self.rope(shared_k, cache)
        if cache is not None:
            latent, shared_k = cache.update_and_fetch(latent, shared_k)
        if x.shape[1] == 1:
            q, k, v = self.k_up(q, transpose=False), latent, latent
        else:
            k, v = self.k_up(latent), self.v_up(latent)
        q = mx.concatenate([q, shared_q], axis=-1)
        k = mx.concatenate([k, mx.broadcast_to(shared_k, (*k.shape[:-1], self.shared))], axis=-1)
        mixed = scaled_dot_product_attention(q, k, v, cache=cache, scale=self.scale, mask=mask)
        if x.shape[1] == 1:
            mixed = self.v_up(mixed)
        mixed = mixed.swapaxes(1, 2).flatten(2)
        return self.o_proj(mixed if self.g_proj is None else mixed * mx.sigmoid(self.g_proj(x)))


class MLP(nn.Module):  # type: ignore[misc]
    """A network with SwiGLU or SiTU-GLU."""

    def __init__(self, args: ModelArgs, width: int) -> None:
        super().__init__()
        self.gate_proj = linear(args.hidden_size, width)
        self.up_proj = linear(args.hidden_size, width)
        self.down_proj = linear(width, args.hidden_size)
        self.activation = activation(args)

    def __call__(self, x: Any) -> Any:
        return self.down_proj(self.activation(self.up_proj(x), self.gate_proj(x)))


class Router(nn.Module):  # type: ignore[misc]
    """Picks each token's experts, in float32. The bias steers the choice alone."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.weight = mx.zeros((args.num_experts, args.hidden_size))
        self.e_score_correction_bias = mx.zeros((args.num_experts,))

    def __call__(self, x: Any) -> tuple[Any, Any]:
        args = self.args
        logits = x.astype(mx.float32) @ self.weight.astype(mx.float32).T
        is_softmax = args.moe_router_activation_func == "softmax"
        log_scores = nn.log_softmax(logits) if is_softmax else nn.log_sigmoid(logits)
        ranked = log_scores.exp() + self.e_score_correction_bias
        if dropped := args.num_expert_group - args.topk_group:
            by_group = mx.unflatten(ranked, -1, (args.num_expert_group, -1))
            worst = mx.argsort(mx.topk(by_group, 2).sum(-1, keepdims=True), axis=-2)[..., :dropped, :]
            ranked = mx.put_along_axis(by_group, mx.stop_gradient(worst), mx.array(-mx.inf), axis=-2).flatten(-2)
        top_k = args.num_experts_per_token
        choices = mx.stop_gradient(mx.argpartition(-ranked, top_k - 1, axis=-1)[..., :top_k])
        chosen = mx.take_along_axis(log_scores, choices, axis=-1)
        weights = mx.softmax(chosen, axis=-1) if args.moe_renormalize else chosen.exp()
        return choices, weights * args.routed_scaling_factor


class MoE(nn.Module):  # type: ignore[misc]
    """The routed experts, and the shared one."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        shared_width = args.num_shared_experts * args.moe_intermediate_size
        self.gate = Router(args)
        latent = getattr(args, "routed_expert_hidden_size", None)
        self.experts = SwitchGLU(
            latent or args.hidden_size, args.moe_intermediate_size, args.num_experts, activation(args)
        )
        self.routed_expert_down_proj = linear(args.hidden_size, latent) if latent else nn.Identity()
        has_norm = latent and args.latent_moe_use_norm
        self.routed_expert_norm = nn.RMSNorm(latent, args.rms_norm_eps) if has_norm else nn.Identity()
        self.routed_expert_up_proj = linear(latent, args.hidden_size) if latent else nn.Identity()
        self.shared_experts = MLP(args, shared_width) if shared_width else None

    def __call__(self, x: Any) -> Any:
        choices, weights = self.gate(x)
        routed = (self.experts(self.routed_expert_down_proj(x), choices) * weights[..., None]).sum(-2).astype(x.dtype)
        routed = self.routed_expert_up_proj(self.routed_expert_norm(routed))
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


class DepthVector(nn.Module):  # type: ignore[misc]
    """A read's query, or the gain of its keys' norm. It is no Linear, so quantization and LoRA leave it alone."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = mx.zeros(shape)


def read(sources: list[Any], query: DepthVector, key_gain: DepthVector, eps: float) -> Any:
    """Returns the softmax mix of the sources, each [B, S, H]."""
    values = mx.stack(sources).astype(mx.float32)
    folded = query.weight[0].astype(mx.float32) * key_gain.weight
    weights = mx.softmax(mx.fast.rms_norm(values, None, eps) @ folded, axis=0)
    return (weights[..., None] * values).sum(0).astype(sources[0].dtype)


class Layer(nn.Module):  # type: ignore[misc]
    """Attention and an MLP, each with its read over depth."""

    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.args = args
        self.number = layer
        self.kind = args.attention_kind(layer)
        self.self_attn = {"gqa": GQA, "swa": GQA, "mla": MLA, "kda": KimiK3DeltaAttention}[self.kind](args, layer)
        self.mlp = MLP(args, args.intermediate_size) if layer < args.first_k_dense_replace else MoE(args)
        self.input_layernorm = args.pre_norm(2 * layer)
        self.post_attention_layernorm = args.pre_norm(2 * layer + 1)
        if args.attn_res_block_sublayers:
            self.self_attention_res_proj = DepthVector(1, args.hidden_size)
            self.self_attention_res_norm = DepthVector(args.hidden_size)
            self.mlp_res_proj = DepthVector(1, args.hidden_size)
            self.mlp_res_norm = DepthVector(args.hidden_size)

    def __call__(self, sources: list[Any], mask: Any, cache: Any) -> list[Any]:
        """The sources are the embedding and each block's sum so far. Plain residuals have one: the stream."""
        attends, eps = self.args.attn_res_block_sublayers, self.args.rms_norm_eps
        x = read(sources, self.self_attention_res_proj, self.self_attention_res_norm, eps) if attends else sources[0]
        sources = self._written(sources, self.self_attn(self.input_layernorm(x), mask, cache), 2 * self.number)
        x = read(sources, self.mlp_res_proj, self.mlp_res_norm, eps) if attends else sources[0]
        return self._written(sources, self.mlp(self.post_attention_layernorm(x)), 2 * self.number + 1)

    def _written(self, sources: list[Any], output: Any, sublayer: int) -> list[Any]:
        size = self.args.attn_res_block_sublayers
        if size and sublayer % size == 0:
            return [*sources, output]
        return [*sources[:-1], sources[-1] + output]


class Decoder(nn.Module):  # type: ignore[misc]
    """The model without its head."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.layers = [Layer(args, layer) for layer in range(args.num_hidden_layers)]
        self.norm = args.pre_norm(2 * args.num_hidden_layers)
        if args.attn_res_block_sublayers:
            self.output_attn_res_proj = DepthVector(1, args.hidden_size)
            self.output_attn_res_norm = DepthVector(args.hidden_size)

    def __call__(self, inputs: Any, cache: Any = None) -> Any:
        embedded = self.embed_tokens(inputs)
        sources = [embedded]
        masks: dict[str, Any] = {}
        for layer, layer_cache in zip(self.layers, cache or [None] * len(self.layers), strict=True):
            if layer.kind == "kda" and "kda" not in masks:
                masks["kda"] = create_ssm_mask(embedded, layer_cache)
            elif layer.kind not in masks:
                window = self.args.sliding_window if layer.kind == "swa" else None
                masks[layer.kind] = create_attention_mask(embedded, layer_cache, window_size=window)
            sources = layer(sources, masks[layer.kind], layer_cache)
        if not self.args.attn_res_block_sublayers:
            return self.norm(sources[0])
        return self.norm(read(sources, self.output_attn_res_proj, self.output_attn_res_norm, self.args.rms_norm_eps))


class Model(nn.Module):  # type: ignore[misc]
    """The model with its head."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.model_type = args.model_type
        self.model = Decoder(args)
        if not args.tie_word_embeddings:
            self.lm_head = linear(args.hidden_size, args.vocab_size)

    def __call__(self, inputs: Any, cache: Any = None) -> Any:
        last = self.model(inputs, cache)
        return self.model.embed_tokens.as_linear(last) if self.args.tie_word_embeddings else self.lm_head(last)

    @property
    def layers(self) -> list[Layer]:
        return self.model.layers

    @property
    def cast_predicate(self) -> Any:
        """Says which tensors mlx-lm may store in fewer bits when it converts the folder."""
        return lambda name: not name.endswith(("e_score_correction_bias", "A_log", "dt_bias"))

    def make_cache(self) -> list[Any]:
        special = {"kda": lambda: ArraysCache(size=2), "swa": lambda: RotatingKVCache(self.args.sliding_window)}
        return [special.get(layer.kind, KVCache)() for layer in self.layers]

    def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Joins and splits the folder's tensors as the modules have them. Those that mlx-lm saved are ready."""
        weights = {name.replace(".block_sparse_moe.", ".mlp."): tensor for name, tensor in weights.items()}
        for number in range(len(self.layers)):
            attention, experts = f"model.layers.{number}.self_attn.", f"model.layers.{number}.mlp.experts."
            if f"{experts}0.w1.weight" in weights:
                for short, name in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
                    matrices = [weights.pop(f"{experts}{e}.{short}.weight") for e in range(self.args.num_experts)]
                    weights[f"{experts}{name}.weight"] = mx.stack(matrices)
            if f"{attention}kv_b_proj.weight" in weights:
                both = mx.unflatten(
                    weights.pop(f"{attention}kv_b_proj.weight"), 0, (self.args.num_attention_heads, 2, -1)
                )
                weights[f"{attention}k_up.weight"] = mx.contiguous(both[:, 0])
                weights[f"{attention}v_up.weight"] = mx.contiguous(both[:, 1])
            if f"{attention}q_conv1d.weight" in weights:
                matrices = [weights.pop(f"{attention}{x}_proj.weight") for x in "qkv"]
                filters = [weights.pop(f"{attention}{x}_conv1d.weight") for x in "qkv"]
                weights[f"{attention}qkv_proj.weight"] = mx.concatenate(matrices)
                weights[f"{attention}qkv_conv.conv.weight"] = mx.concatenate(filters).swapaxes(1, 2)
                weights[f"{attention}A_log"] = weights[f"{attention}A_log"].flatten()
        return weights
