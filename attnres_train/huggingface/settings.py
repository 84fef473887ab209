"""Our configuration as a folder's config.json."""

import json
import shlex
from typing import Any

from attnres_parallel.errors import require
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, flatten
from attnres_train.model.config import ModelConfig
from attnres_train.residual.config import ResidualConfig

FORMAT_VERSION = 1
VERSION_KEY = "attnres_format_version"
CONFIG = "config.json"

# The options of AttnRes as a folder has them.
_PLAIN_READ = {"weighting": "softmax", "query": "learned", "key_norm": True, "heads": 1, "window": None}
# shipped/configuration_attnres.py says how this stops other classes.
_GUARD = {
    "transformers_weights": "this model needs its own code: load it with "
    "AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)"
}
_OWN_CODE = {
    "AutoConfig": "configuration_attnres.AttnResConfig",
    "AutoModelForCausalLM": "modeling_attnres.AttnResForCausalLM",
}


def block_size(residual: ResidualConfig) -> int | None:
    """In sublayers. None for PreNorm."""
    return {"block": residual.block_size, "full": 1}.get(residual.name)


def unusual_options(residual: ResidualConfig) -> dict[str, Any]:
    """The options of AttnRes that differ from a folder's, each with the folder's value."""
    return {f"residual.{key}": value for key, value in _PLAIN_READ.items() if getattr(residual, key) != value}


def require_exportable(config: Config, origin: object) -> None:
    residual, chosen = config.residual, flatten(as_plain(config))
    if residual.name != "prenorm":
        keys = unusual_options(residual) if block_size(residual) else ["residual.name"]
        require(
            not keys,
            f"{origin} was trained with {as_overrides({key: chosen[key] for key in keys})}, which cannot be exported: "
            "only prenorm, block and full can, without the ablations' options. `attnres eval` reads it as it is.",
        )


def as_overrides(values: dict[str, Any]) -> str:
    """Ready for a shell."""
    return shlex.join(
        f"{key}={json.dumps(value, separators=(',', ':'))}".replace('"', "") for key, value in values.items()
    )


def outside_kimi_convention(config: Config) -> str:
    """Why code for Kimi Linear, such as vLLM's, cannot run the model. Empty if it can."""
    model, size = config.model, block_size(config.residual)
    reasons = {
        "it has GQA layers": "gqa" in model.kinds,
        "it has no MLA layer": not model.kinds & {"gqa", "mla"},
        "its MLA has rotary positions": "mla" in model.kinds and model.mla.rope,
        "it has no shared expert": "moe" in model.kinds and not model.moe.shared_experts,
        "its blocks end inside layers": size and size % 2,
    }
    return " and ".join(reason for reason, holds in reasons.items() if holds)


def settings_for(config: Config, dtype: str, eod_id: int) -> dict[str, Any]:
    model, size, is_kimi = config.model, block_size(config.residual), not outside_kimi_convention(config)
    settings = {
        VERSION_KEY: FORMAT_VERSION,
        "architectures": ["KimiLinearForCausalLM" if is_kimi else "AttnResForCausalLM"],
        "model_type": "kimi_linear" if is_kimi else "attnres",
        "dtype": dtype,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "max_position_embeddings": config.train.seq_len,
        "tie_word_embeddings": model.tie_embeddings and not is_kimi,  # code for Kimi Linear never ties them
        "use_cache": True,
        # Left out, these would default to the ids of Kimi's tokenizer.
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": eod_id,
        **_attention(model),
        **_mlps(model),
    }
    if size:
        settings |= {"attn_res_block_size": size // 2} if is_kimi else {"attn_res_block_sublayers": size}
    return settings | {"auto_map": _OWN_CODE} | _GUARD if size or not is_kimi else settings


def _attention(model: ModelConfig) -> dict[str, Any]:
    kinds = [model.kind(2 * layer) for layer in range(model.layers)]
    gqa, mla, kda = ([n for n, found in enumerate(kinds, 1) if found == kind] for kind in ("gqa", "mla", "kda"))
    settings: dict[str, Any] = {
        "layer_types": ["linear_attention" if kind == "kda" else "full_attention" for kind in kinds],
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.heads,
        "q_lora_rank": None,
        "kv_lora_rank": model.mla.kv_rank,
        "qk_nope_head_dim": model.head_dim,
        "qk_rope_head_dim": model.mla.shared_key_dim,
        "v_head_dim": model.head_dim,
        "mla_use_nope": not (mla and model.mla.rope),
        "linear_attn_config": {
            "kda_layers": kda,
            "full_attn_layers": sorted(gqa + mla),
            "num_heads": model.heads,
            "head_dim": model.head_dim,
            "short_conv_kernel_size": model.kda.conv_size,
        },
    }
    if gqa:
        settings["gqa_config"] = {
            "layers": gqa,
            "num_key_value_heads": model.key_heads,
            "head_dim": model.head_dim,
            "qk_norm": model.qk_norm,
        }
    return settings | {"rope_base": model.rope_base} if gqa or not settings["mla_use_nope"] else settings


def _mlps(model: ModelConfig) -> dict[str, Any]:
    moe, dense = model.moe, {"hidden_act": "silu", "intermediate_size": model.mlp_hidden}
    if "moe" not in model.kinds:
        return dense | {"first_k_dense_replace": model.layers}
    return dense | {
        "first_k_dense_replace": moe.dense_layers,
        "moe_layer_freq": 1,
        "moe_intermediate_size": moe.expert_hidden,
        "num_experts": moe.experts,
        "num_experts_per_token": moe.top_k,
        "num_shared_experts": moe.shared_experts,
        "routed_scaling_factor": moe.route_scale,
        "moe_router_activation_func": "sigmoid",
        "moe_renormalize": True,
        "use_grouped_topk": True,
        "num_expert_group": 1,
        "topk_group": 1,
    }
