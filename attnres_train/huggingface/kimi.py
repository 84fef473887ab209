"""Reads the config.json of Kimi Linear, Kimi K3 and our own exports. Kimi's names and transformers' both count."""

from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_train.files.settings import Settings
from attnres_train.huggingface.layers import shortest_pattern
from attnres_train.model.config import ATTENTION_KINDS
from attnres_train.model.mlp.spec import DenseSpec
from attnres_train.model.moe.spec import MoESpec

# Features of Kimi's models that ours lack, each with the values that turn it off.
_ALWAYS: dict[str, list[Any]] = {
    "logit_scale": [1],
    "attention_bias": [False],
    "moe_layer_freq": [1],
    "moe_router_activation_func": ["sigmoid", "softmax"],
}
# Kimi's own code and that of transformers disagree on what these do.
_IN_KIMI_LINEAR: dict[str, list[Any]] = {
    "num_nextn_predict_layers": [0],
    "q_lora_rank": [None],
    "moe_router_activation_func": ["sigmoid"],
    "moe_renormalize": [True],
    "norm_topk_prob": [True],
    "num_expert_group": [1, None],
    "n_group": [1, None],
}
_KINDS = {"linear_attention": "kda", "full_attention": "mla"}


def read_kimi(settings: Settings) -> dict[str, Any]:
    """The keys of the kinds of sublayer that the model has."""
    settings.require_one_of(_ALWAYS | (_IN_KIMI_LINEAR if settings.values["model_type"] == "kimi_linear" else {}))
    layers = settings.number("num_hidden_layers")
    attention = _attention_kinds(settings, layers)
    keys = shortest_pattern(attention)
    kinds = [ATTENTION_KINDS[name] for name in sorted(set(attention), reverse=True)]
    for kind in kinds:
        keys |= kind.import_settings(settings)
    first, *others = [names for kind in kinds for names in kind.head_dim_keys]
    keys["head_dim"] = settings.number(*first)
    for names in others:
        settings.require_equal(keys["head_dim"], first[0], *names)
    if dense_layers := _count_dense_layers(settings, layers):
        keys |= DenseSpec.import_settings(settings)
    if dense_layers < layers:
        keys |= {"moe.dense_layers": dense_layers} | MoESpec.import_settings(settings)
    return keys


def _attention_kinds(settings: Settings, layers: int) -> list[str]:
    """Kimi Linear's keys tell its two kinds apart. Any other lists its layers under NAME_config."""
    items = settings.items
    kinds = [_KINDS.get(str(kind), "") for kind in items("layer_types")]
    if not kinds:
        kda, full = (items(f"linear_attn_config.{kind}_layers") for kind in ("kda", "full_attn"))
        kinds = ["kda" * (n in kda) + "mla" * (n in full) for n in range(1, min(layers, len(kda) + len(full)) + 1)]
    for name in ATTENTION_KINDS:
        kinds = [name if n in items(f"{name}_config.layers") else kind for n, kind in enumerate(kinds, 1)]
    require(
        len(kinds) == layers and set(kinds) <= ATTENTION_KINDS.keys(),
        f"{settings.path} does not give each of its {layers} layers one kind of attention. "
        "Correct layer_types, or kda_layers and full_attn_layers in linear_attn_config.",
    )
    return kinds


def _count_dense_layers(settings: Settings, layers: int) -> int:
    if settings.values["model_type"] == "kimi_k3" and not settings.values.get("num_experts"):
        return layers
    if kinds := settings.items("mlp_layer_types"):
        count = kinds.count("dense")
        is_ours = kinds == ["dense"] * count + ["sparse"] * (layers - count)
        settings.require_supported("mlp_layer_types", is_ours, "dense layers and then sparse ones")
        return count
    return int(min(layers, settings.number("first_k_dense_replace", least=0)))
