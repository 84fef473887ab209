"""Megatron-LM's GPT model: from its script's arguments to our keys."""

from typing import Any, ClassVar

from attnres_parallel.runtime.errors import require
from attnres_train.files.settings import Settings
from attnres_train.huggingface.families import Llama
from attnres_train.huggingface.megatron.checkpoint import MegatronCheckpoint
from attnres_train.megatron.keys import DEFAULT_ROPE_FACTOR, DEPTH_PREFIX, settings_in

EMBEDDING_KEY = "embedding.word_embeddings.weight"
# Each changes what the weights compute, in a way that our model has no key for.
_MUST_BE_OFF = """
activation_func_clamp_value activation_func_tanh_clamp_scale activation_func_tanh_clamp_scale_linear add_bias_linear
apply_layernorm_1p apply_residual_connection_post_layernorm attention_output_gate attn_logit_softcapping
experimental_attention_variant glu_linear_offset heterogeneous_layers_config_path layernorm_zero_centered_gamma
moe_apply_probs_on_input moe_expert_capacity_factor moe_latent_size moe_mlp_glu_interleave_size moe_num_hash_layers
moe_router_force_biased moe_router_force_load_balancing moe_shared_expert_gate moe_shared_expert_glu_interleave_size
moe_shortcut_connection multi_latent_attention no_rope_freq qk_l2_norm rotary_interleaved
rotary_seq_len_interpolation_factor softmax_scale spec use_mup wide_residual window_size yaml_cfg
""".split()  # noqa: SIM905


def as_config(checkpoint: MegatronCheckpoint) -> dict[str, Any]:
    """Returns the script's arguments, with the keys that every config.json has."""
    args = {name: _plain(value) for name, value in checkpoint.arguments().items()}
    stored = settings_in(checkpoint.shapes)
    eps = args.get("layernorm_epsilon") or args.get("norm_epsilon")
    require(
        stored or not any(key.startswith(DEPTH_PREFIX) for key in checkpoint.shapes),
        f"{checkpoint.folder} records no block size. Load it and save it again under `-m attnres_train.megatron`.",
    )
    require(
        not stored or stored.eps == eps,
        f"{checkpoint.folder} has another epsilon in its depth keys' norm than in its other norms, {eps}, and our "
        "model has one for both. Use it in Megatron.",
    )
    config = {
        "num_hidden_layers": args.get("num_layers"),
        "vocab_size": checkpoint.shapes.get(EMBEDDING_KEY, (None,))[0],  # with Megatron's padding
        "rms_norm_eps": eps,
        "initializer_range": args.get("init_method_std"),
        "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
        "intermediate_size": args.get("ffn_hidden_size"),
        "num_key_value_heads": args.get("num_query_groups") if args.get("group_query_attention") else None,
        "head_dim": args.get("kv_channels"),
        "rope_theta": args.get("rotary_base"),
        "rope_scaling": None,
        "attention_dropout": 0,  # which changes only training
        "attn_res_block_sublayers": stored.block_size if stored else None,
        "attn_res_like_sum": bool(stored and stored.like_sum),
    }
    if args.get("use_rope_scaling"):
        scaling = {"factor": _rope_factor(args, checkpoint), "original_max_position_embeddings": 8192}
        config["rope_scaling"] = {"rope_type": "llama3", **scaling}
    return args | config


def _rope_factor(args: dict[str, Any], checkpoint: MegatronCheckpoint) -> Any:
    """Our launcher records the one that the model was built with."""
    recorded, given = args.get("attnres_rope_factor"), args.get("rope_scaling_factor", DEFAULT_ROPE_FACTOR)
    require(
        recorded or given == DEFAULT_ROPE_FACTOR,
        f"{checkpoint.folder} has --rope-scaling-factor {given}, but the pretrain_gpt.py of Megatron-LM 0.16 and 0.19 "
        f"ignores that and takes {DEFAULT_ROPE_FACTOR:g}, so its factor is unknown. Load it and save it again, under "
        "`-m attnres_train.megatron` or without that argument.",
    )
    return recorded or given


class MegatronGPT(Llama):
    """GQA with rotary positions, RMSNorm and SwiGLU. Its MLPs are dense, or a mixture after some dense ones."""

    has_router_bias = True
    unsupported: ClassVar = {name: [False, None] for name in _MUST_BE_OFF} | {
        "normalization": ["RMSNorm"],
        "swiglu": [True],
        "position_embedding_type": ["rope"],
        "rope_type": ["rope", None],
        "rotary_percent": [1],
        "softmax_type": ["vanilla"],
    }

    def read_attention(self, settings: Settings) -> dict[str, Any]:
        flags = {"qk_norm": settings.flag("qk_layernorm", False), "qkv_bias": settings.flag("add_qkv_bias", False)}
        return super().read_attention(settings) | flags

    def read_mlps(self, settings: Settings) -> dict[str, Any]:
        if not (experts := settings.number("num_experts", default=0)):
            return super().read_mlps(settings)
        values = settings.values
        pattern = [1] if values.get("moe_layer_freq", 1) == 1 else values["moe_layer_freq"]
        is_ordered = isinstance(pattern, list) and pattern == sorted(pattern)
        settings.require_supported("moe_layer_freq", is_ordered, "its dense layers first")
        balancing = "moe_router_load_balancing_type"
        is_usual = not any(kind in str(values.get(balancing)) for kind in ("sinkhorn", "quantile"))
        settings.require_supported(balancing, is_usual, "an aux loss, the experts' bias, or none")
        width, top_k = settings.number("moe_ffn_hidden_size", "ffn_hidden_size"), settings.number("moe_router_topk")
        shared, rest = divmod(settings.number("moe_shared_expert_intermediate_size", default=0), width)
        settings.require_supported("moe_shared_expert_intermediate_size", not rest, f"a multiple of {width}")
        top_groups = settings.number("moe_router_group_topk", default=0)
        is_by_two = not top_groups or top_k // top_groups == 2  # the scores that make a group's merit
        settings.require_supported("moe_router_group_topk", is_by_two, "half of moe_router_topk")
        score = values.get("moe_router_score_function", "softmax")
        settings.require_supported("moe_router_score_function", score in ("softmax", "sigmoid"), "softmax or sigmoid")
        is_of_logits = score == "softmax" and not values.get("moe_router_pre_softmax")  # our groups add up scores
        settings.require_supported(
            "moe_router_group_topk", not (top_groups and is_of_logits), "a sigmoid, or moe_router_pre_softmax, with it"
        )
        has_bias = settings.flag("moe_router_enable_expert_bias", False)
        return (super().read_mlps(settings) if 0 in pattern else {}) | {
            "moe.dense_layers": pattern.count(0),
            "moe.experts": experts,
            "moe.top_k": top_k,
            "moe.expert_hidden": width,
            "moe.shared_experts": shared,
            "moe.route_scale": settings.number("moe_router_topk_scaling_factor", kind=float, default=1.0),
            "moe.score": score,
            "moe.renormalise": top_k > 1 if score == "sigmoid" else is_of_logits,
            "moe.groups": settings.number("moe_router_num_groups") if top_groups else 1,
            "moe.top_groups": top_groups or 1,
            "moe.bias_rate": values["moe_router_bias_update_rate"] if has_bias else 0.0,
        }


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float | None) else getattr(value, "name", "an object")
