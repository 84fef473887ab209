"""The three kinds of route that vLLM and SGLang share. Each engine's description says where it differs."""

from collections.abc import Iterator
from typing import Any

from attnres_train.huggingface.layout import TRANSFORMERS_CODE, FolderLayout
from attnres_train.huggingface.settings import family_settings, kimi_settings, own_settings, with_own_code
from attnres_train.model.attention.spec import SoftmaxSpec
from attnres_train.model.config import ModelConfig
from attnres_train.serving.kimi import gpu_kernel_obstacles, kimi_obstacles, latent_factors, without_k3_parts
from attnres_train.serving.route import FolderRoute, Obstacle, Served, only_for

# How their transformers back ends split the model under tensor parallelism. They split the experts by themselves.
_COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.q_b_proj", "self_attn.kv_b_proj")
TP_PLAN = {
    **{f"layers.*.{name}": "colwise" for name in (*_COLUMNS, "mlp.gate_proj", "mlp.up_proj")},
    **{f"layers.*.{name}": "rowwise" for name in ("self_attn.o_proj", "mlp.down_proj")},
}


def has_deepseeks_mla(model: ModelConfig) -> bool:
    """Whether it has the sizes for which the engines cache only the latent."""
    return (model.head_dim, model.mla.kv_rank, model.mla.shared_key_dim) == (128, 512, 64)


class GPURoute(FolderRoute):
    """A route of vLLM or SGLang."""

    engine: str
    head_widths: tuple[int, ...]  # that all its usual attention kernels take


class FamilyClass(GPURoute):
    """The engine's class for an open family. It is taken only where it reads all the keys that the model needs."""

    name = "its class for that family"

    def applies(self, served: Served) -> bool:
        model = served.model
        if served.residual.name != "prenorm" or not family_settings(model, served.has_router_bias):
            return False
        if "mla" in model.kinds:
            is_usual = model.mla.interleaved and model.rope_scaling.rope_type == "default" and model.moe.renormalise
            return is_usual and has_deepseeks_mla(model) and "moe" in model.kinds
        fills_width = model.channels == model.hidden or not model.qkv_bias  # Qwen2's class has no head_dim
        return "swa" not in model.kinds and model.head_dim in self.head_widths and fills_width

    def layout(self, served: Served) -> FolderLayout:
        settings = family_settings(served.model, served.has_router_bias)
        assert settings
        if "mla" not in served.model.kinds:
            return FolderLayout(settings)
        return FolderLayout(only_for(self.engine, settings), factors=latent_factors(served.model))


class KimiClass(GPURoute):
    """The engine's class for Kimi's models, with its own kernels for AttnRes."""

    name = "its Kimi class"
    class_name: str

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        yield from kimi_obstacles(served)
        yield from gpu_kernel_obstacles(served)

    def layout(self, served: Served) -> FolderLayout:
        settings = kimi_settings(served.model, served.residual) | {"architectures": [self.class_name]}
        settings["num_shared_experts"] = settings.get("num_shared_experts") or None  # 0 would build an empty one
        return FolderLayout(only_for(self.engine, settings), factors=latent_factors(served.model))


class TransformersBackend(GPURoute):
    """The folder's code, into which the engine puts its own attention, KV cache, GEMMs and experts."""

    name = "its transformers back end"

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        model = served.model
        yield from without_k3_parts(served, "its transformers back end")
        excess = self._key_width(model) - max(self.head_widths)
        if excess > 0:
            reason = f"its attention takes heads of at most {max(self.head_widths)} channels"
            yield Obstacle(reason, {"model.head_dim": model.head_dim - excess})

    def layout(self, served: Served) -> FolderLayout:
        return FolderLayout(self.settings(served), TRANSFORMERS_CODE)

    def settings(self, served: Served) -> dict[str, Any]:
        settings = with_own_code(own_settings(served.model, served.residual))
        width = min(width for width in self.head_widths if width >= self._key_width(served.model))
        return settings | {"head_dim": width, "base_model_tp_plan": TP_PLAN}

    def _key_width(self, model: ModelConfig) -> int:
        return max((spec.keys()[1] for spec in model.specs if isinstance(spec, SoftmaxSpec)), default=0)
