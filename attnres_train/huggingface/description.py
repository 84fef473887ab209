"""What a folder's config.json says about its model, in our keys, and whether that is the configured model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import require
from attnres_train.config.typed import as_plain, flatten
from attnres_train.files.disk import require_format
from attnres_train.files.settings import Settings
from attnres_train.huggingface.settings import CONFIG, FORMAT_VERSION, VERSION_KEY, block_size, unusual_options
from attnres_train.huggingface.stored import read_object
from attnres_train.model.config import ATTENTION_KINDS
from attnres_train.model.mlp.spec import DenseSpec
from attnres_train.model.moe.spec import MoESpec
from attnres_train.schema.config import Config

# Features of Kimi's models that ours lack, each with the values that turn it off.
_ALWAYS: dict[str, list[Any]] = {
    "quantization_config": [None],
    "hidden_act": ["silu"],
    "logit_scale": [1],
    "num_nextn_predict_layers": [0],
    "attention_bias": [False],
    "q_lora_rank": [None],
    "mla_use_output_gate": [False, None],
    "dsa_config": [None],
    "linear_attn_config.use_full_rank_gate": [False],
    "linear_attn_config.gate_lower_bound": [None],
    "moe_layer_freq": [1],
    "moe_router_activation_func": ["sigmoid"],
    "moe_renormalize": [True],
    "norm_topk_prob": [True],
    "num_expert_group": [1, None],
    "n_group": [1, None],
    "routed_expert_hidden_size": [None],
}
_KINDS = {"linear_attention": "kda", "full_attention": "mla"}


class Description:
    """The model of a folder. Where a key has several names, Kimi's and that of transformers are both read."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CONFIG
        self._settings = Settings(self._path, flatten(read_object(self._path)))
        require_format(self._path, self._settings.number(VERSION_KEY, default=FORMAT_VERSION), FORMAT_VERSION)
        kind = self._settings.values.get("model_type")
        require(
            kind in ("kimi_linear", "attnres"),
            f"{self._path} has model_type={kind}. A run starts only from `attnres export` or from a kimi_linear model.",
        )
        for key, allowed in _ALWAYS.items():
            for found in (name for name in self._settings.values if f"{name}.".startswith(f"{key}.")):
                self._settings.require_supported(found, self._settings.values[found] in allowed, json.dumps(allowed[0]))

        self._layers = self._settings.number("num_hidden_layers")
        self._attention = self._attention_kinds()
        self._dense_layers = self._count_dense_layers()
        self._sizes = self._read_sizes()
        block_layers = self._settings.number("attn_res_block_size", default=0)
        self.block_size: int = 2 * block_layers or self._settings.number(
            "attn_res_block_sublayers", default=0
        )  # 0: PreNorm
        eos = self._settings.values.get("eos_token_id")
        self.eos_ids: list[Any] = eos if isinstance(eos, list) else [] if eos is None else [eos]
        self.ties_embeddings = self._settings.flag("tie_word_embeddings", False)
        self.rope_base = self._sizes.pop("model.rope_base", None)

    def differences(self, config: Config) -> dict[str, Any]:
        """The keys that would make `config` the folder's model. Setting them all at once leaves none."""
        model = config.model
        residual = config.residual
        ours = flatten(as_plain(config))
        ours["model.kv_heads"] = model.kv_heads or self._sizes["model.heads"]
        wanted = {key: value for key, value in self._sizes.items() if ours[key] != value}
        if self._dense_layers == self._layers and model.moe.experts and model.moe.dense_layers < self._layers:
            wanted["model.moe.experts"] = 0
        if _repeated(model.attention, model.last_attention, self._layers) != self._attention:
            wanted |= self._shortest_pattern()
        if self.block_size:
            if block_size(residual) != self.block_size:
                wanted |= {"residual.name": "block", "residual.block_size": self.block_size}
            wanted |= unusual_options(residual)
        elif residual.name != "prenorm" and not block_size(residual):
            wanted["residual.name"] = "prenorm"
        if wanted and self.rope_base not in (None, model.rope_base):  # it may differ, but seldom by design
            wanted["model.rope_base"] = self.rope_base
        return wanted

    def _read_sizes(self) -> dict[str, Any]:
        """Only of the kinds of sublayer that the model has."""
        settings = self._settings
        sizes: dict[str, Any] = {
            "layers": self._layers,
            "hidden": settings.number("hidden_size"),
            "vocab_size": settings.number("vocab_size"),
            "heads": settings.number("num_attention_heads"),
            "norm_eps": settings.number("rms_norm_eps", kind=float),
        }
        kinds = [ATTENTION_KINDS[name] for name in sorted(set(self._attention), reverse=True)]
        for kind in kinds:
            sizes |= kind.import_settings(settings)
        first, *others = [keys for kind in kinds for keys in kind.head_dim_keys]
        sizes["head_dim"] = settings.number(*first)
        for keys in others:
            settings.require_equal(sizes["head_dim"], first[0], *keys)
        if self._dense_layers:
            sizes |= DenseSpec.import_settings(settings)
        if self._dense_layers < self._layers:
            sizes |= {"moe.dense_layers": self._dense_layers} | MoESpec.import_settings(settings)
        return {f"model.{key}": value for key, value in sizes.items()}

    def _attention_kinds(self) -> list[str]:
        """Kimi Linear's keys tell its two kinds apart. Any other lists its layers under NAME_config."""
        items = self._settings.items
        kinds = [_KINDS.get(str(kind), "") for kind in items("layer_types")]
        if not kinds:
            kda, full = (items(f"linear_attn_config.{kind}_layers") for kind in ("kda", "full_attn"))
            numbers = range(1, min(self._layers, len(kda) + len(full)) + 1)
            kinds = ["kda" * (n in kda) + "mla" * (n in full) for n in numbers]
        for name in ATTENTION_KINDS:
            kinds = [name if n in items(f"{name}_config.layers") else kind for n, kind in enumerate(kinds, 1)]
        require(
            len(kinds) == self._layers and set(kinds) <= ATTENTION_KINDS.keys(),
            f"{self._path} does not give each of its {self._layers} layers one kind of attention. "
            "Correct layer_types, or kda_layers and full_attn_layers in linear_attn_config.",
        )
        return kinds

    def _count_dense_layers(self) -> int:
        if kinds := self._settings.items("mlp_layer_types"):
            count = kinds.count("dense")
            is_ours = kinds == ["dense"] * count + ["sparse"] * (self._layers - count)
            self._settings.require_supported("mlp_layer_types", is_ours, "dense layers and then sparse ones")
            return count
        return int(min(self._layers, self._settings.number("first_k_dense_replace", least=0)))

    def _shortest_pattern(self) -> dict[str, Any]:
        kinds = self._attention
        return next(
            {"model.attention": kinds[:length], "model.last_attention": last}
            for length in range(1, self._layers + 1)
            for last in (None, kinds[-1])
            if _repeated(kinds[:length], last, self._layers) == kinds
        )


def _repeated(pattern: Sequence[str], last: str | None, layers: int) -> list[str]:
    kinds = [pattern[layer % len(pattern)] for layer in range(layers)]
    return [*kinds[:-1], last or kinds[-1]]
