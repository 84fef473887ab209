"""llama.cpp: which of its architectures computes a model, and that architecture's keys. gguf/ writes the file."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attnres_train.huggingface.settings import block_size
from attnres_train.model.config import ModelConfig
from attnres_train.serving.kimi import SWIGLU_BETA, kimi_obstacles, latent_factors, needs_mla, without_k3_parts
from attnres_train.serving.route import Obstacle, Route, Served, needs, replacing_attention

FILE = "model.gguf"
_GATING = {"softmax": 1, "sigmoid": 2}


class Architecture(Route):
    """One value of `general.architecture`."""

    architecture: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"its {self.architecture} architecture"

    def command(self, served: Served, out: Path) -> str:
        return shlex.join(["llama-server", "--model", str(out / FILE)])

    def keys(self, served: Served) -> dict[str, Any]:
        """Returns the file's keys, without the architecture's name ahead of them."""
        model = served.model
        keys = {
            "vocab_size": model.vocab_size,
            "embedding_length": model.hidden,
            "block_count": model.layers,
            "feed_forward_length": model.mlp_hidden,
            "attention.head_count": model.heads,
            "attention.layer_norm_rms_epsilon": float(model.norm_eps),
            "rope.freq_base": float(model.rope_base),
        }
        return keys | (_mla_keys(model) if "mla" in model.kinds else _gqa_keys(model))

    def factors(self, served: Served) -> dict[str, float]:
        """Returns the factors on our tensors, by the last word of their names."""
        return latent_factors(served.model)


def _gqa_keys(model: ModelConfig) -> dict[str, Any]:
    widths = dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], model.head_dim)
    return widths | {"attention.head_count_kv": model.key_heads}


def _mla_keys(model: ModelConfig) -> dict[str, Any]:
    """It attends to the latent, as one key head."""
    mla = model.mla
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": mla.kv_rank + mla.shared_key_dim,
        "attention.value_length": mla.kv_rank,
        "attention.key_length_mla": model.head_dim + mla.shared_key_dim,
        "attention.value_length_mla": model.head_dim,
        "attention.kv_lora_rank": mla.kv_rank,
        "attention.q_lora_rank": mla.q_rank or 0,
        "rope.dimension_count": mla.shared_key_dim,
    }


def _expert_keys(model: ModelConfig) -> dict[str, Any]:
    moe = model.moe
    keys = {
        "leading_dense_block_count": model.layers,
        "expert_feed_forward_length": moe.expert_hidden,
        "expert_shared_count": moe.shared_experts,
        "expert_gating_func": _GATING[moe.score],
    }
    if "moe" not in model.kinds:
        return keys
    return keys | {
        "leading_dense_block_count": moe.dense_layers,
        "expert_count": moe.experts,
        "expert_used_count": moe.top_k,
        "expert_weights_scale": float(moe.route_scale),
        "expert_weights_norm": moe.renormalise,
        "expert_group_count": moe.groups,
        "expert_group_used_count": moe.top_groups,
    }


class KimiK3(Architecture):
    """The only one with AttnRes."""

    architecture = "kimi-k3"

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        model = served.model
        yield from kimi_obstacles(served)
        yield from needs_mla(model)
        if "kda" not in model.kinds:
            yield Obstacle("its Kimi class crashes without a KDA layer", {"model.attention": ["kda", "mla"]})
        # Training normalises KDA's queries and keys with 1e-6, and no rewrite of the weights makes up for another.
        if "kda" in model.kinds and model.norm_eps > 1e-5:
            yield Obstacle("it normalises KDA's keys with the norms' epsilon", {"model.norm_eps": 1e-6})
        if "kda" in model.kinds and model.kda.conv_size == 1:
            yield Obstacle("its KDA needs a convolution", {"model.kda.conv_size": 4})

    def keys(self, served: Served) -> dict[str, Any]:
        model = served.model
        beta, linear_beta = model.situ or (SWIGLU_BETA, None)  # it has only SiTU
        bound, latent = model.kda.decay_lower_bound, model.moe.latent_dim
        return (
            super().keys(served)
            | _expert_keys(model)
            | ({"kda.gate_lower_bound": float(bound)} if bound else {})
            | ({"expert_latent_length": latent} if latent else {})
            | {
                "attention.head_count_kv": [int(model.kind(2 * layer) == "mla") for layer in range(model.layers)],
                "ssm.conv_kernel": model.kda.conv_size,
                "kda.head_dim": model.head_dim,
                "attn_res.block_size": (block_size(served.residual) or 0) // 2,
                "activation.situ_beta": float(beta),
                "activation.situ_linear_beta": float(linear_beta or 0),  # 0 leaves the second factor as it is
            }
        )


class _PreNorm(Architecture):
    """An architecture without AttnRes."""

    def applies(self, served: Served) -> bool:
        return served.residual.name == "prenorm"


def _gqa_obstacles(served: Served) -> Iterator[Obstacle]:
    yield from without_k3_parts(served, "this architecture")
    reason = "none of its architectures has these kinds of attention together, or such a window"
    yield from replacing_attention(served.model, reason, {"swa": "gqa", "mla": "gqa", "kda": "gqa"})


def _unscaled_rope(served: Served) -> Iterator[Obstacle]:
    if served.model.rope_scaling.rope_type != "default":
        change = {"model.rope_scaling.rope_type": "default", "model.rope_scaling.factor": 1.0}
        yield Obstacle("the export has no rotary scaling for this architecture", change)


class Llama(_PreNorm):
    """Dense, without QK-norm. It takes any rotary scaling, as a factor for each pair of channels."""

    architecture = "llama"

    def applies(self, served: Served) -> bool:
        return super().applies(served) and "moe" not in served.model.kinds and not served.model.qk_norm

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        return _gqa_obstacles(served)

    def factors(self, served: Served) -> dict[str, float]:
        return dict.fromkeys(["q", "q_bias"], served.model.rope_scaling.amplitude**2)


class Qwen3(_PreNorm):
    """Dense, with QK-norm."""

    architecture = "qwen3"

    def applies(self, served: Served) -> bool:
        return super().applies(served) and "moe" not in served.model.kinds and served.model.qk_norm

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        yield from _gqa_obstacles(served)
        yield from _unscaled_rope(served)
        yield from needs(served, "this architecture has no bias on attention's output", {"model.out_bias": False})


class Glm4Moe(Qwen3):
    """GQA with any of our routers. It must have a shared expert, so a model without one gets one of zeros."""

    architecture = "glm4moe"

    def applies(self, served: Served) -> bool:
        return served.residual.name == "prenorm" and "moe" in served.model.kinds

    def keys(self, served: Served) -> dict[str, Any]:
        shared = {"expert_shared_count": max(1, served.model.moe.shared_experts)}
        return super().keys(served) | _expert_keys(served.model) | shared


class DeepSeek2(_PreNorm):
    """MLA with rotary positions. It must have a shared expert too."""

    architecture = "deepseek2"

    def applies(self, served: Served) -> bool:
        model = served.model
        return super().applies(served) and model.kinds <= {"mla", "dense", "moe"} and model.mla.rope

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        yield from _unscaled_rope(served)
        yield from without_k3_parts(served, "this architecture")
        if served.model.layers in (26, 27):  # by which it recognises DeepSeek-V2-Lite
            yield from needs(served, "it has no low-rank queries at this depth", {"model.mla.q_rank": None})

    def keys(self, served: Served) -> dict[str, Any]:
        shared = {"expert_shared_count": max(1, served.model.moe.shared_experts)}
        return super().keys(served) | _expert_keys(served.model) | shared


ROUTES = (KimiK3(), Llama(), Qwen3(), Glm4Moe(), DeepSeek2())
