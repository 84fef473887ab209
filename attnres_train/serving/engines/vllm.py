"""vLLM."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attnres_train.serving import gpu_routes
from attnres_train.serving.kimi import needs_mla
from attnres_train.serving.route import Obstacle, Served
from attnres_train.vllm_plugin import ARCHITECTURE


class _VLLM(gpu_routes.GPURoute):
    """What all its routes share."""

    engine = "vllm"
    head_widths = (32, 64, 96, 128, 192, 256)
    flags: tuple[str, ...] = ()

    def command(self, served: Served, out: Path) -> str:
        # Unlike the other engines, it would listen on every interface, without a key.
        return shlex.join(["vllm", "serve", str(out), "--host", "127.0.0.1", *self.flags])


class FamilyClass(_VLLM, gpu_routes.FamilyClass):
    """Llama's or Qwen's. With MLA, the back end has the same kernels as DeepSeek's class, and training's epsilons."""

    def applies(self, served: Served) -> bool:
        return "mla" not in served.model.kinds and super().applies(served)


class KimiClass(_VLLM, gpu_routes.KimiClass):
    """It runs both Kimi Linear and Kimi K3."""

    class_name = "KimiLinearForCausalLM"


class TransformersBackend(_VLLM, gpu_routes.TransformersBackend):
    """It has no recurrent layers."""

    flags = ("--trust-remote-code",)

    def applies(self, served: Served) -> bool:
        return "kda" not in served.model.kinds

    def settings(self, served: Served) -> dict[str, Any]:
        model = served.model
        settings = super().settings(served)
        caches_latent = gpu_routes.has_deepseeks_mla(model) and model.kinds.isdisjoint({"gqa", "swa"})
        if "mla" in model.kinds and not caches_latent:  # vLLM would choose its kernels and head size by this key
            settings["mla_latent_rank"] = settings.pop("kv_lora_rank")
        return settings


class Plugin(TransformersBackend):
    """attnres_train/vllm_plugin/: that back end, with vLLM's own KDA layers."""

    name = "this package's plugin, which must be installed beside it"

    def applies(self, served: Served) -> bool:
        return "kda" in served.model.kinds

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        model = served.model
        yield from super().obstacles(served)
        yield from needs_mla(model)
        widths = (32, 64, 128)
        if model.head_dim not in widths:
            nearest = min(widths, key=lambda width: abs(width - model.head_dim))
            yield Obstacle("its kernels for KDA need heads of 32, 64 or 128 channels", {"model.head_dim": nearest})
        if not 2 <= model.kda.conv_size <= 4:
            yield Obstacle("its kernels for KDA convolve two to four positions", {"model.kda.conv_size": 4})

    def settings(self, served: Served) -> dict[str, Any]:
        return super().settings(served) | {"architectures": [ARCHITECTURE]}

    def command(self, served: Served, out: Path) -> str:
        """vLLM sets that variable by itself only for its own classes."""
        return f"VLLM_USE_BREAKABLE_CUDAGRAPH=1 {super().command(served, out)}"


ROUTES = (FamilyClass(), KimiClass(), TransformersBackend(), Plugin())
