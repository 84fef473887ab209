"""What a config.json says about its model, in our keys, and whether that is the configured model."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_train.config.typed import flatten
from attnres_train.data.tokenizer_files import CONFIG
from attnres_train.files.disk import require_format
from attnres_train.files.settings import Settings, read_object
from attnres_train.huggingface.added import as_family
from attnres_train.huggingface.families import FAMILIES
from attnres_train.huggingface.kimi import read_kimi
from attnres_train.huggingface.kimi_k3 import text_settings
from attnres_train.huggingface.layers import repeated
from attnres_train.huggingface.megatron.checkpoint import MegatronCheckpoint, find_iteration
from attnres_train.huggingface.megatron.family import MegatronGPT, as_config
from attnres_train.model.architecture import MOST_LAYERS
from attnres_train.model.config import ModelConfig

FORMAT_VERSION = 1  # of an export
VERSION_KEY = "attnres_format_version"
ENGINE_KEY = "attnres_exported_for"  # marks a folder whose keys and weights are rewritten for one engine
_MODEL_TYPES = {name: name for name in (*FAMILIES, "kimi_linear", "attnres")} | {
    "kimi_k2": "deepseek_v3",
    "kimi_k3": "kimi_linear",
}
# What would change any family's result, with the values that turn it off.
_UNSUPPORTED: dict[str, list[Any]] = {
    "mlp_bias": [False],
    "attention_dropout": [0, None],
    "partial_rotary_factor": [1, None],
    "original_max_position_embeddings": [None],
    "rope_interleaved": [False],
    "is_causal": [True],
    "per_layer_config": [None],
}
# The weights do not depend on these. A longer context goes with other rotary keys.
_FREE = ("rope_", "init_std", "moe.balancing", "moe.bias_rate", "moe.balance_weight", "tie_embeddings", "family")


class Description:
    """The model of a folder. `keys` are those of the section `model`, flat, for the kinds of sublayer that it has."""

    def __init__(self, folder: Path, content: Mapping[str, Any] | None = None) -> None:
        self.is_megatron = not content and find_iteration(folder) == folder
        path = folder if self.is_megatron else folder / CONFIG
        content = content or (as_config(MegatronCheckpoint(folder)) if self.is_megatron else read_object(path))
        values = flatten(text_settings(as_family(content, path), path))
        require(
            ENGINE_KEY not in values,
            f"{folder} was rewritten for {values.get(ENGINE_KEY)}, and only that engine reads it rightly. Use the run, "
            "or an export without --for.",
        )
        kind = values.get("model_type")
        require(
            kind in list(_MODEL_TYPES) or self.is_megatron,
            f"{path} has model_type={kind}, and attnres-train knows only {', '.join(_MODEL_TYPES)}. Choose one.",
        )
        name = "attnres" if self.is_megatron else _MODEL_TYPES[str(kind)]
        family = MegatronGPT() if self.is_megatron else FAMILIES.get(name)
        self.settings = settings = Settings(
            path, {"rms_norm_eps": 1e-6} | family.defaults | values if family else values
        )
        require_format(path, settings.number(VERSION_KEY, default=FORMAT_VERSION), FORMAT_VERSION)
        settings.require_one_of(_UNSUPPORTED | {"hidden_act": ["silu"] if family else ["silu", "situ"]})
        layers = settings.number("num_hidden_layers")
        settings.require_supported("num_hidden_layers", layers <= MOST_LAYERS, f"at most {MOST_LAYERS}")
        self.keys: dict[str, Any] = {
            "family": name,
            "layers": layers,
            "hidden": settings.number("hidden_size"),
            "vocab_size": settings.number("vocab_size"),
            "heads": settings.number("num_attention_heads"),
            "norm_eps": settings.number("rms_norm_eps", kind=float),
            "init_std": settings.number("initializer_range", kind=float, default=0.02),
            "tie_embeddings": settings.flag("tie_word_embeddings", False),
            **_activation(settings),
            **(family.read(settings) if family else read_kimi(settings)),
        }
        if family:  # whose classes have none of Kimi K3's parts
            self.keys |= {"mla.output_gate": False} if "mla.kv_rank" in self.keys else {}
            self.keys |= {"moe.latent_dim": None} if "moe.top_k" in self.keys else {}
        self.has_router_bias = not family or family.has_router_bias
        # In sublayers, and 0 for PreNorm.
        self.block_size: int = 2 * settings.number("attn_res_block_size", default=0) or settings.number(
            "attn_res_block_sublayers", default=0
        )
        self.like_sum = settings.flag("attn_res_like_sum", False)
        eos = values.get("eos_token_id")
        self.eos_ids: list[Any] = eos if isinstance(eos, list) else [] if eos is None else [eos]

    def model_section(self) -> dict[str, Any]:
        """Nested, as YAML would give it."""
        section: dict[str, Any] = {"mlp_hidden": self.settings.number("intermediate_size", default=self.keys["hidden"])}
        for key, value in self.keys.items():
            group, _, name = key.rpartition(".")
            (section.setdefault(group, {}) if group else section)[name] = value
        return section

    def differences(self, model: ModelConfig) -> dict[str, Any]:
        """The keys that would let `model` take these weights. Setting them all at once leaves none."""
        keys = self.keys
        ours = flatten(asdict(model)) | {"kv_heads": model.kv_heads or keys["heads"]}
        if self._kinds(ours) == self._kinds(keys):
            ours |= {key: keys[key] for key in ("attention", "last_attention")}
        else:
            ours |= {"attention": (), "last_attention": ()}
        wanted = {key: value for key, value in keys.items() if ours[key] != value and not key.startswith(_FREE)}
        if "moe.experts" not in keys and model.moe.experts and model.moe.dense_layers < keys["layers"]:
            wanted["moe.experts"] = 0
        return wanted | ({"mlp": "dense"} if "mlp_hidden" in keys and model.mlp != "dense" else {})

    def other_rope(self, model: ModelConfig) -> dict[str, Any]:
        ours = flatten(asdict(model))
        return {key: value for key, value in self.keys.items() if key.startswith("rope_") and ours[key] != value}

    def _kinds(self, keys: Mapping[str, Any]) -> list[str]:
        return repeated(keys["attention"], keys["last_attention"], self.keys["layers"])


def _activation(settings: Settings) -> dict[str, Any]:
    if settings.values.get("hidden_act") != "situ":
        return {"activation": "swiglu"}
    return {
        "activation": "situ",
        "situ_beta": settings.number("activation_situ_beta", kind=float, default=1.0),
        "situ_linear_beta": settings.number("activation_situ_linear_beta", kind=float, default=0) or None,
    }
