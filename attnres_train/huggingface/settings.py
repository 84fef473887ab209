"""Our configuration as a folder's config.json."""

import json
import shlex
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import as_plain, flatten
from attnres_train.huggingface.description import FORMAT_VERSION, VERSION_KEY, Description
from attnres_train.huggingface.families import FAMILIES
from attnres_train.model.config import ATTENTION_KINDS, KINDS, ModelConfig
from attnres_train.residual.config import ResidualConfig
from attnres_train.schema.config import Config

# The options of AttnRes as a folder has them.
_PLAIN_READ = {"weighting": "softmax", "query": "learned", "key_norm": True, "heads": 1, "window": None}
# shipped/configuration_attnres.py says how this stops other classes.
_GUARD = {
    "transformers_weights": "this model needs its own code: load it with "
    "AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)"
}
_OWN_CODE = {
    "AutoConfig": "configuration_attnres.AttnResConfig",
    "AutoModel": "modeling_attnres.AttnResModel",
    "AutoModelForCausalLM": "modeling_attnres.AttnResForCausalLM",
}


def block_size(residual: ResidualConfig) -> int | None:
    """In sublayers. None for PreNorm."""
    return {"block": residual.block_size, "full": 1}.get(residual.name)


def unusual_options(residual: ResidualConfig) -> dict[str, Any]:
    """The options of AttnRes that differ from a folder's, each with the folder's value."""
    return {f"residual.{key}": value for key, value in _PLAIN_READ.items() if getattr(residual, key) != value}


def require_exportable(config: Config, origin: object) -> None:
    residual = config.residual
    chosen = flatten(as_plain(config))
    custom_kinds = ", ".join(sorted(config.model.kinds - KINDS.keys()))
    require(
        not custom_kinds,
        f"{origin} has your own sublayers ({custom_kinds}), which an export has no code for. Use `attnres eval`.",
    )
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
    model = config.model
    size = block_size(config.residual)
    reasons = [spec.outside_kimi_linear() for spec in model.specs]
    if model.kinds <= {"kda", "dense", "moe"}:
        reasons.append("it has no MLA layer")
    if size and size % 2:
        reasons.append("its blocks end inside layers")
    if size and config.residual.like_sum:
        reasons.append("it has residual.like_sum=true")
    return " and ".join(filter(None, reasons))


def settings_for(config: Config, dtype: str, eod_id: int, has_router_bias: bool = True) -> dict[str, Any]:
    """In a family of transformers' own if there is one that computes this very model."""
    model = config.model
    shared = _shared_settings(config, dtype, eod_id)
    for name in sorted(FAMILIES, key=lambda name: name != model.family) if config.residual.name == "prenorm" else ():
        family = FAMILIES[name]
        settings = {"architectures": [family.class_name], "model_type": name} | shared | family.write(model)
        loses_bias = "moe" in model.kinds and has_router_bias and not family.has_router_bias
        if not loses_bias and _describes(settings, model):
            return settings
    return shared | _own_settings(config)


def _describes(settings: dict[str, Any], model: ModelConfig) -> bool:
    if settings["model_type"] == "llama" and model.hidden % model.heads:  # which that class alone refuses
        return False
    try:
        return not Description(Path(), settings).differences(model)
    except InputError:
        return False


def _shared_settings(config: Config, dtype: str, eod_id: int) -> dict[str, Any]:
    model = config.model
    return {
        VERSION_KEY: FORMAT_VERSION,
        "hidden_act": "silu",
        "dtype": dtype,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "max_position_embeddings": config.train.seq_len,
        "tie_word_embeddings": model.tie_embeddings,
        "use_cache": True,
        # Left out, these would default to the ids of the family's tokenizer.
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": eod_id,
        "num_attention_heads": model.heads,
    }


def _own_settings(config: Config) -> dict[str, Any]:
    """Kimi Linear's keys, with ours for what it lacks."""
    model = config.model
    size = block_size(config.residual)
    is_kimi = not outside_kimi_convention(config)
    settings: dict[str, Any] = {
        "architectures": ["KimiLinearForCausalLM" if is_kimi else "AttnResForCausalLM"],
        "model_type": "kimi_linear" if is_kimi else "attnres",
        "tie_word_embeddings": model.tie_embeddings and not is_kimi,  # code for Kimi Linear never ties them
        "layer_types": [ATTENTION_KINDS[model.kind(2 * layer)].layer_type for layer in range(model.layers)],
        "num_key_value_heads": model.heads,
    }
    for name, kind in KINDS.items():
        layers = [sublayer // 2 + 1 for sublayer in range(model.sublayers) if model.kind(sublayer) == name]
        settings |= kind(model).export_settings(layers)
    if size:
        settings |= {"attn_res_block_size": size // 2} if is_kimi else {"attn_res_block_sublayers": size}
        settings |= {"attn_res_like_sum": True} if config.residual.like_sum else {}
    if size or not is_kimi:
        settings |= {"auto_map": _OWN_CODE} | _GUARD
    return settings
