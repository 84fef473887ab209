"""What a folder's config.json says about its model, in our keys, and whether that is the configured model."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnres_parallel.errors import InputError, require
from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain, flatten
from attnres_train.files import require_format
from attnres_train.huggingface.settings import CONFIG, FORMAT_VERSION, VERSION_KEY, block_size, unusual_options
from attnres_train.huggingface.stored import read_object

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
    """Where a key has several names, the released model's and that of transformers are both read."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / CONFIG
        self._settings = flatten(read_object(self._path))
        require_format(self._path, self._number(VERSION_KEY, default=FORMAT_VERSION), FORMAT_VERSION)
        kind = self._settings.get("model_type")
        require(
            kind in ("kimi_linear", "attnres"),
            f"{self._path} has model_type={kind}. A run starts only from `attnres export` or from a kimi_linear model.",
        )
        for key, allowed in _ALWAYS.items():
            for found in (name for name in self._settings if f"{name}.".startswith(f"{key}.")):
                self._require_supported(found, self._settings[found] in allowed, json.dumps(allowed[0]))

        self._layers = self._number("num_hidden_layers")
        self._attention = self._attention_kinds()
        self._dense_layers = self._count_dense_layers()
        self._sizes = self._read_sizes()
        block_layers = self._number("attn_res_block_size", default=0)
        self.block_size: int = 2 * block_layers or self._number("attn_res_block_sublayers", default=0)  # 0: PreNorm
        eos = self._settings.get("eos_token_id")
        self.eos_ids: list[Any] = eos if isinstance(eos, list) else [] if eos is None else [eos]
        self.ties_embeddings = self._flag("tie_word_embeddings", False)
        is_rotary = "gqa" in self._attention or self._sizes.get("model.mla.rope")
        self.rope_base = self._number("rope_base", kind=float) if is_rotary else None

    def differences(self, config: Config) -> dict[str, Any]:
        """The keys that would make `config` the folder's model. Setting them all at once leaves none."""
        model, residual, ours = config.model, config.residual, flatten(as_plain(config))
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
        """Only of the kinds of layer that the model has."""
        number, heads = self._number, self._number("num_attention_heads")
        sizes: dict[str, Any] = {
            "model.layers": self._layers,
            "model.hidden": number("hidden_size"),
            "model.vocab_size": number("vocab_size"),
            "model.heads": heads,
            "model.norm_eps": number("rms_norm_eps", kind=float),
        }
        widths: list[tuple[str, ...]] = []
        if "mla" in self._attention:
            widths += [("qk_nope_head_dim",), ("v_head_dim",)]
            sizes["model.mla.kv_rank"] = number("kv_lora_rank")
            sizes["model.mla.shared_key_dim"] = number("qk_rope_head_dim")
            sizes["model.mla.rope"] = not self._flag("mla_use_nope", True)
            is_kimi = self._settings["model_type"] == "kimi_linear"
            self._require_supported("mla_use_nope", not (is_kimi and sizes["model.mla.rope"]), "true")
        if "kda" in self._attention:
            widths.append(("linear_attn_config.head_dim", "linear_head_dim"))
            sizes["model.kda.conv_size"] = number("linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim")
            self._require_equal(heads, "num_attention_heads", "linear_attn_config.num_heads", "linear_num_heads")
        if "gqa" in self._attention:
            widths.append(("gqa_config.head_dim",))
            sizes["model.kv_heads"] = number("gqa_config.num_key_value_heads")
            sizes["model.qk_norm"] = self._flag("gqa_config.qk_norm", False)
        sizes["model.head_dim"] = number(*widths[0])
        for keys in widths[1:]:
            self._require_equal(sizes["model.head_dim"], widths[0][0], *keys)
        if self._dense_layers:
            sizes["model.mlp_hidden"] = number("intermediate_size")
        if self._dense_layers < self._layers:
            sizes |= {
                "model.moe.dense_layers": self._dense_layers,
                "model.moe.experts": number("num_experts", "num_local_experts"),
                "model.moe.top_k": number("num_experts_per_token", "num_experts_per_tok"),
                "model.moe.expert_hidden": number("moe_intermediate_size"),
                "model.moe.shared_experts": number("num_shared_experts", "n_shared_experts", least=0),
                "model.moe.route_scale": number("routed_scaling_factor", kind=float),
            }
        return sizes

    def _attention_kinds(self) -> list[str]:
        numbers, gqa = range(1, self._layers + 1), self._list("gqa_config.layers")
        kinds = [_KINDS.get(str(kind), "") for kind in self._list("layer_types")]
        if not kinds:
            kda, full = (self._list(f"linear_attn_config.{kind}_layers") for kind in ("kda", "full_attn"))
            kinds = ["kda" * (n in kda) + "mla" * (n in full) for n in numbers[: len(kda) + len(full)]]
        require(
            len(kinds) == self._layers and set(kinds) <= {"kda", "mla"},
            f"{self._path} does not give each of its {self._layers} layers one kind of attention. "
            "Correct layer_types, or kda_layers and full_attn_layers in linear_attn_config.",
        )
        return ["gqa" if n in gqa else kind for n, kind in zip(numbers, kinds, strict=True)]

    def _count_dense_layers(self) -> int:
        if kinds := self._list("mlp_layer_types"):
            count = kinds.count("dense")
            is_ours = kinds == ["dense"] * count + ["sparse"] * (self._layers - count)
            self._require_supported("mlp_layer_types", is_ours, "dense layers and then sparse ones")
            return count
        return int(min(self._layers, self._number("first_k_dense_replace", least=0)))

    def _shortest_pattern(self) -> dict[str, Any]:
        kinds = self._attention
        return next(
            {"model.attention": kinds[:length], "model.last_attention": last}
            for length in range(1, self._layers + 1)
            for last in (None, kinds[-1])
            if _repeated(kinds[:length], last, self._layers) == kinds
        )

    def _number(self, *keys: str, kind: type = int, least: int = 1, default: int | None = None) -> Any:
        key = next((key for key in keys if self._settings.get(key) is not None), None)
        if key is None:
            require(default is not None, f"{self._path} lacks {' or '.join(keys)}. Add it, or copy the file again.")
            return default
        value = self._settings[key]
        is_valid = type(value) in (int, kind) and (value >= least if kind is int else 0 < value < math.inf)
        rule = f"a whole number of at least {least}" if kind is int else "a number above 0"
        require(is_valid, f"{self._path} has {key}={json.dumps(value)}, which must be {rule}. Correct it.")
        return value

    def _flag(self, key: str, default: bool) -> bool:
        value = self._settings.get(key, default)
        require(isinstance(value, bool), f"{self._path} has {key}={json.dumps(value)}. Set it to true or false.")
        return bool(value)

    def _list(self, key: str) -> list[Any]:
        value = self._settings.get(key) or []
        require(isinstance(value, list), f"{self._path} has {key}={json.dumps(value)}. Make it a list.")
        return list(value)

    def _require_equal(self, value: int, other_key: str, *keys: str) -> None:
        key = next((key for key in keys if key in self._settings), keys[0])
        self._require_supported(key, self._number(*keys) == value, f"{value}, as in {other_key}")

    def _require_supported(self, key: str, holds: bool, ours: str) -> None:
        if not holds:
            raise InputError(
                f"{self._path} has {key}={json.dumps(self._settings[key])}, which attnres-train cannot train: "
                f"it needs {ours}. Start from another model."
            )


def _repeated(pattern: Sequence[str], last: str | None, layers: int) -> list[str]:
    kinds = [pattern[layer % len(pattern)] for layer in range(layers)]
    return [*kinds[:-1], last or kinds[-1]]
