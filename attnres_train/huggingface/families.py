"""The architectures that transformers has classes for: from their config.json to our keys, and back."""

from typing import Any, ClassVar

from attnres_train.files.settings import Settings
from attnres_train.huggingface.layers import shortest_pattern
from attnres_train.model.config import ModelConfig
from attnres_train.model.rope import read_scaling, scaling_settings

_LAYER_TYPES = {"full_attention": "gqa", "sliding_attention": "swa"}
_NO_OWN_CODE: dict[str, list[Any]] = {"auto_map.AutoModelForCausalLM": [None]}  # which could compute anything


class Llama:
    """A dense model with GQA. The other families say where they differ from it."""

    class_name = "LlamaForCausalLM"
    has_router_bias = False
    defaults: ClassVar[dict[str, Any]] = {}  # transformers', for keys that a file leaves out
    unsupported: ClassVar[dict[str, list[Any]]] = _NO_OWN_CODE  # each with the values that turn it off

    def read(self, settings: Settings) -> dict[str, Any]:
        """The keys of the kinds of sublayer that the model has."""
        settings.require_one_of(self.unsupported)
        section = "rope_scaling" if settings.section("rope_scaling") else "rope_parameters"
        base = settings.number(f"{section}.rope_theta", "rope_theta", kind=float, default=10000.0)
        rope = {"rope_base": base} | read_scaling(settings, section, settings.values.get("max_position_embeddings"))
        return self.read_attention(settings) | rope | self.read_mlps(settings)

    def read_attention(self, settings: Settings) -> dict[str, Any]:
        heads = settings.number("num_attention_heads")
        kinds = self.read_kinds(settings, settings.number("num_hidden_layers"))
        return {
            **shortest_pattern(kinds),
            **({"swa.window": settings.number("sliding_window", least=2)} if "swa" in kinds else {}),
            "kv_heads": settings.number("num_key_value_heads", default=heads),
            "head_dim": settings.number("head_dim", default=settings.number("hidden_size") // heads),
            "qk_norm": False,
            **dict.fromkeys(["qkv_bias", "out_bias"], settings.flag("attention_bias", False)),
        }

    def read_kinds(self, settings: Settings, layers: int) -> list[str]:
        return ["gqa"] * layers

    def read_mlps(self, settings: Settings) -> dict[str, Any]:
        return {"mlp_hidden": settings.number("intermediate_size")}

    def write(self, model: ModelConfig) -> dict[str, Any]:
        """As near to the model as this family comes. Reading it back shows whether that is the same model."""
        return {
            "intermediate_size": model.mlp_hidden,
            "num_key_value_heads": model.key_heads,
            "head_dim": model.head_dim,
            "attention_bias": model.qkv_bias,
            "rope_theta": model.rope_base,
            "rope_scaling": scaling_settings(model.rope_scaling),
        }


class Mistral(Llama):
    """All layers may have a sliding window."""

    class_name = "MistralForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": 8, "sliding_window": 4096}
    unsupported: ClassVar = _NO_OWN_CODE | {"layer_types": [None]}

    def read_attention(self, settings: Settings) -> dict[str, Any]:
        return super().read_attention(settings) | {"qkv_bias": False, "out_bias": False}

    def read_kinds(self, settings: Settings, layers: int) -> list[str]:
        return ["gqa" if settings.values["sliding_window"] is None else "swa"] * layers

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return super().write(model) | {"sliding_window": model.swa.window if "swa" in model.kinds else None}


class Qwen2(Llama):
    """Queries, keys and values have biases, and any layers may have a sliding window."""

    class_name = "Qwen2ForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}

    def read_attention(self, settings: Settings) -> dict[str, Any]:
        return super().read_attention(settings) | {"qkv_bias": True, "out_bias": False}

    def read_kinds(self, settings: Settings, layers: int) -> list[str]:
        slides = settings.flag("use_sliding_window", False) and settings.values["sliding_window"] is not None
        if listed := [_LAYER_TYPES.get(str(kind), "") for kind in settings.items("layer_types")]:
            is_sound = len(listed) == layers and set(listed) <= {"gqa", "swa" if slides else "gqa"}
            rule = "full_attention for each layer, or with use_sliding_window also sliding_attention"
            settings.require_supported("layer_types", is_sound, rule)
            return listed
        first = settings.number("max_window_layers", least=0) if slides else layers
        return ["swa" if layer >= first else "gqa" for layer in range(layers)]

    def write(self, model: ModelConfig) -> dict[str, Any]:
        slides = [model.kind(2 * layer) == "swa" for layer in range(model.layers)]
        return super().write(model) | {
            "use_sliding_window": any(slides),
            "sliding_window": model.swa.window if any(slides) else None,
            "max_window_layers": slides.count(False),
            "layer_types": [list(_LAYER_TYPES)[slide] for slide in slides],
        }


class Qwen3(Qwen2):
    """Queries and keys are normalised, and the biases are Llama's."""

    class_name = "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}

    def read_attention(self, settings: Settings) -> dict[str, Any]:
        return Llama.read_attention(self, settings) | {"qk_norm": True}


class Qwen3Moe(Qwen3):
    """A softmax router without a bias, and no shared expert."""

    class_name = "Qwen3MoeForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": 4, "sliding_window": 4096, "router_aux_loss_coef": 1e-3}
    unsupported: ClassVar = _NO_OWN_CODE | {"decoder_sparse_step": [1]}

    def read_kinds(self, settings: Settings, layers: int) -> list[str]:
        slides = settings.flag("use_sliding_window", False) and settings.values["sliding_window"] is not None
        return ["swa" if slides else "gqa"] * layers

    def read_mlps(self, settings: Settings) -> dict[str, Any]:
        dense = settings.items("mlp_only_layers")
        settings.require_supported("mlp_only_layers", dense == list(range(len(dense))), "the first layers, in order")
        return (super().read_mlps(settings) if dense else {}) | {
            "moe.dense_layers": len(dense),
            "moe.experts": settings.number("num_experts", "num_local_experts"),
            "moe.top_k": settings.number("num_experts_per_tok"),
            "moe.expert_hidden": settings.number("moe_intermediate_size"),
            "moe.shared_experts": 0,
            "moe.route_scale": 1.0,
            "moe.score": "softmax",
            "moe.renormalise": settings.flag("norm_topk_prob", False),
            "moe.groups": 1,
            "moe.top_groups": 1,
            "moe.bias_rate": 0.0,
            "moe.balance_weight": settings.values["router_aux_loss_coef"],
        }

    def write(self, model: ModelConfig) -> dict[str, Any]:
        return (
            super().write(model)
            | _write_experts(model)
            | {
                "num_experts": model.moe.experts,
                "mlp_only_layers": list(range(model.moe.dense_layers)),
                "router_aux_loss_coef": model.moe.balance_weight,
            }
        )


class DeepseekV3(Llama):
    """MLA, and a sigmoid router with a bias and groups. Moonlight and Kimi K2 are of this family."""

    class_name = "DeepseekV3ForCausalLM"
    has_router_bias = True
    defaults: ClassVar = {
        "q_lora_rank": 1536, "n_group": 8, "topk_group": 4, "n_shared_experts": 1, "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 3,
    }  # fmt: skip
    unsupported: ClassVar = {
        "attention_bias": [False],
        "moe_layer_freq": [1],
        "scoring_func": ["sigmoid"],
        "topk_method": ["noaux_tc"],
    }

    def read_attention(self, settings: Settings) -> dict[str, Any]:
        width = settings.number("qk_nope_head_dim")
        settings.require_equal(width, "qk_nope_head_dim", "v_head_dim")
        return {
            **shortest_pattern(["mla"]),
            "head_dim": width,
            "mla.kv_rank": settings.number("kv_lora_rank"),
            "mla.q_rank": settings.number("q_lora_rank", default=0) or None,
            "mla.shared_key_dim": settings.number("qk_rope_head_dim"),
            "mla.rope": True,
            "mla.interleaved": settings.flag("rope_interleave", True),
        }

    def read_mlps(self, settings: Settings) -> dict[str, Any]:
        dense = settings.number("first_k_dense_replace", least=0)
        if dense >= settings.number("num_hidden_layers"):
            return super().read_mlps(settings)
        return (super().read_mlps(settings) if dense else {}) | {
            "moe.dense_layers": dense,
            "moe.experts": settings.number("n_routed_experts", "num_local_experts"),
            "moe.top_k": settings.number("num_experts_per_tok"),
            "moe.expert_hidden": settings.number("moe_intermediate_size"),
            "moe.shared_experts": settings.number("n_shared_experts"),
            "moe.route_scale": settings.number("routed_scaling_factor", kind=float),
            "moe.score": "sigmoid",
            "moe.renormalise": settings.flag("norm_topk_prob", True),
            "moe.groups": settings.number("n_group", default=1),
            "moe.top_groups": settings.number("topk_group", default=1),
        }

    def write(self, model: ModelConfig) -> dict[str, Any]:
        moe = model.moe
        return _write_experts(model) | {
            **{key: value for key, value in super().write(model).items() if key != "head_dim"},
            "num_key_value_heads": model.heads,
            "attention_bias": False,
            "q_lora_rank": model.mla.q_rank,
            "kv_lora_rank": model.mla.kv_rank,
            "qk_nope_head_dim": model.head_dim,
            "qk_rope_head_dim": model.mla.shared_key_dim,
            "v_head_dim": model.head_dim,
            "rope_interleave": model.mla.interleaved,
            "first_k_dense_replace": moe.dense_layers if moe.experts else model.layers,
            "n_routed_experts": moe.experts,
            "n_shared_experts": moe.shared_experts,
            "routed_scaling_factor": moe.route_scale,
            "n_group": moe.groups,
            "topk_group": moe.top_groups,
            "moe_layer_freq": 1,  # SGLang has no default for it
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "num_nextn_predict_layers": 0,
        }


def _write_experts(model: ModelConfig) -> dict[str, Any]:
    moe = model.moe
    return {
        "num_experts_per_tok": moe.top_k,
        "moe_intermediate_size": moe.expert_hidden,
        "norm_topk_prob": moe.renormalise,
    }


FAMILIES = {
    "llama": Llama(),
    "mistral": Mistral(),
    "qwen2": Qwen2(),
    "qwen3": Qwen3(),
    "qwen3_moe": Qwen3Moe(),
    "deepseek_v3": DeepseekV3(),
}
