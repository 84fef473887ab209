"""Our configuration as a folder's config.json."""

import json
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.config.typed import as_plain, flatten
from attnres_train.huggingface.description import FORMAT_VERSION, VERSION_KEY, Description
from attnres_train.huggingface.families import FAMILIES
from attnres_train.model.attention.spec import SoftmaxSpec
from attnres_train.model.config import ATTENTION_KINDS, KINDS, ModelConfig
from attnres_train.residual.config import ResidualConfig
from attnres_train.schema.config import Config

# The options of AttnRes as a folder has them.
_PLAIN_READ = {"weighting": "softmax", "query": "learned", "key_norm": True, "heads": 1, "window": None}
# shipped/configuration_attnres.py says how this stops other classes.
GUARD_KEY = "transformers_weights"
_NEEDS_OWN_CODE = (
    "this model needs its own code: load it with AutoModelForCausalLM.from_pretrained(FOLDER, trust_remote_code=True)"
)
_OWN_CODE = {
    "AutoConfig": "configuration_attnres.AttnResConfig",
    "AutoModel": "modeling_attnres.AttnResModel",
    "AutoModelForCausalLM": "modeling_attnres.AttnResForCausalLM",
    "AutoModelForSequenceClassification": "modeling_attnres.AttnResForSequenceClassification",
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


def shared_settings(model: ModelConfig) -> dict[str, Any]:
    """The keys that every folder has, whatever class it is for."""
    return {
        VERSION_KEY: FORMAT_VERSION,
        **_activation_settings(model),
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "tie_word_embeddings": model.tie_embeddings,
        "use_cache": True,
        # Left out, these would default to the ids of the family's tokenizer.
        "bos_token_id": None,
        "pad_token_id": None,
        "num_attention_heads": model.heads,
    }


def _activation_settings(model: ModelConfig) -> dict[str, Any]:
    if not (situ := model.situ):
        return {"hidden_act": "silu"}
    return {"hidden_act": "situ", "activation_situ_beta": situ.beta, "activation_situ_linear_beta": situ.linear_beta}


def family_settings(model: ModelConfig, has_router_bias: bool) -> dict[str, Any] | None:
    """Returns those of a family of transformers' own, if one computes this very model as PreNorm."""
    for name in sorted(FAMILIES, key=lambda name: name != model.family):
        family = FAMILIES[name]
        settings = {"architectures": [family.class_name], "model_type": name}
        settings |= shared_settings(model) | family.write(model)
        loses_bias = "moe" in model.kinds and has_router_bias and not family.has_router_bias
        if not loses_bias and _describes(settings, model):
            return settings
    return None


def _describes(settings: dict[str, Any], model: ModelConfig) -> bool:
    if settings["model_type"] == "llama" and model.hidden % model.heads:  # which that class alone refuses
        return False
    try:
        return not Description(Path(), settings).differences(model)
    except InputError:
        return False


def is_in_kimi_convention(model: ModelConfig, residual: ResidualConfig) -> bool:
    """Whether the keys of Kimi Linear's config.json can state the model."""
    size = block_size(residual)
    has_other_blocks = size and (size % 2 or residual.like_sum)
    has_other_sublayers = model.situ or any(spec.outside_kimi_linear() for spec in model.specs)
    return "mla" in model.kinds and not has_other_blocks and not has_other_sublayers


def kimi_settings(model: ModelConfig, residual: ResidualConfig) -> dict[str, Any]:
    """For code that is written for Kimi's models. It never ties the head."""
    settings = shared_settings(model) | _sublayer_settings(model, KINDS.keys())
    settings |= {"architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear", "tie_word_embeddings": False}
    size = block_size(residual)
    return settings | ({"attn_res_block_size": size // 2} if size else {})


def own_settings(model: ModelConfig, residual: ResidualConfig) -> dict[str, Any]:
    """For the code in shipped/: Kimi Linear's keys, with ours for what it lacks."""
    # vLLM takes any model with MLA's keys for one with MLA layers.
    settings = shared_settings(model) | _sublayer_settings(model, model.kinds | KINDS.keys() - {"mla"})
    settings |= {"architectures": ["AttnResForCausalLM"], "model_type": "attnres"}
    # The one shape that vLLM and SGLang give all layers' heads. The code pads those that are smaller.
    if keys := [spec.keys() for spec in model.specs if isinstance(spec, SoftmaxSpec)]:
        counts, widths = zip(*keys, strict=True)
        settings |= {"num_key_value_heads": max(counts), "head_dim": max(widths)}
    if size := block_size(residual):
        settings |= {"attn_res_block_sublayers": size} | ({"attn_res_like_sum": True} if residual.like_sum else {})
    return settings


def with_own_code(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"auto_map": _OWN_CODE, GUARD_KEY: _NEEDS_OWN_CODE}


def _sublayer_settings(model: ModelConfig, kinds: Collection[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "layer_types": [ATTENTION_KINDS[model.kind(2 * layer)].layer_type for layer in range(model.layers)],
        "num_key_value_heads": model.heads,
    }
    for name, kind in KINDS.items():
        if name in kinds:
            layers = [sublayer // 2 + 1 for sublayer in range(model.sublayers) if model.kind(sublayer) == name]
            settings |= kind(model).export_settings(layers)
    return settings
